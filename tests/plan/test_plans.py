import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import CASES, ROOT, W, case, converted, low_ops, mlp, model, ops, reasons, samples

import amp
from amp.prepare.fusions import shortcuts


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("name", [path.stem for path in CASES])
def test_a_replay_gives_the_same_bytes_without_tuning(name, dtype, tmp_path):
    graph, stages = case(name), set()
    first = converted(graph, dtype=dtype, save_plan=tmp_path / "plan.json")
    again = converted(graph, plan=tmp_path / "plan.json", progress=lambda stage, *_: stages.add(stage))
    assert again.model.SerializeToString() == first.model.SerializeToString()
    assert again.report.verdict == first.report.verdict
    assert "tuning" not in stages
    again.save_plan(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == (tmp_path / "plan.json").read_text()


@pytest.mark.parametrize(
    "options", [{"level": "weights"}, {"io": "low"}, {"target": "cpu"}, {"force_low": "a0", "keep_fp32": "m1"}]
)
def test_a_replay_needs_none_of_the_first_options(options, tmp_path):
    graph = mlp(b0=np.full(64, 1e-7))
    first = converted(graph, save_plan=tmp_path / "plan.json", **options)
    assert amp.convert(graph, plan=tmp_path / "plan.json", verify=False).model == first.model


def test_a_replay_is_verified_for_the_plans_target(tmp_path):
    converted(mlp(), target="webgpu", save_plan=tmp_path / "plan.json")
    assert "fp16 accumulation" in converted(mlp(), plan=tmp_path / "plan.json").report.verification.arithmetic


def test_a_plan_is_readable_and_holds_no_weights(tmp_path):
    for seed in (0, 1):
        converted(mlp(seed=seed), deny="Relu", save_plan=tmp_path / f"{seed}.json")
    text = (tmp_path / "0.json").read_text()
    assert text == (tmp_path / "1.json").read_text()
    line = next(line for line in text.splitlines() if '"id": "r0"' in line)
    assert json.loads(line.rstrip(","))["reason"] == "Relu is on your deny list"


def test_retrained_weights_are_rechecked_and_verified(tmp_path):
    converted(mlp(), save_plan=tmp_path / "plan.json")
    assert converted(mlp(seed=5), plan=tmp_path / "plan.json").report.census.work_share == 1
    result = converted(mlp(w2=np.eye(64) * 1e6), plan=tmp_path / "plan.json", force_low="a2", verify=False)
    assert reasons(result)["m2"].startswith("constant too large")
    assert any("as the weights changed" in note for note in result.report.notes)
    assert reasons(converted(mlp(w1=np.eye(64) * 6e4), plan=tmp_path / "plan.json"))["m1"].startswith("overflow")


def test_a_rescaled_weight_that_no_longer_fits_goes_back_to_fp32(tmp_path):
    converted(model("y = MatMul(x, w)", w=W * 1e6), save_plan=tmp_path / "plan.json")
    assert low_ops(converted(model("y = MatMul(x, w)", w=W * 1e-4), plan=tmp_path / "plan.json").model) == []


def test_a_changed_graph_says_what_changed(tmp_path):
    converted(model("a = MatMul(x, w) b = Relu(a) c = Neg(b) y = MatMul(c, w)"), save_plan=tmp_path / "plan.json")
    with pytest.raises(amp.InputError) as caught:
        amp.convert(model("a = MatMul(x, w) b = Tanh(a) d = Abs(b) y = MatMul(d, w)"), plan=tmp_path / "plan.json")
    assert "1 new (Abs 'd'); 1 gone (Neg 'c'); 2 changed (Relu 'b' (now Tanh), MatMul 'y')" in str(caught.value)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 4', '"version": 5', "version 5 is unknown"),
        ('"amp-plan"', '"other"', "not a plan"),
        ('"opset": 18', '"opset": Infinity', "damaged"),
        ('"low_io"', '"io"', "plan.low_io is missing"),
        ('"precision": "fp16"', '"precision": "fp8"', "must be fp16 or fp32"),
        (', "precision": "fp16"', "", "precision is missing"),
        ("}\n  ]", "", "plan.json"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, old, new, message):
    path = tmp_path / "plan.json"
    converted(mlp(), save_plan=path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(amp.InputError, match=message):
        amp.convert(mlp(), plan=path)


def test_a_plan_can_be_edited_by_hand(tmp_path):
    path = tmp_path / "plan.json"
    converted(case("sequence"), save_plan=path)
    plan = json.loads(path.read_text())
    next(node for node in plan["nodes"] if node["id"] == "rest")["precision"] = "fp32"
    path.write_text(json.dumps(plan), encoding="utf-8-sig")
    assert not any("Sequence" in op for op in low_ops(converted(case("sequence"), plan=path).model))


def test_the_plans_dtype_names_the_output_and_cannot_be_contradicted(cli):
    assert cli("convert", "model.onnx", "--dtype", "bf16", "--save-plan", "plan.json", "-o", "first.onnx").code == 0
    assert cli("convert", "model.onnx", "--plan", "plan.json").code == 0
    assert Path("model.bf16.onnx").read_bytes() == Path("first.onnx").read_bytes()
    assert "the plan is for --dtype bf16" in cli("convert", "model.onnx", "--plan", "plan.json", "--dtype", "fp16").err


def test_a_stored_version_1_plan_replays():
    graph = case("matmul_overflows")
    report = amp.convert(
        graph, plan=ROOT / "tests" / "stored" / "plans-v1" / "matmul_overflows.json", data=samples(graph)
    ).report
    assert (report.verdict, report.rescaled_nodes[0].name) == ("passed", "wide")


def test_the_metadata_records_the_version_and_the_plan(tmp_path):
    result = converted(case("cancellation"), output=tmp_path / "half.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "half.onnx").metadata_props}
    assert metadata["amp.version"] == amp.__version__
    assert json.loads(metadata["amp.plan"])["fp32"][0]["nodes"] == ["down", "up"]
    assert amp.inspect(tmp_path / "half.onnx").fp32_nodes == result.report.fp32_nodes


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"fuse_norms": False}, "--no-fuse-norms"),
        ({"fuse": False}, "--no-fuse"),
        ({"opset": 23}, "--opset"),
        ({"allow": "Exp"}, "--allow"),
        ({"keep_fp32": "m0"}, "--keep-fp32"),
        ({"io": "low"}, "--io"),
        ({"low_weights": True}, "--low-weights"),
    ],
)
def test_an_option_that_a_plan_overrides_is_named_and_not_advised(options, flag, tmp_path):
    graph = mlp()
    first = converted(graph, verify=False, save_plan=tmp_path / "plan.json")
    again = converted(graph, verify=False, plan=tmp_path / "plan.json", **options)
    assert again.model == first.model
    assert [note for note in again.report.notes if flag in note] == [
        f"the plan decides every node, so {flag} had no effect"
    ]


