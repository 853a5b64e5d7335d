"""fp32 where it costs little: each result is right on inputs that the samples did not show."""

import numpy as np
import pytest
from graphs import converted, low_ops, model, reasons, relative_error, run, samples

import amp


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def both(graph, result, feeds):
    return run(graph, feeds)[0], run(amp.twin(result.model), feeds)[0]


def network(before="f = Identity(x)", after="y = Identity(h)", width=4, **stored):
    body = f"{before} a = MatMul(f, first) r = Relu(a) h = MatMul(r, second) {after}"
    stored = {"first": normal(16, 32) / 4, "second": normal(32, width) / 4} | stored
    return model(body, f"(float[N,16] x) => (float[N,{width}] y)", **stored)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("before", "unseen"),
    [
        ("m = Equal(x, code) f = Where(m, zero, x)", -9999.0),
        ("t = Transpose(x) m = Less(t, limit) u = Where(m, zero, t) f = Transpose(u)", -9999.0),
        ("s = Sub(x, mean) f = Div(s, deviation)", 70_000.0),
        ("s = Mul(x, rate) f = Tanh(s)", 1e6),
        ("f = LayerNormalization(x, gain)", 70_000.0),
    ],
    ids=["missing value", "lower limit", "standardised", "squashed", "normalised"],
)
def test_a_raw_input_stays_fp32_until_its_first_layer(before, unseen, dtype):
    stored = {"code": -9999.0, "limit": -9998.0, "zero": 0.0, "mean": 3.0, "deviation": 2e3, "rate": 1e-5}
    graph = network(before, gain=np.ones(16), **stored)
    result, x = converted(graph, dtype=dtype, data=samples(graph, scale=1000), tune=False), 1000 * normal(4, 16)
    x[0, 0] = unseen
    assert result.report.census.work_share == 1
    assert relative_error(*both(graph, result, {"x": x})) < 0.02


@pytest.mark.parametrize("kind", ["double", "int32"])
def test_so_does_one_of_another_type(kind):
    body = "c = Cast<to = 1>(x) s = Sub(c, mean) f = Div(s, deviation) y = MatMul(f, w)"
    graph = model(body, f"({kind}[2,4] x) => (float[2,4] y)", mean=3.0, deviation=2e3)
    x = np.arange(8).reshape(2, 4).astype(kind)
    assert relative_error(*both(graph, converted(graph, data={"x": 500 * x}), {"x": 70_000 * x})) < 0.02


def test_aggressive_narrows_the_cheap_nodes_too():
    graph = network("f = Mul(x, k)", "y = Sigmoid(h)", k=0.3)
    assert low_ops(converted(graph).model) == ["MatMul", "Relu", "MatMul"]
    assert low_ops(converted(graph, level="aggressive").model) == ["Mul", "MatMul", "Relu", "MatMul", "Sigmoid"]
    assert "Sigmoid" in low_ops(converted(graph, allow="Sigmoid").model)


@pytest.mark.parametrize(
    "after", ["s = Add(h, high) y = Sigmoid(s)", "y = Tanh(h)", "p = Sigmoid(h) q = Tanh(h) y = Mul(p, q)"]
)
def test_high_scores_keep_their_order(after):
    graph = network(after=after, width=1, second=normal(32, 1) / 2, high=4.0)
    result = converted(graph, tune=False)
    for seed in range(4):
        want, got = both(graph, result, {"x": normal(256, 16, seed=seed)})
        assert got[want.argmax()] == got.max() and (got == got.max()).sum() == (want == want.max()).sum()


@pytest.mark.parametrize("choice", ["v, i = TopK(b, one)", "i = ArgMax<axis = 1>(b)"])
def test_a_routers_bias_does_not_round_its_scores_together(choice):
    body = f"""s = MatMul(x, router) p = Sigmoid(s) b = Add(p, bias) {choice} g = GatherElements<axis = 1>(p, i)
        j = Squeeze(i, one) e = Gather(experts, j) m = Mul(e, g) y = MatMul(m, w)"""
    stored = {"router": normal(16, 16) / 4, "bias": 7 + normal(16) / 50, "experts": normal(16, 4), "one": [1]}
    graph = model(body, "(float[N,16] x) => (float[N,4] y)", **stored)
    result = converted(graph, tune=False)
    want, got = both(graph, result, {"x": normal(200, 16)})
    assert result.report.census.work_share == 1
    assert (np.linalg.norm(got - want, axis=1) > 0.1 * np.linalg.norm(want, axis=1)).sum() <= 1


def expert(width):
    body = """t = ReduceMax<keepdims = 0>(x, one) c = Greater(t, level) n = NonZero(c) i = Transpose(n)
        g = GatherND(x, i) a = MatMul(g, up) q = Mul(a, a) d = MatMul(q, down) h = MatMul(x, w)
        y = ScatterND<reduction = "add">(h, i, d)"""
    stored = {"up": 50 * normal(4, width), "down": normal(width, 4) / 1e4, "one": [1], "level": 10.0}
    return model(body, "(float[N,4] x) => (float[N,4] y)", **stored)


