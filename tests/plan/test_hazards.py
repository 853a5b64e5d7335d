"""What has to stay fp32, found statically or by calibration, in several spellings each."""

import numpy as np
import pytest
from graphs import W, case, converted, error, low_ops, model, ops, reasons, samples, weights

import amp

LOWEST = float(np.finfo(np.float32).min)
MASKED = "(float[2,4] x, bool[2,4] keep) => (float[2,4] y)"


def masked_samples(keep):
    return [sample | {"keep": np.array(keep, bool)} for sample in samples(model("y = Neg(x)"))]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("low", [LOWEST, -1e9])
@pytest.mark.parametrize(
    "masking",
    [
        "k = Cast<to = 1>(keep) d = Sub(one, k) p = Mul(d, low) m = Add(s, p)",
        "p = Where(keep, zero, low) t = Transpose(p) u = Transpose(t) m = Add(s, u)",
        "n = Shape(s) f = Expand(low, n) m = Where(keep, s, f)",
        "m = Where(keep, s, low)",
    ],
)
def test_a_mask_survives_padding_that_calibration_never_saw(masking, low, dtype):
    graph = model(f"s = MatMul(x, w) {masking} a = Softmax(m) y = MatMul(a, w)", MASKED, low=low, one=1.0, zero=0.0)
    padded = masked_samples([[1, 1, 0, 0], [0, 0, 0, 0]])
    result = converted(graph, dtype=dtype, data=masked_samples(np.ones((2, 4))), eval_data=padded)
    assert (result.report.verdict, result.report.census.work_share) == ("passed", 1)
    assert all(np.isfinite(value.astype(np.float64)).all() for value in weights(result.model).values())


def test_a_mask_in_constant_of_shape_is_found():
    body = (
        "s = MatMul(x, w) n = Shape(s) f = ConstantOfShape<value = float[1] {-3e38}>(n) p = Trilu(f, k) m = Add(s, p)"
    )
    result = converted(model(f"{body} a = Softmax(m) y = MatMul(a, w)", k=1), verify=False, fuse=False)
    assert {"f", "p", "m", "a"} <= reasons(result).keys()


@pytest.mark.parametrize("body", ["b = Clip(a, low)", "b = Max(a, low)", "m = Where(keep, a, low) b = Softmax(m)"])
def test_saturating_where_it_is_harmless_is_reported(body):
    graph = model(f"a = MatMul(x, w) {body} y = MatMul(b, w)", MASKED, low=LOWEST)
    result = converted(graph, verify=False)
    assert amp.verify(graph, result.model, data=masked_samples([[1, 0, 1, 0], [0, 0, 0, 0]])).verdict == "passed"
    assert (weights(result.model)["low"], result.report.census.casts) == (-65504, 2)
    assert any("saturated" in note and "'low'" in note for note in result.report.notes)


@pytest.mark.parametrize(
    ("guard", "eps"),
    [("Add(a, eps)", 1e-12), ("Max(a, eps)", 1e-12), ("Clip(a, eps)", 1e-12), ("Add(a, eps)", [1e-12, 1, 1, 1.0])],
)
def test_a_tiny_epsilon_still_guards_a_division(guard, eps):
    graph = model(f"h = MatMul(x, w) a = Abs(h) s = {guard} n = Div(h, s) y = MatMul(n, w)", eps=eps)
    result = converted(graph, eval_data={"x": np.zeros((2, 4))})
    assert result.report.verdict == "passed"
    assert reasons(result)["n"].startswith("constant too small")


def test_weights_that_vanish_beside_the_rest_are_reported():
    result = converted(model("y = MatMul(x, w)", w=np.where(np.eye(4), 1e-9, W)))
    assert low_ops(result.model) == ["MatMul"]
    assert "weight values under 3e-8 that became 0: 4, most of them in 'w'" in result.report.notes


@pytest.mark.parametrize(("gain", "rule"), [(1e6, "constant too large"), (1e-7, "constant too small")])
def test_weights_out_of_range_stay_fp32_without_samples_and_are_rescaled_with_them(gain, rule):
    graph = model("y = MatMul(x, w)", w=W * gain)
    assert reasons(converted(graph, verify=False))["y"].startswith(rule)
    result = converted(graph)
    assert (low_ops(result.model), len(result.report.rescaled_nodes)) == (["MatMul"], 1)
    assert error(result.report) < 2e-3


