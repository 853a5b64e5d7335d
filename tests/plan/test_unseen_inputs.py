"""Inputs unlike the samples: other angles, longer sequences, quieter audio, and replayed plans."""

import numpy as np
import pytest
from graphs import converted, low_ops, model, ops, reasons, relative_error, run, samples

import amp


def normal(*shape, scale=1.0, seed=0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def error_on(original, result, feeds):
    return relative_error(run(original, feeds)[0], run(amp.twin(result.model), feeds)[0])


@pytest.mark.parametrize(
    "angle",
    [
        "a = MatMul(t, rates)",
        "u = MatMul(t, one) a = Mul(u, rates)",
        'a = Einsum<equation = "bi,if->bf">(t, rates)',
        "u = Gemm(t, rates) p = MatMul(x, w) a = Add(u, p)",
    ],
)
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_time_steps_keep_their_digits(angle, dtype):
    graph = model(
        f"{angle} s = Sin(a) h = Add(x, s) y = MatMul(h, w)",
        "(float[1,4] x, float[1,1] t) => (float[1,4] y)",
        rates=[[1, 0.5, 0.25, 0.125]],
        one=[[1.0]],
    )
    data = [{"x": normal(1, 4), "t": np.array([[step]], np.float32)} for step in (1, 2)]
    result = converted(graph, data=data, dtype=dtype)
    assert "MatMul" in low_ops(result.model)
    assert error_on(graph, result, data[0] | {"t": np.array([[981.77]], np.float32)}) < 0.02


@pytest.mark.parametrize(("io", "warned"), [("low", True), ({"x": "low"}, False)])
def test_a_time_step_that_io_rounds_is_warned_of(io, warned):
    graph = model(
        "a = Mul(t, rates) s = Sin(a) h = Add(x, s) y = MatMul(h, w)",
        "(float[1,4] x, float[1,1] t) => (float[1,4] y)",
        rates=[[1, 0.5, 0.25, 0.125]],
    )
    notes = [note for note in converted(graph, io=io).report.notes if note.startswith("--io rounds")]
    assert ["'t'" in note and "angle" in note for note in notes] == [True] * warned


def test_a_layer_before_a_sine_activation_stays_16_bit():
    graph = model("h = MatMul(x, w) a = Mul(h, gain) s = Sin(a) r = Add(h, s) y = MatMul(r, w)", gain=[1.0, 2, 1, 2])
    assert low_ops(converted(graph).model).count("MatMul") == 2


def test_stored_ids_stay_exact_beside_other_data():
    graph = model(
        "h = MatMul(x, w) c = Gather(ids, which) j = Concat<axis = 1>(h, c) t = Transpose(j) y = Identity(t)",
        "(float[2,4] x, int64[2,1] which) => (float[5,2] y)",
        ids=[1.0, 2051, 4585],
    )
    feeds = {"x": normal(2, 4), "which": np.array([[1], [2]])}
    result = converted(graph, verify=False, level="aggressive")
    assert low_ops(result.model) == ["MatMul"]
    assert run(result.model, feeds)[0][4].tolist() == [2051, 4585]


SUMS = {
    "sum": "s = ReduceSum<keepdims = 0>(b, tokens)",
    "running sum": "c = CumSum(b, token) s = ReduceMax<keepdims = 0>(c, tokens)",
    "product": "t = Transpose<perm = [0, 2, 1]>(b) g = MatMul(t, b) r = Sqrt(g) s = ReduceMax<keepdims = 0>(r, tokens)",
    "einsum": 'g = Einsum<equation = "bti,bti->bi">(b, b) s = Sqrt(g)',
}


def pooling(middle):
    body = f"a = MatMul(x, w) b = Abs(a) {middle} y = MatMul(s, w)"
    return model(body, "(float[1,T,4] x) => (float[1,4] y)", tokens=[1], token=1)


def tokens(count):
    return {"x": normal(1, count, 4, scale=30)}


@pytest.mark.parametrize("middle", SUMS.values(), ids=SUMS)
def test_a_sum_over_tokens_holds_for_4096_of_them(middle):
    graph = pooling(middle)
    result = converted(graph, data=tokens(8))
    assert error_on(graph, result, tokens(4096)) < 0.01
    assert "axis 1 of 'x' up to 4096" in result.report.verification.blind_spots[-1]


@pytest.mark.parametrize(
    "middle",
    [
        "z = ReduceSum<keepdims = 0>(b, tokens) n = Shape<start = 1, end = 2>(x) f = Cast<to = 1>(n) s = Div(z, f)",
        "p = Softmax<axis = 1>(b) m = Mul(p, b) s = ReduceSum<keepdims = 0>(m, tokens)",
    ],
    ids=["mean", "weighted mean"],
)
def test_a_mean_does_not_grow(middle):
    report = converted(pooling(middle), data=tokens(8)).report
    assert not report.rescaled_nodes
    assert report.census.work_share == 1


def test_max_shape_says_how_long_the_input_gets():
    graph = pooling(SUMS["sum"])
    assert not converted(graph, data=tokens(8), max_shape={"x": (1, 32, 4)}).report.rescaled_nodes
    result = converted(graph, data=tokens(8), max_shape={"x": (1, 100_000, 4)})
    assert error_on(graph, result, tokens(100_000)) < 0.01
    assert "axis 1 of 'x' up to 100000" in result.report.verification.blind_spots[-1]


def test_verify_checks_the_ranges_for_max_shape():
    graph, data = pooling(SUMS["sum"]), tokens(8)
    short = converted(graph, data=data, max_shape={"x": (1, 32, 4)}).model
    assert "the samples' sizes alone" in amp.verify(graph, short, data=data).verification.blind_spots[-1]
    assert amp.verify(graph, short, data=data, max_shape={"x": (1, 32, 4)}).verdict == "passed"
    report = amp.verify(graph, short, data=data, max_shape={"x": (1, 8192, 4)})
    assert report.verdict == "failed"
    assert "with axis 1 of 'x' up to 8192" in report.problems[0]


def test_forcing_a_sum_past_max_shape_fails():
    with pytest.raises(amp.VerificationError, match="with axis 1 of 'x' up to 8192"):
        converted(pooling(SUMS["sum"]), data=tokens(8), max_shape={"x": (1, 8192, 4)}, force_low="*")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [({"z": (1, 9, 4)}, "unknown input 'z'"), ({"x": (1, 9)}, r"1x\?x4, not 1x9"), ({"x": (2, 9, 4)}, "not 2x9x4")],
)
def test_a_max_shape_that_the_input_cannot_have_is_refused(shapes, message):
    with pytest.raises(amp.InputError, match=message):
        converted(pooling(SUMS["sum"]), max_shape=shapes)


