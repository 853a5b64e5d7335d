"""The rules: they can be recomputed, they fail broken copies of any output, and they pass true conversions."""

import re

import numpy as np
import pytest
from graphs import ROOT, converted, mlp, model, run, samples

import amp


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def replaying(outputs, name="y"):
    """A model that gives `outputs[i]` for the input i."""
    shape = ",".join(map(str, outputs.shape[1:]))
    return model(f"{name} = Gather(table, i)", f"(int64 i) => (float[{shape}] {name})", table=outputs)


def judged(originals, results, name="y", **options):
    data = [{"i": np.array(index)} for index in range(len(originals))]
    return amp.verify(replaying(originals, name), replaying(results, name), data=data, **options)


def failed_rules(report):
    return {each.rule for check in report.verification.outputs for each in check.figures if each.value > each.limit}


@pytest.mark.parametrize(("io", "width"), [("N,32", 32), ("2,40,32", 32), ("2,40,32", 20), ("2,40,32", 4)])
def test_the_documented_code_gives_the_reports_figures(io, width):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "outputs.md").read_text(), re.DOTALL)
    exec(code, documented := {})
    io = f"(float[{io}] x) => (float[{io[:-2]}{width}] y)"
    graph = model("h = MatMul(x, w) y = Add(h, b)", io, w=normal(32, width), b=20 + 9 * normal(width, seed=1))
    result = converted(graph, data=(data := samples(graph, 5)))
    originals, results = ([np.float64(run(each, x)[0]) for x in data] for each in (graph, amp.twin(result.model)))
    by_sample = list(documented["figures"](originals, results))
    reported = {each.rule: each for each in result.report.verification.outputs[0].figures}
    for rule, times in {"size": 1, "row": 1, "spread": 10, "vector": 15}.items():
        recomputed = max(figures[rule] for figures in by_sample)
        assert reported[rule].limit == pytest.approx(0.02 * times)
        if (rule, width) == ("vector", 4):  # so few values are a special case
            assert reported[rule].value <= recomputed * 1.0001
        else:
            assert reported[rule].value == pytest.approx(recomputed, rel=1e-4)


def head(last, shape, width, offset=0.0, scale=1.0):
    """Two layers, which end as models of some kind do."""
    body = f"a = MatMul(x, first) r = Tanh(a) m = MatMul(r, second) h = Add(m, offset) {last}"
    io = f"(float[{shape},16] x) => (float[{shape},{width}] y)"
    return model(body, io, first=normal(16, 32) / 4, second=scale * normal(32, width, seed=1) / 4, offset=offset)


KINDS = {
    "temperature": lambda: head("y = Identity(h)", "32", 1, offset=288.0, scale=3),
    "forecast": lambda: head("y = Identity(h)", "8", 24, offset=288.0, scale=9),
    "ranking": lambda: head("y = Identity(h)", "20", 1, offset=-9.0, scale=0.1),
    "mixed units": lambda: head("y = Identity(h)", "50", 6, scale=np.array([300, 300, 300, 300, 1, 1])),
    "classes": lambda: head("y = Identity(h)", "2", 1000, offset=-10.0),
    "tokens": lambda: head("y = LogSoftmax(h)", "2,600", 29),
    "probabilities": lambda: head("y = Softmax(h)", "8", 10),
    "embeddings": lambda: head("y = LpNormalization(h)", "2,900", 64),
    "feature maps": lambda: head("y = Relu(h)", "2,8,20", 20, offset=0.5),
}


def gives_the_mean(outputs):
    return np.broadcast_to(outputs.reshape(-1, outputs.shape[-1]).mean(0), outputs.shape)


def swaps_rows(outputs):
    return outputs[:, ::-1]


def zeroes_a_channel(outputs):
    return outputs * (np.arange(outputs.shape[-1]) < outputs.shape[-1] - 1)


def garbles_a_vector(outputs):
    """The last one, so that each value lies as far from its channel's mean as before, on the other side."""
    vectors = outputs.reshape(-1, outputs.shape[-1]).copy()
    vectors[-1] = 2 * vectors.mean(0) - vectors[-1] + vectors.std(0) * np.sign(vectors.mean(0) - vectors[-1])
    return vectors.reshape(outputs.shape)