@pytest.mark.parametrize(
    ("body", "io"),
    [
        ("y = Gemm<alpha = 2.0, transB = 1>(x, big, bias)", "(float[2,4] x) => (float[2,4] y)"),
        ("y = Conv(x, kernel, bias)", "(float[1,4,3,3] x) => (float[1,4,3,3] y)"),
        ("y = ConvTranspose(x, kernel, bias)", "(float[1,4,3,3] x) => (float[1,4,3,3] y)"),
        ("y = MatMul(big, x)", "(float[4,2] x) => (float[4,2] y)"),
        ("h = MatMul(x, w) t = Transpose(h) p = MatMul(h, t) y = Mul(p, one)", "(float[2,4] x) => (float[2,2] y)"),
        ("h = Mul(x, huge) y = MatMul(h, w)", "(float[2,4] x) => (float[2,4] y)"),
        ("y = MatMul(x, big) s = Tanh(x) z = MatMul(s, big)", "(float[2,4] x) => (float[2,4] y, float[2,4] z)"),
    ],
    ids=["Gemm", "Conv", "ConvTranspose", "weight first", "no weight", "input overflows", "shared weight"],
)
def test_an_overflowing_product_is_rescaled_and_stays_16_bit(body, io):
    constants = {"big": W * 2000, "kernel": W.reshape(4, 4, 1, 1) * 2000, "bias": [3e5, -1e5, 7, 2e5], "one": 1.0}
    graph = model(body, io, huge=5000.0, **constants)
    result = converted(graph, tune=False, data=samples(graph, scale=400), eval_data=samples(graph, seed=1, scale=800))
    assert result.report.census.work_share == 1
    assert result.report.rescaled_nodes
    assert error(result.report) < 3e-3


def test_bf16_has_its_own_limits():
    result = converted(case("matmul_overflows"), dtype="bf16")
    assert not result.report.rescaled_nodes


def test_a_reason_gives_the_figure_and_the_limit():
    graph = model("a = MatMul(x, w) b = Mul(a, a) c = Sqrt(b) y = MatMul(c, w)", w=np.eye(4))
    result = converted(graph, data={"x": np.full((2, 4), 301.7)})
    assert reasons(result)["b"] == "overflow: output reaches 9.1e4, fp16 ends at 65504"


def test_headroom_covers_larger_inputs_than_the_samples():
    graph = model("a = MatMul(x, w) b = Mul(a, a) c = Sqrt(b) y = MatMul(c, w)", w=np.eye(4))
    result = converted(graph, data={"x": np.full((2, 4), 200.0)}, eval_data={"x": np.full((2, 4), 390.0)})
    assert "headroom" in reasons(result)["b"]


def test_an_activation_that_underflows_is_pinned():
    graph = model("a = MatMul(x, w) b = Mul(a, s) c = Mul(b, s) d = Div(c, s) e = Div(d, s) y = MatMul(e, w)", s=1e-4)
    result = converted(graph, tune=False)
    assert reasons(result)["c"].startswith("underflow")
    assert error(result.report) < 2e-3


def test_overflow_inside_a_loop_is_found_at_any_step():
    body = """s = Loop(n, , x) <body = b (int64 i, bool c, float[2,4] a) => (bool c2, float[2,4] a2) {
        c2 = Identity(c) a2 = MatMul(a, big) }> y = Tanh(s)"""
    result = converted(model(body, n=6, big=np.eye(4) * 30), tune=False)
    assert result.report.verdict == "passed"
    assert result.report.rescaled_nodes[0].name == "a2"


@pytest.mark.parametrize(("width", "verdict", "low"), [(4, "passed", []), (64, "inconclusive", ["MatMul"])])
def test_a_loop_that_takes_no_step_stays_fp32_or_is_inconclusive(width, verdict, low):
    body = """y = Loop(n, , x) <body = b (int64 i, bool c, float[2,W] a) => (bool c2, float[2,W] a2) {
        c2 = Identity(c) a2 = MatMul(a, w) }>"""
    result = converted(model(body, f"(float[2,{width}] x) => (float[2,{width}] y)", n=0, w=np.eye(width)))
    assert (result.report.verdict, low_ops(result.model)) == (verdict, low)


def test_a_float_loop_counter_stays_fp32():
    body = """count, y = Loop(n, , zero, x) <body = b (int64 i, bool c, float k, float[2,4] a)
        => (bool c2, float k2, float[2,4] a2) {
        c2 = Identity(c) k2 = Add(k, one) a2 = MatMul(a, w) }>"""
    graph = model(body, "(float[2,4] x) => (float count, float[2,4] y)", n=3, zero=0.0, one=1.0)
    assert reasons(converted(graph, level="aggressive"))["k2"].startswith("carries integers")


def test_attention_that_overflows_inside_is_found_and_fails_verification_when_forced():
    graph = model("q = MatMul(x, w) y = Attention(q, q, q)", "(float[1,1,3,4] x) => (float[1,1,3,4] y)", 23)
    data = samples(graph, scale=900)
    assert "a matmul inside it reaches" in reasons(converted(graph, data=data))["y"]
    assert "Attention" in low_ops(converted(graph).model)
    with pytest.raises(amp.VerificationError, match=r"a matmul inside 'y.*' reaches"):
        amp.convert(graph, data=data, force_low="y")


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "product", ["c = Unsqueeze(p, one) a = MatMul(c, rates)", 'a = Einsum<equation = "i,kj->ij">(p, rates)']
)
def test_positions_stay_fp32_up_to_their_sine(product, dtype):
    graph = model(
        f"p = Cast<to = 1>(positions) {product} s = Sin(a) h = Mul(x, s) y = MatMul(h, w)",
        "(float[2,4] x, int64[2] positions) => (float[2,4] y)",
        rates=[[1, 0.3, 0.1, 0.01]],
        one=[1],
    )
    x = samples(model("y = Neg(x)"), 1)[0]
    result = converted(graph, dtype=dtype, data=x | {"positions": [0, 1]}, eval_data=x | {"positions": [4099, 70001]})
    assert result.report.verdict == "passed"
    assert "MatMul" in low_ops(result.model)