def test_an_expert_that_no_sample_reached_stays_fp32_if_it_is_small():
    result = converted(expert(8))
    assert (result.report.verdict, reasons(result)["a"]) == ("passed", "nearly free: no sample reached it")
    assert relative_error(*both(expert(8), result, {"x": 20 * normal(8, 4)})) < 0.02


def test_a_costly_expert_that_no_sample_reached_is_inconclusive():
    report = converted(expert(1024)).report
    assert report.verdict == "inconclusive"
    assert "no sample reached" in report.verification.doubts[0]


@pytest.mark.parametrize("stated", [{}, {"to": (4000,), "x": (4000, 4)}])
@pytest.mark.parametrize(
    "scatter",
    [
        's = Shape(b) e = Expand(u, s) t = ScatterElements<reduction = "add">(zeros, e, b)',
        't = ScatterND<reduction = "add">(zeros, u, b)',
    ],
)
def test_a_scattered_sum_holds_when_all_edges_go_to_one_node(scatter, stated):
    body = f"a = MatMul(x, w) b = Abs(a) u = Unsqueeze(to, one) {scatter} y = MatMul(t, w)"
    graph = model(body, "(float[E,4] x, int64[E] to) => (float[30,4] y)", zeros=np.zeros((30, 4)), one=[1])
    result = converted(graph, data={"x": 30 * normal(60, 4), "to": np.arange(60) % 30}, max_shape=stated)
    hub = {"x": 30 * normal(4000, 4), "to": np.zeros(4000, np.int64)}
    assert relative_error(*both(graph, result, hub)) < 0.02


@pytest.mark.parametrize("tame", ["n = LayerNormalization(s, gain)", "m = ReduceMax(s) n = Div(s, m)"])
def test_a_sum_that_is_tamed_before_a_layer_holds_for_any_length(tame):
    body = f"a = MatMul(x, w) b = Abs(a) s = ReduceSum<keepdims = 0>(b, one) {tame} y = MatMul(n, w)"
    graph = model(body, "(float[1,T,4] x) => (float[1,4] y)", one=[1], gain=np.ones(4))
    result = converted(graph, data={"x": normal(1, 8, 4)})
    assert result.report.census.work_share == 1
    assert relative_error(*both(graph, result, {"x": normal(1, 200_000, 4)})) < 0.02


@pytest.mark.parametrize("square", ["p = Mul(z, z)", "p = Pow(z, two)"])
@pytest.mark.parametrize("options", [{}, {"verify": False}])
def test_with_no_samples_a_front_end_that_squares_its_input_stays_fp32(square, options):
    before = f"z = MatMul(x, basis) {square} m = MatMul(p, bands) g = Add(m, unit) f = Log(g)"
    graph = network(before, basis=normal(16, 16), bands=abs(normal(16, 16)), unit=1.0, two=2.0)
    result = amp.convert(graph, **options)
    assert (result.report.verdict != "passed", low_ops(result.model).count("MatMul")) == (True, 2)
    assert relative_error(*both(graph, result, {"x": 9000 * normal(4, 16)})) < 0.02


def test_openvino_keeps_norms_and_residual_sums_in_fp32():
    body = """h = MatMul(x, w) n = LayerNormalization(h, g) a = MatMul(n, w) s = Add(h, a)
        m = LayerNormalization(s, g) y = MatMul(m, w)"""
    graph = model(body, g=np.ones(4))
    assert low_ops(converted(graph, dtype="bf16", target="openvino", verify=False).model) == ["MatMul"] * 3
    assert "Add" in low_ops(converted(graph, dtype="bf16", verify=False).model)


def test_the_opset_is_not_raised_for_a_node_that_stays_fp32():
    body = 'p = Cast<to = 1>(at) a = Einsum<equation = "i,j->ij">(p, rates) s = Sin(a) h = Add(x, s) y = MatMul(h, w)'
    graph = model(body, "(float[2,4] x, int64[2] at) => (float[2,4] y)", 17, rates=[1, 0.3, 0.1, 0.01])
    result = converted(graph, dtype="bf16", data={"x": normal(2, 4), "at": [0, 1]})
    assert (result.model.opset_import[0].version, low_ops(result.model)) == (17, ["MatMul"])


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv(x, k) d = Dropout(c) y = Conv(d, k)",
        "c = Conv(x, k) d, kept = Dropout(c, ratio, training) y = Conv(d, k)",
        "c = Conv(x, k) y = Dropout(c, ratio)",
    ],
)
def test_an_idle_dropout_does_not_keep_a_convolution_from_bf16(body, tmp_path):
    io = "(float[1,4,3,3] x) => (float[1,4,3,3] y)"
    graph = model(body, io, 17, k=normal(4, 4, 1, 1), ratio=0.5, training=False)
    result = converted(graph, dtype="bf16", target="cuda", save_plan=tmp_path / "plan.json")
    assert (result.report.verdict, result.report.census.work_share) == ("passed", 1)
    assert converted(graph, plan=tmp_path / "plan.json").report.census.work_share == 1