def log_power(guard, floor):
    body = f"z = MatMul(x, w) p = Mul(z, z) m = MatMul(p, bands) c = {guard}(m, floor) y = Log(c)"
    return model(body, "(float[16,4] x) => (float[16,4] y)", bands=np.random.default_rng(0).random((4, 4)), floor=floor)


@pytest.mark.parametrize("loudness", [1.0, 3000.0])
@pytest.mark.parametrize("guard", ["Max", "Add"])
def test_quiet_input_does_not_underflow_before_a_log(guard, loudness):
    graph = log_power(guard, 1e-10)
    result = converted(graph, data={"x": normal(16, 4, scale=loudness)})
    assert "m" in reasons(result)
    assert low_ops(result.model)[0] == "MatMul"
    assert error_on(graph, result, {"x": normal(16, 4, scale=loudness / 3000, seed=1)}) < 0.002


@pytest.mark.parametrize(
    "power",
    ["m = Sqrt(s) p = Pow(m, two)", "m = Sqrt(s) p = Mul(m, m)", "m = Pow(s, half) a = Abs(m) p = Pow(a, two)"],
)
def test_a_magnitude_does_not_hide_an_underflow_before_a_log(power):
    body = f"z = MatMul(x, w) r = Mul(z, z) s = Add(r, r) {power} c = Max(p, floor) y = Log(c)"
    constants = {name: value for name, value in {"two": 2.0, "half": 0.5}.items() if name in power}
    graph = model(body, "(float[16,4] x) => (float[16,4] y)", floor=1e-12, **constants)
    result = converted(graph, data={"x": normal(16, 4)})
    assert {"r", "s"} <= reasons(result).keys()
    assert error_on(graph, result, {"x": normal(16, 4, scale=1 / 3000, seed=1)}) < 0.002


def test_a_rescaling_that_fits_down_to_the_floor_is_kept():
    graph = log_power("Add", 1.0)
    result = converted(graph, data={"x": normal(16, 4, scale=100)})
    assert [node.name for node in result.report.rescaled_nodes] == ["m"]
    assert error_on(graph, result, {"x": normal(16, 4, seed=1)}) < 0.002


