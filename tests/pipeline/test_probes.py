"""Each rewrite is held against the original on inputs that the samples lack, and what is left is stated."""

import json

import numpy as np
import onnx
import pytest
from graphs import converted, model, ops, relative_error, run
from transformers_in_text import attention, feeds

import amp
from amp.prepare import fusing
from amp.prepare.match import Kind, Lowering, Match
from amp.prepare.record import LoweringId

IO = "(float[B,T,4] x, int64[B,T] mask, float[B,S,4] memory, int64[B,T] steps) => (float[B,T,4] y)"
BODY = (
    "f = Cast<to = 1>(mask) off = Sub(one, f) hidden = Unsqueeze(off, last) mean = ReduceMean(memory, second) "
    "s = Cast<to = 1>(steps) far = Unsqueeze(s, last) a = Add(x, mean) b = Add(a, hidden) c = Add(b, far) "
    "p = MatMul(c, w) y = Relu(p)"
)


def sample():
    random = np.random.default_rng(0)
    floats = {name: random.standard_normal((2, 3, 4), np.float32) for name in ("x", "memory")}
    return floats | {"mask": np.ones((2, 3), np.int64), "steps": np.array([[0, 1, 1], [0, 0, 1]])}


def as_float(out, name):
    return out.op("ReduceMax", out.op("Abs", out.cast(name, onnx.TensorProto.FLOAT)), keepdims=0)


# Each gives a number that is 0 on the sample, and on some other inputs is not.
SLIPS = {
    "two sequences have one length": lambda out: out.op("Sub", out.sizes("x", 1), out.sizes("memory", 1)),
    "two sequences have one batch": lambda out: out.op("Sub", out.sizes("x", 0), out.sizes("memory", 0)),
    "nothing is padded": lambda out: "off",
    "integers are 0 or 1": lambda out: out.op("Sub", out.op("Mul", "steps", "steps"), "steps"),
    "no sequence is long": lambda out: out.op("Div", out.sizes("x", 1), out.ints(100)),
    "there are several tokens": lambda out: out.op("Div", out.ints(1), out.sizes("x", 1)),
}


def with_forms(monkeypatch, *slips):
    """A fusion of the last Relu, with one form for each slip; None is a sound one."""

    def form(slip):
        def build(out):
            source = out.op("Add", "p", as_float(out, slip(out))) if slip else "p"
            out.define("Relu", [source], ["y"])

        return Lowering(LoweringId("sound" if slip is None else "hasty"), build)

    forms = [form(slip) for slip in slips]
    monkeypatch.setattr(fusing, "_FINDERS", [lambda view: [Match(Kind.ACTIVATION, "y", [view.producer["y"]], forms)]])
    return model(BODY, IO, one=1.0, last=[-1], second=[1])


@pytest.mark.parametrize("slip", SLIPS)
def test_a_rewrite_that_is_right_only_on_the_samples_gives_way_to_the_next_form(slip, monkeypatch):
    report = converted(with_forms(monkeypatch, SLIPS[slip], None), data=sample()).report
    assert [fused.form for fused in report.fused] == ["sound"]
    assert any(note.startswith("hasty was dropped for 'y'") and "on a probe" in note for note in report.notes)


def test_probes_keep_to_the_padding_that_the_user_states(monkeypatch):
    report = converted(with_forms(monkeypatch, SLIPS["nothing is padded"]), data=sample(), padding="none").report
    assert [fused.form for fused in report.fused] == ["hasty"]
    assert report.assumes[0].startswith("nothing is padded")


def test_a_replay_drops_a_form_that_has_turned_out_wrong(monkeypatch, tmp_path):
    graph = with_forms(monkeypatch, SLIPS["nothing is padded"], None)
    converted(graph, verify=False, save_plan=tmp_path / "plan.json")
    report = converted(graph, data=sample(), plan=tmp_path / "plan.json").report
    assert (report.verdict, [fused.form for fused in report.fused]) == ("passed", ["sound"])


def test_a_replay_without_samples_does_not_bring_back_what_was_found_wrong(monkeypatch, tmp_path):
    graph = with_forms(monkeypatch, SLIPS["nothing is padded"], None)
    first = converted(graph, data=sample(), save_plan=tmp_path / "plan.json")
    assert converted(graph, verify=False, plan=tmp_path / "plan.json").model == first.model


def test_a_step_is_probed_though_every_sample_has_an_empty_cache(monkeypatch):
    def build(out):
        out.define("Relu", [out.op("Add", "p", as_float(out, out.sizes("past_k", 2)))], ["y"])

    form = Lowering(LoweringId("hasty"), build)
    monkeypatch.setattr(fusing, "_FINDERS", [lambda view: [Match(Kind.ACTIVATION, "y", [view.producer["y"]], [form])]])
    io = "(float[B,T,4] x, float[B,1,P,4] past_k) => (float[B,T,4] y, float[B,1,Q,4] present_k)"
    graph = model(
        "u = Unsqueeze(x, one) present_k = Concat<axis = 2>(past_k, u) p = MatMul(x, w) y = Relu(p)", io, one=[1]
    )
    data = {"x": sample()["x"], "past_k": np.zeros((2, 1, 0, 4))}
    assert converted(graph, data=data, steps=0).report.fused == ()