def test_a_weights_plan_is_not_tied_to_the_weights_names(tmp_path):
    converted(mlp(), level="weights", verify=False, save_plan=tmp_path / "plan.json")
    renamed = mlp()
    for tensor in renamed.graph.initializer:
        tensor.name = f"new_{tensor.name}"
    for node in renamed.graph.node:
        node.input[1:] = [f"new_{name}" for name in node.input[1:]]
    again = converted(renamed, verify=False, plan=tmp_path / "plan.json").model
    assert [tensor.data_type for tensor in again.graph.initializer if len(tensor.dims) == 2] == [10, 10, 10]


def trained(gain=1.0, offset=0.0, other=2.0):
    """With the default values, the clean-ups bypass `g` and `o`, and merge `b` into `a`."""
    body = (
        "p = MatMul(x, w) g = Mul(p, gain) o = Add(g, offset) a = Mul(o, first) b = Mul(o, other) s = Add(a, b) "
        "n = LayerNormalization(s, gamma) q = MatMul(n, w) y = Softmax(q)"
    )
    return model(body, gain=gain, offset=offset, first=2.0, other=other, gamma=np.ones(4))


@pytest.mark.parametrize("target", ["onnx", "cuda"])
@pytest.mark.parametrize("change", [{"gain": 1.1}, {"offset": 0.1}, {"other": 1.9}], ids=str)
@pytest.mark.parametrize("backwards", [False, True])
def test_a_plan_survives_weights_that_were_0_or_1_or_equal(change, target, backwards, tmp_path):
    before, after = (trained(**change), trained()) if backwards else (trained(), trained(**change))
    converted(before, target=target, keep_fp32="q", save_plan=tmp_path / "plan.json")
    result = converted(after, plan=tmp_path / "plan.json")
    assert (result.report.verdict, reasons(result)["q"]) == ("passed", "--keep-fp32: matches 'q'")
    assert low_ops(result.model).count("Mul") == low_ops(converted(after, target=target).model).count("Mul")


