"""State that is fed back, step after step."""

import numpy as np
import onnx
import pytest
from graphs import converted, model, relative_error, run, samples

import amp
from amp.pipeline.references import References
from amp.pipeline.request import Request
from amp.prepare.inlining import open_model
from amp.report.json_format import load_reports
from amp.runtime.runner import Runner
from amp.settings import Settings
from amp.verification import rollout


def averager(old="s_in", new="s_out", keep=0.999):
    """A running mean, whose small steps fp16 loses."""
    body = (
        f"h = MatMul(x, w) a = Mul({old}, keep) b = Mul(h, take) {new} = Add(a, b) d = Sub(h, {new}) y = MatMul(d, w)"
    )
    io = f"(float[1,4] x, float[1,4] {old}) => (float[1,4] y, float[1,4] {new})"
    return model(body, io, keep=keep, take=0.001)


def decoder(places=64, **replaced):
    """It runs only if the mask and the positions grow with the cache."""
    body = """e = Gather(table, input_ids) p = Gather(places, position_ids) x = Add(e, p) k = MatMul(x, wk)
        present = Concat<axis = 1>(past, k) t = Transpose<perm = [0, 2, 1]>(present) s = MatMul(x, t)
        m = Cast<to = 1>(attention_mask) u = Unsqueeze(m, one) masked = Mul(s, u) a = Softmax(masked)
        v = MatMul(a, present) h = Add(v, x) logits = MatMul(h, head)"""
    io = """(int64[B,S] input_ids, int64[B,T] attention_mask, int64[B,S] position_ids, float[B,P,8] past)
        => (float[B,S,40] logits, float[B,T,8] present)"""
    random = np.random.default_rng(1)
    shapes = {"table": (40, 8), "places": (places, 8), "wk": (8, 8), "head": (8, 40)}
    stored = {name: random.standard_normal(shape) / 2 for name, shape in shapes.items()}
    return model(body, io, one=[1], **stored | replaced)


PROMPT = {
    "input_ids": np.array([[3, 1, 4]]),
    "attention_mask": np.ones((1, 3), np.int64),
    "position_ids": np.array([[0, 1, 2]]),
    "past": np.zeros((1, 0, 8), np.float32),
}


def after_steps(graph, data, steps):
    state = data[0]["s_in"]
    for step in range(steps):
        y, state = run(graph, {"x": data[step % len(data)]["x"], "s_in": state})
    return y


def test_a_slow_drift_is_found_and_tuned_away():
    graph = averager()
    data = samples(graph, 3)
    one_step, tuned = converted(graph, data=data, steps=0), converted(graph, data=data, steps=300, tolerance=0.01)
    assert "--steps 0" in one_step.report.verification.blind_spots[-1]
    assert tuned.report.census.work_share == 1
    right = after_steps(graph, data, 300)
    assert relative_error(right, after_steps(amp.twin(tuned.model), data, 300)) < 0.01
    assert relative_error(right, after_steps(amp.twin(one_step.model), data, 300)) > 0.02


def test_by_default_a_fixed_state_runs_5000_steps_and_verify_fails_on_drift():
    graph = averager()
    report = amp.verify(graph, converted(graph, verify=False).model, data=samples(graph))
    assert (report.verdict, report.verification.state.steps) == ("failed", 5000)
    assert all(check.passed for check in report.verification.outputs)
    assert report.problems[0].startswith("with the state fed back, at step ")


def test_a_state_that_decays_is_found_under_any_name():
    state = converted(averager("before", "after"), steps=5).report.verification.state
    assert [(pair.input, pair.output, pair.found) for pair in state.pairs] == [("before", "after", True)]


def test_a_plain_sum_with_other_names_is_fed_back_once_it_is_named():
    graph = averager("before", "after", keep=1.0)
    assert converted(graph).report.verification.state is None
    state = converted(graph, state={"before": "after"}, steps=5).report.verification.state
    assert ([(pair.input, pair.output, pair.found) for pair in state.pairs], state.steps) == (
        [("before", "after", False)],
        5,
    )
    with pytest.raises(amp.InputError, match="--state"):
        converted(graph, state={"before": "later"})


def test_a_large_model_runs_fewer_steps_and_says_how_many(monkeypatch, tmp_path):
    monkeypatch.setattr(rollout, "_AFFORDABLE_SECONDS", 0.005)
    state = converted(averager(), report=tmp_path / "r.md").report.verification.state
    assert 4 <= state.steps < state.wanted_steps == 5000
    assert f"fed back for {state.steps} steps, fewer than the 5,000 wanted" in (tmp_path / "r.md").read_text()