def test_what_is_assumed_stands_in_the_report_the_metadata_and_the_plan(tmp_path):
    graph = attention("padding, by arithmetic")
    data = feeds(graph, 2, 5, "right")
    result = converted(graph, target="cuda", padding="right", data=data, save_plan=tmp_path / "plan.json")
    assumes = result.report.assumes
    assert {"one size for 'mask' and 'x' on axes 0 and 1", "only 0 and 1 in 'mask'"} < set(assumes)
    assert "--padding right" in assumes[0]
    stamp = next(entry.value for entry in result.model.metadata_props if entry.key == "amp.plan")
    assert json.loads(stamp)["assumes"] == list(assumes)
    assert amp.inspect(result.model).assumes == amp.verify(graph, result.model, data=data).assumes == assumes
    assert amp.convert(graph, plan=tmp_path / "plan.json", verify=False).report.assumes == assumes
    with pytest.raises(amp.InputError, match="contradicts --padding right"):
        amp.convert(graph, plan=tmp_path / "plan.json", data=feeds(graph, 2, 5, "left"))


def test_an_assumption_that_a_sample_contradicts_is_withdrawn(tmp_path):
    graph = attention("padding, by arithmetic")
    shared = feeds(graph, 3, 5, "right")
    shared["mask"] = shared["mask"][:1]
    result = converted(graph, target="cuda", data=shared, save_plan=tmp_path / "plan.json")
    assert result.report.verdict == "passed"
    assert "one size for 'mask' and 'x' on axis 1" in result.report.assumes
    assert converted(graph, plan=tmp_path / "plan.json", verify=False).model == result.model


def embeddings():
    random = np.random.default_rng(0)
    values = {"words": random.standard_normal((20, 8)), "places": random.standard_normal((9, 8))}
    body = "a = Gather(words, ids) b = Gather(places, at) s = Add(a, b) y = LayerNormalization(s, gamma, beta)"
    io = "(int64[N,T] ids, int64[N,T] at) => (float[N,T,8] y)"
    return model(body, io, gamma=np.ones(8), beta=np.zeros(8), **values)


def test_a_negative_id_is_stated_away_or_works():
    graph, usual = embeddings(), {"ids": np.array([[3, 19, 0]]), "at": np.array([[0, 1, 2]])}
    fast = converted(graph, target="cuda", data=usual)
    assert "EmbedLayerNormalization" in ops(fast.model)
    assert "no negative id in 'ids' and 'at'" in fast.report.assumes

    negative = usual | {"ids": np.array([[3, 4, -1]])}
    careful = converted(graph, target="cuda", data=negative)
    assert not any("negative" in line for line in careful.report.assumes)
    assert relative_error(run(graph, negative)[0], run(careful.model, negative)[0]) < 0.005


@pytest.mark.parametrize(
    ("padding", "given", "message"),
    [
        ("right", "left", "a row of 'mask' is not ones followed by zeros"),
        ("right", "whole", "a row of 'mask' is not ones followed by zeros"),
        ("none", "right", "'mask' is padded"),
        ("none", "none", "several tokens on top of a cache, in a batch of more than 1"),
    ],
)
@pytest.mark.parametrize("option", ["data", "eval_data"])
def test_a_sample_that_contradicts_the_padding_is_refused(padding, given, message, option):
    graph = attention("causal and padding", past=True)
    sources = {"data": feeds(graph, 1, 4), option: feeds(graph, 2, 4, given)}
    with pytest.raises(amp.InputError, match=f"contradicts --padding {padding}: .*{message}"):
        amp.convert(graph, padding=padding, steps=0, **sources)


def test_padding_is_never_concluded():
    graph = attention("padding, by arithmetic")
    report = converted(graph, target="cuda", data=feeds(graph, 2, 5, "right")).report
    assert not any("--padding" in line for line in report.assumes)


@pytest.mark.parametrize("io", ["keep", "past*=low"])
def test_a_cache_that_is_cast_at_each_step_is_pointed_out(io):
    graph = attention("causal", past=True)
    report = converted(graph, data=feeds(graph, 1, 4), io=io, steps=0).report
    assert any("--io 'past*=low'" in advice for advice in report.advice) == (io == "keep")


def test_a_fused_op_that_must_stay_fp32_gives_way_if_the_target_lacks_that_kernel():
    graph = attention("causal", kv_heads=2, past=True)
    data = feeds(graph, 1, 4)
    options = {"target": "cuda", "padding": "none", "steps": 0}
    assert "GroupQueryAttention" in ops(converted(graph, data=data, **options).model)
    result = converted(graph, data=data | {"past_v": data["past_v"] * 1e5}, **options)
    assert (result.report.verdict, "GroupQueryAttention" in ops(result.model)) == ("passed", False)
    assert any("GroupQueryAttention is not used" in note for note in result.report.notes)