@pytest.mark.parametrize("kind", KINDS)
def test_broken_copies_fail_and_the_true_conversion_passes(kind):
    graph = KINDS[kind]()
    data = samples(graph, 3)
    result = converted(graph, data=data)
    assert (result.report.verdict, result.report.census.work_share > 0.3) == ("passed", True)
    originals, results = (np.stack([run(each, x)[0] for x in data]) for each in (graph, amp.twin(result.model)))
    assert judged(originals, results).verdict == "passed"
    for mutation in (gives_the_mean, swaps_rows, zeroes_a_channel, garbles_a_vector):
        assert judged(originals, mutation(results)).verdict == "failed", mutation.__name__


@pytest.mark.parametrize("shape", [(4, 1), (4, 1, 1), (1, 8), (1, 1, 8), (2, 1, 3, 4, 4), (2, 1, 1, 300)])
def test_a_constant_fails_whatever_the_shape(shape):
    kelvin = 288 + normal(*shape)
    assert "spread" in failed_rules(judged(kelvin, np.full(shape, 288.0)))


def test_one_column_that_ignores_its_input_fails_beside_others_that_vary_more():
    table = normal(2, 40, 3) * [500, 500, 1] + [0, 0, 288]
    report = judged(table, np.where([False, False, True], 288, table))
    assert (failed_rules(report), report.verification.outputs[0].worst_part) == (
        {"spread", "order"},
        "channel 2 of axis 1",
    )


@pytest.mark.parametrize("width", [8, 32])
def test_a_huge_token_does_not_hide_the_others(width):
    tokens, garbage = normal(2, 1, 40, width), normal(2, 1, 40, width, seed=1)
    tokens[:, :, 0] = garbage[:, :, 0] = 3000 * normal(width)
    assert "vector" in failed_rules(judged(tokens, garbage, "hidden_states"))


def test_logits_with_a_large_mean_are_judged_without_it():
    logits = normal(1, 1, 64) - 68
    assert "row" in failed_rules(judged(logits, logits + 0.05 * normal(64, seed=1)))


def test_a_symbol_that_is_never_chosen_fails():
    scores = normal(2, 1, 1500, 29) - 4
    scores[..., 0] = 10
    scores[:, :, 700, 28] = 11.5
    assert failed_rules(judged(scores, np.minimum(scores, [10] + [8.5] * 28))) == {"top-1"}


def test_a_nearly_empty_output_is_held_against_its_loudest_value():
    sparse = np.zeros((4, 1, 400))
    sparse[1, 0, 7], sparse[2, 0, 196] = 0.2, 0.0026
    assert judged(sparse, np.where(sparse == 0.0026, 0.0039, sparse)).verdict == "passed"
    assert judged(sparse, np.where(sparse == 0.0026, 0.1, sparse)).verdict == "failed"


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_positions_keep_their_spread_beside_a_large_offset(dtype):
    graph = head("y = Identity(h)", "64", 2, offset=[47.6, -122.3], scale=0.01)
    result, sample = converted(graph, dtype=dtype), samples(graph, 1, seed=7)[0]
    want, got = run(graph, sample)[0], run(amp.twin(result.model), sample)[0]
    assert result.report.census.work_share > 0.8
    assert ((got - want).std(0) < 0.25 * want.std(0)).all()


def test_samples_that_barely_differ_fail_nothing_and_are_a_blind_spot():
    graph = head("y = Identity(h)", "2", 5)
    data = [{"x": normal(1, 16) + 1e-3 * normal(2, 16, seed=seed)} for seed in range(1, 12)]
    report = converted(graph, data=data).report
    assert (report.verdict, report.tuning) == ("passed", None)
    assert "barely differ" in report.verification.blind_spots[-1]
    assert not any("barely" in spot for spot in converted(mlp()).report.verification.blind_spots)


@pytest.mark.parametrize("widths", [(2, 3, 2), (3, 20, 1), (20, 2, 40)])
@pytest.mark.parametrize("last", ["Identity", "Round"])
def test_the_last_axis_may_be_a_length(widths, last):
    graph = model(f"a = Mul(x, k) y = {last}(a)", "(float[3,N] x) => (float[3,N] y)", k=9.0)
    data = [{"x": normal(3, width, seed=width)} for width in widths]
    assert amp.verify(graph, graph, data=data).verdict == "passed"
    assert amp.verify(graph, model("y = Neg(x)", "(float[3,N] x) => (float[3,N] y)"), data=data).verdict == "failed"