@pytest.mark.parametrize("planned_for", [1, 20_000], ids=["plain", "rescaled"])
def test_a_replay_with_samples_keeps_headroom(tmp_path, planned_for):
    graph = model("a = MatMul(x, big) b = Relu(a) y = MatMul(b, w)", big=np.eye(4) * 2)
    first = converted(graph, data={"x": np.full((2, 4), planned_for, np.float32)})
    first.save_plan(tmp_path / "plan.json")
    assert ops(amp.convert(graph, plan=tmp_path / "plan.json").model) == ops(first.model)
    fitting = converted(graph, plan=tmp_path / "plan.json", data={"x": np.full((2, 4), planned_for, np.float32)})
    assert ops(fitting.model) == ops(first.model)

    loud = np.full((2, 4), max(12_000, 3 * planned_for), np.float32)
    replayed = converted(graph, plan=tmp_path / "plan.json", data={"x": loud})
    assert "the samples no longer fit" in " ".join(replayed.report.notes)
    assert error_on(graph, replayed, {"x": 3 * loud}) < 0.002


NEWTON = """
    a = MatMul(x, k)
    r = Loop(COUNT, going, a) <body = step (int64 i, bool c, float[2,4] s) => (bool again, float[2,4] u) {
        q = Div(a, s) p = Add(s, q) u = Mul(p, half) v = Mul(u, u) e = Sub(v, a) f = Abs(e)
        m = ReduceMax<keepdims = 0>(f) again = Greater(m, close)
    }>
    y = MatMul(r, w)
"""


@pytest.mark.parametrize("count", ['""', "most"])
def test_a_loop_that_runs_until_it_converges_stays_fp32(count):
    weights = {
        "k": np.random.default_rng(0).random((4, 4)) + 0.1,
        "going": True,
        "half": 0.5,
        "close": 1e-4,
        "most": 1000,
    }
    graph = model(NEWTON.replace("COUNT", count), **weights)
    result = converted(graph, data=[{"x": abs(sample["x"])} for sample in samples(graph)])
    assert low_ops(result.model) == ["MatMul", "MatMul"]
    assert reasons(result)["u"].startswith("feeds a decision: decides when Loop")


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("lowest", [-10000.0, float(np.finfo(np.float32).min)])
def test_a_mask_needs_no_headroom(dtype, lowest):
    graph = model(
        "f = Cast<to = 1>(kept) o = Sub(one, f) m = Mul(o, lowest) "
        "s = MatMul(x, w) a = Add(s, m) p = Softmax(a) y = MatMul(p, w)",
        "(float[2,4] x, int64[2,4] kept) => (float[2,4] y)",
        one=1.0,
        lowest=lowest,
    )
    x = np.array([[900, 0, 0, 0], [-900, 0, 0, 0]], np.float32)
    result = converted(graph, dtype=dtype, data={"x": x, "kept": np.array([[1, 0, 1, 0], [1, 1, 1, 0]])})
    assert "Softmax" in low_ops(result.model)


def test_a_fill_before_a_softmax_needs_no_headroom():
    graph = model(
        "s = MatMul(x, w) a = Where(kept, s, lowest) p = Softmax(a) y = MatMul(p, w)",
        "(float[2,4] x, bool[2,4] kept) => (float[2,4] y)",
        lowest=float(np.finfo(np.float32).min),
    )
    kept = np.array([[1, 0, 1, 0], [0, 0, 0, 0]], bool)
    assert "Softmax" in low_ops(converted(graph, data={"x": normal(2, 4), "kept": kept}).model)
    assert reasons(converted(graph, data={"x": normal(2, 4, scale=1e5), "kept": kept}))["p"].startswith("overflow")


@pytest.mark.parametrize(("picks", "grows"), [(np.eye(8), False), (np.ones((8, 8)), True)], ids=["alignment", "mask"])
def test_a_product_that_picks_single_tokens_does_not_grow(picks, grows):
    graph = model("s = MatMul(picks, x) y = MatMul(s, w)", "(float[F,T] picks, float[T,4] x) => (float[F,4] y)")
    result = converted(graph, data={"picks": picks.astype(np.float32), "x": abs(normal(8, 4, scale=100))})
    assert bool(result.report.rescaled_nodes) == grows


@pytest.mark.parametrize(("scanned", "grows"), [("x", True), ("layers", False)])
def test_a_state_that_adds_up_grows_with_its_steps(scanned, grows):
    graph = model(
        f"""first = ReduceMax<keepdims = 0>(x, tokens)
        s = Scan(first, {scanned}) <num_scan_inputs = 1, body = step (float[4] sum, float[4] term) => (float[4] more) {{
            more = Add(sum, term)
        }}>
        y = MatMul(s, w)""",
        "(float[T,4] x) => (float[4] y)",
        tokens=[0],
        layers=np.ones((3, 4)),
    )
    assert bool(converted(graph, data={"x": abs(normal(8, 4, scale=100))}).report.rescaled_nodes) == grows
