"""The file that is shipped is run and compared, and what breaks it is found and kept in fp32."""

import numpy as np
import onnxruntime
import pytest
from graphs import case, converted, low_ops, model, ops, reasons, relative_error, samples

import amp
from amp.runtime import limits
from amp.tune.clock import Deadline
from amp.tune.culprits import Suspect, find_culprits
from amp.tune.search import Budget


def as_deployed(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)[0]


def log_sum_exp():
    """The CPU's fp16 kernel gives inf for values near 800, although every tensor fits."""
    proto = model(
        "a = MatMul(x, w) y = ReduceLogSumExp(a, axes)", "(float[2,4] x) => (float[2,1] y)", w=np.eye(4), axes=[1]
    )
    return proto, [{"x": 800 + 5 * sample["x"]} for sample in samples(proto)]


def scatter_in_second_branch():
    """The CPU's fp16 ScatterND loads, and refuses to add when it is run."""
    body = """a = MatMul(x, w)
        y = If<then_branch = t () => (float[2,4] p) { p = Relu(a) },
               else_branch = e () => (float[2,4] q) { q = ScatterND<reduction = "add">(a, rows, a) }>(c)"""
    proto = model(body, "(float[2,4] x, bool c) => (float[2,4] y)", rows=[[1], [1]])
    return proto, [{"x": samples(proto)[0]["x"], "c": np.array(branch)} for branch in (True, False)]


def attention_with_large_scores():
    body = "q0 = MatMul(x, wq) q = Add(q0, bq) k0 = MatMul(x, wk) k = Add(k0, bk) v = MatMul(x, wv) "
    body += "y = Attention<q_num_heads = 1, kv_num_heads = 1>(q, k, v)"
    wq, wk, wv = np.random.default_rng(1).standard_normal((3, 64, 64)) / 8
    wk[:, :32] = 0
    offset = np.repeat([1.0, 0.0], 32)
    wq[:, :32] = 0
    io = "(float[1,32,64] x) => (float[1,32,64] y)"
    proto = model(body, io, opset=23, wq=wq, wk=wk, wv=wv, bq=60 * offset, bk=120 * offset)
    return proto, samples(proto)


def product_before_convolution():
    """In fp16, onnxruntime 1.32 crashes in its optimiser."""
    body = "t = Transpose<perm = [1, 2, 0]>(x) m = MatMul(t, align) y = Conv<kernel_shape = [1]>(m, k)"
    io = "(float[T,1,32] x, float[T,F] align) => (float[1,16,F] y)"
    proto = model(body, io, k=np.random.default_rng(2).standard_normal((16, 32, 1)))
    return proto, samples(proto)


def newton():
    """Square roots to within 1e-4, which 16 bits never reach."""
    body = """a = MatMul(x, w)
        r = Loop<body = b (int64 i, bool go, float[1,4] s) => (bool again, float[1,4] u) {
            q = Div(a, s) p = Add(s, q) u = Mul(p, half) v = Mul(u, u) e = Sub(v, a) f = Abs(e)
            m = ReduceMax<keepdims = 0>(f) again = Greater(m, bound) }>("", yes, a)
        y = MatMul(r, w)"""
    w = np.random.default_rng(3).uniform(0.5, 2, (4, 4))
    proto = model(body, "(float[1,4] x) => (float[1,4] y)", w=w, yes=True, half=0.5, bound=1e-4)
    return proto, [{"x": np.ones((1, 4), np.float32)}]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(limits, "_OPEN_LOOP", limits.Allowance(1, 100))


@pytest.mark.parametrize(
    ("build", "tune"),
    [
        (log_sum_exp, True),
        (attention_with_large_scores, True),
        (scatter_in_second_branch, True),
        (scatter_in_second_branch, False),
        (product_before_convolution, True),
    ],
)
def test_the_file_that_passes_is_right_when_deployed(build, tune):
    proto, data = build()
    result = converted(proto, data=data, level="aggressive", tune=tune)
    assert result.report.verdict == "passed"
    assert "MatMul" in low_ops(result.model)
    for sample in data:
        assert relative_error(as_deployed(proto, sample), as_deployed(result.model, sample)) < 0.005


def test_verify_fails_a_file_that_throws_on_a_later_sample():
    proto, data = scatter_in_second_branch()
    forced = amp.convert(proto, verify=False, force_low=["*"])
    report = amp.verify(proto, forced.model, data=data)
    assert report.verdict == "failed"
    assert "does not run" in report.problems[0] and "ScatterND" in report.problems[0]