def test_integer_features_do_not_keep_a_whole_network_fp32():
    graph = model(
        "f = Cast<to = 1>(x) a = MatMul(f, w) b = Relu(a) y = MatMul(b, w)", "(int32[2,4] x) => (float[2,4] y)"
    )
    assert low_ops(amp.convert(graph, data={"x": np.arange(8).reshape(2, 4)}).model) == ["MatMul", "Relu", "MatMul"]


@pytest.mark.parametrize("decide", ["n = Ceil(t) k = Cast<to = 7>(n)", "k = Cast<to = 7>(t)"])
def test_all_that_feeds_a_length_stays_fp32(decide):
    graph = model(
        f"d = MatMul(x, w) e = Abs(d) t = ReduceSum<keepdims = 0>(e) {decide} m = Mul(k, rows) repeats = Add(m, once) "
        "r = Tile(x, repeats) y = MatMul(r, w)",
        "(float[2,4] x) => (float[?,4] y)",
        rows=[1, 0],
        once=[1, 1],
    )
    result = amp.convert(graph, dtype="bf16", data=samples(graph, 2), eval_data=samples(graph, 200, seed=1))
    assert reasons(result)["d"].startswith("feeds a decision")
    assert low_ops(result.model).count("MatMul") == 1


def test_an_integer_output_pins_its_feeders_unless_it_has_a_tolerance():
    graph = model("a = MatMul(x, w) b = Mul(a, k) y = Cast<to = 6>(b)", "(float[2,4] x) => (int32[2,4] y)", k=20.0)
    assert "Cast" not in ops(converted(graph).model)[:-1]
    assert "MatMul" in low_ops(converted(graph, tolerance={"y": 0.3}).model)


def test_fine_quantisation_is_no_decision():
    graph = model("a = MatMul(x, w) b = Mul(a, k) c = Round(b) d = Div(c, k) y = MatMul(d, w)", k=200.0)
    assert converted(graph).report.census.work_share == 1


@pytest.mark.parametrize(
    ("guard", "opset"),
    [
        ("s = Clip<min = 1e-12>(a)", 10),
        ("t = Add(a, eps) s = Mul(t, two)", 18),
        ("e = Mul(root, root) s = Add(a, e)", 18),
    ],
)
def test_other_spellings_of_an_epsilon(guard, opset):
    body = f"h = MatMul(x, w) a = Abs(h) {guard} n = Div(h, s) y = MatMul(n, w)"
    graph = model(body, opset=opset, eps=1e-12, two=2.0, root=1e-4)
    assert converted(graph, eval_data={"x": np.zeros((2, 4))}).report.verdict == "passed"


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_bound_just_under_one_still_guards_a_logarithm(dtype):
    body = "h = MatMul(x, w) p = Sigmoid(h) c = Clip(p, low, high) d = Sub(one, c) y = Log(d)"
    graph = model(body, w=np.eye(4), low=1e-4, high=0.9999, one=1.0)
    assert converted(graph, dtype=dtype, eval_data={"x": np.full((2, 4), 30.0)}).report.verdict == "passed"


@pytest.mark.parametrize(
    "masking",
    [
        "k = Cast<to = 1>(drop) p = Mul(k, low) m = Gemm(x, w, p)",
        "k = Cast<to = 7>(drop) q = Mul(k, whole) p = Cast<to = 1>(q) s = MatMul(x, w) m = Add(s, p)",
        "k = Cast<to = 1>(drop) p = Div(k, tiny) s = MatMul(x, w) m = Sub(s, p)",
    ],
)
def test_other_spellings_of_a_mask(masking):
    body = f"drop = Not(keep) {masking} a = Softmax(m) y = MatMul(a, w)"
    graph = model(body, MASKED, low=-1e9, whole=-(10**9), tiny=1e-9)
    padded = masked_samples([[1, 1, 0, 0], [0, 0, 0, 0]])
    assert converted(graph, data=masked_samples(np.ones((2, 4))), eval_data=padded).report.verdict == "passed"


def test_a_norm_that_feeds_a_decision_keeps_its_exact_weights():
    body = "sq = Mul(x, x) ms = ReduceMean(sq, last) r = Sqrt(ms) n = Div(x, r) s = Mul(n, gamma) y = Cast<to = 7>(s)"
    graph = model(body, "(float[2,256] x) => (int64[2,256] y)", last=[-1], gamma=np.full(256, 10 / 3))
    result = converted(graph, level="weights", verify=False)
    assert {value.dtype.name for value in weights(result.model).values()} == {"float32", "int64"}