def test_a_plan_survives_a_clean_up_that_amp_has_learnt_since(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(shortcuts, "_NEUTRAL", {})
        assert "Add" in ops(converted(trained(), keep_fp32="s", save_plan=tmp_path / "plan.json").model)
    result = converted(trained(), plan=tmp_path / "plan.json")
    assert (result.report.verdict, ops(result.model).count("Add")) == ("passed", 1)


def test_a_plan_survives_weights_that_the_exporter_stored_once(tmp_path):
    body = "p = MatMul(x, w) q = MatMul(p, v) y = Relu(q)"
    converted(model(f"v = Identity(w) {body}"), save_plan=tmp_path / "plan.json")
    assert converted(model(body, v=W.T), plan=tmp_path / "plan.json").report.census.work_share == 1


def test_a_fusion_that_the_new_weights_rule_out_is_left(tmp_path):
    def gelu(half):
        body = "h = MatMul(x, w) d = Div(h, root) e = Erf(d) o = Add(e, one) k = Mul(half, o) y = Mul(h, k)"
        return model(body, root=2**0.5, one=1.0, half=half)

    assert "Gelu" in ops(converted(gelu(0.5), target="cuda", save_plan=tmp_path / "plan.json").model)
    report = converted(gelu(0.6), plan=tmp_path / "plan.json").report
    assert (report.verdict, report.fused) == ("passed", ())


@pytest.mark.parametrize(("flags", "tolerance"), [({}, 0.01), ({"tolerance": 0.05}, 0.05), ({"atol": 0.1}, None)])
def test_a_replay_is_judged_as_its_plan_was_unless_a_flag_says_otherwise(flags, tolerance, tmp_path):
    converted(mlp(), tolerance=0.01, judge="y=embeddings", max_shape="x=64x64", save_plan=tmp_path / "plan.json")
    report = converted(mlp(), plan=tmp_path / "plan.json", **flags).report
    assert [(check.tolerance, check.kind) for check in report.verification.outputs] == [(tolerance, "embeddings")]
    [note] = (note for note in report.notes if note.startswith("judged as the plan was"))
    assert ("--tolerance 0.01" in note, "--max-shape x=64x64" in note) == (not flags, True)
    assert converted(mlp(), plan=tmp_path / "plan.json", verify=False).report.verdict == "unverified"


def test_a_plan_names_its_metric_and_runs_none(tmp_path):
    def metric(run):
        return run(samples(mlp())[0])["y"].mean()

    converted(mlp(), metric=metric, max_drop=0.1, save_plan=tmp_path / "plan.json")
    report = converted(mlp(), plan=tmp_path / "plan.json").report
    assert report.verification.metric is None
    assert any("judged by a --metric" in note for note in report.notes)


def test_a_failed_replay_names_the_command_that_mends_the_plan(cli):
    cli("convert", "model.onnx", "--data", "data", "--dtype", "bf16", "--keep-fp32", "m0", "--save-plan", "plan.json")
    onnx.save(mlp(b1=np.full(64, 300.0), b2=np.full(64, -300.0), w2=np.eye(64)), "model.onnx")
    failed = cli("convert", "model.onnx", "--data", "data", "--plan", "plan.json")
    command = "convert model.onnx --data data --dtype bf16 --keep-fp32 m0 --save-plan plan.json"
    assert (failed.code, f"amp {command}" in " ".join(failed.out.split())) == (1, True)
    assert cli(*command.split()).code == cli("convert", "model.onnx", "--data", "data", "--plan", "plan.json").code == 0
