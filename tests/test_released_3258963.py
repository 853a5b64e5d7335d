"""What release 0.2.0 added to the interface, and the files that it stored. Never change what this file expects."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import mlp, model, ops, samples
from stored_files import STORED, keys_within, main_ops, stored_graph
from transformers_in_text import feeds

import amp

OPTIONS = {
    "fuse": False,
    "opset": 21,
    "judge": ["y=embeddings"],
    "max_shape": ["x=64x64"],
    "state": ["x=y"],
    "steps": 2,
    "layout": "same",
    "data_file": "weights.bin",
}
RESULTS = json.loads((STORED / "plans-v2-results.json").read_text())


@pytest.mark.parametrize("way", ["keywords", "flags"])
def test_every_new_option_is_taken(cli, way):
    if way == "keywords":
        amp.convert("model.onnx", data="data", output="out.onnx", report="r.json", **OPTIONS)
    else:
        flags = [f"--{key.replace('_', '-')}={np.ravel(value)[0]}" for key, value in OPTIONS.items() if value]
        given = ["model.onnx", "--data", "data", "-o", "out.onnx", "--report", "r.json", "--no-fuse", "--debug"]
        assert cli("convert", *given, *flags).code == 0
    [report] = amp.load_reports("r.json")
    assert (report.verification.outputs[0].kind, report.verification.state.steps) == ("embeddings", 2)
    assert onnx.load(report.output).opset_import[0].version == 21
    assert Path("weights.bin").exists()


def test_recording_and_folders_keep_their_names(folder):
    Path("models").mkdir()
    onnx.save(mlp(), "models/a.onnx")
    with amp.record(folder="samples"):
        session = onnxruntime.InferenceSession("models/a.onnx")
        for sample in samples(mlp()):
            session.run(None, sample)
    result = amp.convert("models", data="samples", output="half", save_plan="plans")
    assert [report.verdict for report in result.reports] == [result.report.verdict] == ["passed"]


def inputs_for(graph):
    if graph.graph.input[0].name != "ids":
        return [feeds(graph, 2, 5, "right"), feeds(graph, 3, 4)]
    rank = len(graph.graph.input[0].type.tensor_type.shape.dim)
    ids = [np.arange(first, first + 6).reshape((2, 3) if rank == 2 else 6) for first in (0, 7, 14)]
    return [{value.name: each for value in graph.graph.input} for each in ids]


@pytest.mark.parametrize("with_samples", [False, True])
@pytest.mark.parametrize("name", RESULTS)
def test_a_version_2_plan_replays_and_passes(name, with_samples, tmp_path):
    graph = stored_graph(name.split(".")[0])
    options = {"data": inputs_for(graph), "steps": 0} if with_samples else {"verify": False}
    if name.endswith("tensorrt"):  # its builder, which that release never asked, has no kernel for so small a head
        options["target"] = "onnx"
    result = amp.convert(graph, plan=STORED / "plans-v2" / f"{name}.json", save_plan=tmp_path / "new.json", **options)
    assert result.report.verdict == ("passed" if with_samples else "unverified")
    assert {op.split()[1] for op in main_ops(result.model)} == {op.split()[1] for op in RESULTS[name]}
    assert (
        amp.convert(graph, plan=tmp_path / "new.json", verify=False, target=result.report.target).model == result.model
    )


def test_a_version_2_plan_survives_retraining():
    graph = stored_graph("blocks", seed=1)
    gain = next(tensor for tensor in graph.graph.initializer if tensor.name == "gain")
    gain.CopyFrom(onnx.numpy_helper.from_array(np.float32(1.1), "gain"))
    result = amp.convert(graph, plan=STORED / "plans-v2" / "blocks.cuda.json", data=inputs_for(graph))
    assert (result.report.verdict, main_ops(result.model)) == ("passed", RESULTS["blocks.cuda"])


def test_a_version_2_plan_still_refuses_another_graph():
    graph = stored_graph("blocks")
    next(node for node in graph.graph.node if node.output[0] == "x5").op_type = "Mul"
    with pytest.raises(amp.InputError, match=r"1 changed \(MatMul 'x5' \(now Mul\)\)"):
        amp.convert(graph, plan=STORED / "plans-v2" / "blocks.cuda.json", verify=False)


def test_a_stored_report_opens_whole():
    stored = json.loads((STORED / "report-v1-3258963.json").read_text())
    [report] = amp.load_reports(STORED / "report-v1-3258963.json")
    now = json.loads(json.dumps(dataclasses.asdict(report)))
    assert keys_within(stored) - {"format", "version"} <= keys_within(now)
    assert all(now[key] == stored[key] for key in ("verdict", "fused", "traffic", "notes"))


def test_version_2_metadata_still_explains_a_model():
    nodes = amp.inspect(STORED / "converted-v2.onnxtxt").fp32_nodes
    assert [(node.name, node.rule) for node in nodes] == [("up", "tuner"), ("down", "tuner")]


def test_a_version_2_target_opens():
    graph = stored_graph("encoder")
    result = amp.convert(graph, target=STORED / "target-v2.toml", data=inputs_for(graph))
    assert "MultiHeadAttention" in ops(result.model)
    assert (result.report.verdict, result.report.oldest_onnxruntime) == ("passed", "1.29")
    assert "subnormals flushed" in result.report.verification.arithmetic


def test_a_version_1_recording_opens(folder):
    onnx.save(model("y = MatMul(x, w)"), "model.onnx")
    report = amp.convert("model.onnx", data=STORED / "recording-v1").report
    assert (report.verdict, report.verification.samples) == ("passed", 2)