def test_verify_fails_a_file_that_is_worse_than_its_twin():
    proto, data = log_sum_exp()
    forced = amp.convert(proto, verify=False, force_low=["*"])
    assert not np.isfinite(as_deployed(forced.model, data[0])).all()
    assert amp.verify(proto, forced.model, data=data).verdict == "failed"


def test_a_forced_node_is_not_moved_and_the_verdict_says_so():
    proto, data = scatter_in_second_branch()
    with pytest.raises(amp.VerificationError, match="no nodes were found") as raised:
        amp.convert(proto, data=data, force_low=["*"])
    assert "ScatterND" in low_ops(raised.value.result.model)


def test_a_loop_that_never_ends_in_16_bits_stays_fp32_and_the_plan_replays(impatient, tmp_path, monkeypatch):
    """With no hazard to foresee it, so that the hang really happens."""
    monkeypatch.setattr("amp.plan.planner.all_hazards", tuple)
    proto, data = newton()
    result = converted(proto, data=data, save_plan=tmp_path / "plan.json")
    assert result.report.verdict == "passed"
    assert low_ops(result.model) == ["MatMul", "MatMul"]
    assert "does not come to an end" in reasons(result)["r"]
    replayed = converted(proto, data=data, plan=tmp_path / "plan.json")
    assert replayed.model.graph == result.model.graph


def test_a_hang_that_may_not_be_repaired_fails(impatient):
    proto, data = newton()
    report = amp.verify(proto, amp.convert(proto, verify=False, force_low=["*"]).model, data=data)
    assert report.verdict == "failed"
    assert "was still running the model" in report.problems[0]


def test_an_invalid_result_is_repaired_even_without_samples(monkeypatch):
    """Stands in for any op whose schema admits 16 bits that the checker then refuses."""

    def refuses_low_tanh(original, result):
        return "Tanh takes no float16" if "Tanh" in low_ops(result.proto) else None

    monkeypatch.setattr("amp.verification.faults.new_fault", refuses_low_tanh)
    result = converted(model("a = MatMul(x, w) b = Tanh(a) c = Relu(b) y = MatMul(c, w)"), verify=False)
    assert not result.report.problems
    assert "Tanh takes no float16" in reasons(result)["b"]
    assert low_ops(result.model).count("MatMul") == 2


def search(guilty, trials):
    suspects = [Suspect((str(index),), f"op{index % 7}", 1) for index in range(1000)]
    budget = Budget(trials, Deadline())
    groups = find_culprits(suspects, lambda held: guilty <= held, budget)
    return groups and {site for group in groups for suspect in group for site in suspect.sites}, budget.used


def test_culprits_are_found_among_a_thousand_nodes():
    found, trials = search({"3", "500"}, 48)
    assert found == {"3", "500"} and trials < 40


def test_a_search_that_is_cut_short_still_holds_a_cure():
    found, _ = search({"3", "500", "777"}, 8)
    assert {"3", "500", "777"} < found and len(found) < 500


def test_no_culprits_are_named_if_nothing_cures():
    assert search({"elsewhere"}, 48) == (None, 1)


def test_a_fused_op_that_breaks_the_file_in_any_precision_is_left_unfused(monkeypatch):
    """Stands in for a runtime that takes a fused op as written, and fails on it when it optimises."""

    def refuses_fused_norm(original, result):
        return "no LayerNormalization here" if "LayerNormalization" in ops(result.proto) else None

    proto = case("layernorm_affine_opset17")
    assert "LayerNormalization" in ops(converted(proto).model)
    monkeypatch.setattr("amp.verification.faults.new_fault", refuses_fused_norm)
    result = converted(proto)
    assert result.report.verdict == "passed"
    assert "LayerNormalization" not in ops(result.model)
    assert any("nothing was fused" in note and "no LayerNormalization here" in note for note in result.report.notes)


def test_what_the_optimiser_does_to_the_original_is_not_held_against_the_file():
    """Folding the two factors into the weights changes the last bit, which the sine makes a large error."""
    body = "c = Conv(x, k) m = Mul(c, f) a = Mul(m, big) noise = Sin(a) y = MatMul(x, w)"
    io = "(float[1,1,4,4] x) => (float[1,1,4,4] noise, float[1,1,4,4] y)"
    report = converted(model(body, io, k=[[[[0.3]]]], f=[[[1.7]]], big=1e7)).report
    assert report.verdict == "passed"
    assert any("optimiser off" in spot for spot in report.verification.blind_spots)