def test_a_decoder_generates_32_tokens_and_every_report_shows_them(tmp_path):
    paths = [tmp_path / f"report.{suffix}" for suffix in ("json", "md", "xml", "html")]
    report = converted(decoder(), data=PROMPT, report=paths).report
    state = report.verification.state
    assert (report.verdict, state.grows, state.steps, state.tokens, state.agreeing_tokens) == (
        "passed",
        True,
        32,
        32,
        32,
    )
    assert load_reports(paths[0]) == [report]
    for path in paths[1:]:
        assert "32 of 32 generated tokens agree" in path.read_text()
        assert "(found by amp)" in path.read_text()


def test_a_fault_at_a_later_position_shows_at_its_step():
    places = np.random.default_rng(2).standard_normal((64, 8))
    graph = decoder()
    good, bad = (onnx.ModelProto.FromString(graph.SerializeToString()) for _ in range(2))
    for copy, table in ((good, places), (bad, np.where(np.arange(64)[:, None] == 20, -5 * places, places))):
        stored = next(tensor for tensor in copy.graph.initializer if tensor.name == "places")
        stored.raw_data = np.float32(table).tobytes()
    report = amp.verify(good, bad, data=PROMPT)
    assert report.verdict == "failed"
    assert report.verification.state.first_changed_step == 19  # the prompt's step takes three positions


def test_the_steps_end_where_the_original_does():
    report = converted(decoder(places=12), data=PROMPT).report
    assert (report.verdict, report.verification.state.steps) == ("passed", 10)


def test_a_chaotic_original_leaves_a_doubt():
    io = "(float[1,16] x, float[1,16] h0) => (float[1,16] hn)"
    graph = model(
        "m = MatMul(h0, w) a = Add(m, x) hn = Sin(a)", io, w=np.random.default_rng(0).standard_normal((16, 16))
    )
    report = converted(graph, steps=100).report
    assert (report.verdict, report.tuning) == ("inconclusive", None)
    assert "chaotic" in report.verification.doubts[0]


@pytest.mark.parametrize(
    ("io", "elem", "follower"),
    [(["past*=low"], 10, "present"), (["present=low"], 10, "past"), (["low", "past=keep"], 1, "present")],
)
def test_io_sets_both_ends_of_a_pair(io, elem, follower):
    result = converted(decoder(), data=PROMPT, io=io, steps=3)
    ends = (result.model.graph.input[-1], result.model.graph.output[-1])
    assert [value.type.tensor_type.elem_type for value in ends] == [elem, elem]
    assert any(note.endswith(f"the other end follows it: {follower}") for note in result.report.notes)


def test_a_result_whose_state_cannot_be_fed_back_fails():
    other = converted(averager("before", "after", keep=1.0), io="before=low", verify=False).model
    graph = averager("before", "after", keep=1.0)
    report = amp.verify(graph, other, data=samples(graph), state="before=after", steps=2)
    assert "to which it is fed back, takes tensor(float16)" in report.problems[0]


def test_a_cell_that_wanders_behind_a_tanh_is_judged_by_the_outputs():
    io = "(float[1,4] x, float[1,4] c0) => (float[1,4] y, float[1,4] cn)"
    graph, other = (model("s = Add(c0, k) cn = Add(s, x) y = Tanh(cn)", io, k=k) for k in (1.0, 1.1))
    data = {"x": [[1.0, 2, 3, 4]], "c0": [[100.5] * 4]}
    assert amp.verify(graph, other, data=data, steps=200).verdict == "passed"
    assert amp.verify(graph, other, data=data, steps=200, tolerance={"cn": 0.02}).verdict == "failed"


def inputs_of_steps(monkeypatch, graph, data, padding):
    """What the original is fed, after its one sample."""
    fed, run_once = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, feeds: fed.append(feeds) or run_once(self, feeds))
    request = Request(Settings.from_keywords("convert", {"data": data, "steps": 4, "padding": padding}))
    assert References(open_model(graph), request).for_verdict.rollout.steps == 4
    return fed[1:]


def test_with_padding_on_the_right_no_step_puts_tokens_behind_it(monkeypatch):
    padded = PROMPT | {"attention_mask": np.array([[1, 1, 0]])}
    masks = [step["attention_mask"] for step in inputs_of_steps(monkeypatch, decoder(), padded, "right")]
    assert [mask.tolist() for mask in masks] == [[[1] * length] for length in (3, 4, 5, 6)]


@pytest.mark.parametrize(("padding", "lengths"), [("none", [3, 1, 1, 1]), ("any", [3, 3, 3, 3])])
def test_with_no_padding_a_batch_takes_one_token_a_step(monkeypatch, padding, lengths):
    io = "(float[B,S,4] x, float[B,P,4] past) => (float[B,1,4] y, float[B,T,4] present)"
    graph = model("present = Concat<axis = 1>(past, x) y = ReduceMean(present, one)", io, one=[1])
    data = {"x": np.arange(24.0).reshape(2, 3, 4), "past": np.zeros((2, 0, 4))}
    assert [step["x"].shape[1] for step in inputs_of_steps(monkeypatch, graph, data, padding)] == lengths
