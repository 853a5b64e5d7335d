"""What each release stored opens whole, and its plans replay and pass."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import case, mlp, model, ops, samples
from stored_files import STORED, keys_within, stored_graph
from transformers_in_text import feeds

import amp

PLANS = sorted(STORED.glob("plans-v*/*.json"))


def inputs_for(graph):
    if graph.graph.input[0].name != "ids":
        return [feeds(graph, 2, 5, "right"), feeds(graph, 3, 4)]
    rank = len(graph.graph.input[0].type.tensor_type.shape.dim)
    ids = [np.arange(first, first + 6).reshape((2, 3) if rank == 2 else 6) for first in (0, 7, 14)]
    return [{value.name: each for value in graph.graph.input} for each in ids]


def graph_and_samples(plan):
    name = plan.name.split(".")[0]
    if (STORED / "graphs" / f"{name}.onnxtxt").exists():
        graph = stored_graph(name)
        return graph, inputs_for(graph)
    graph = mlp() if name == "mlp" else case(name)
    return graph, samples(graph)


def edited(path, node_id, precision, folder):
    plan = json.loads(path.read_text())
    next(node for node in plan["nodes"] if node["id"] == node_id)["precision"] = precision
    (folder / "edited.json").write_text(json.dumps(plan))
    return folder / "edited.json"


@pytest.mark.parametrize("path", PLANS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_plan_replays_passes_and_keeps_what_it_decided(path, tmp_path):
    (graph, data), stored = graph_and_samples(path), json.loads(path.read_text())
    # TensorRT's builder, which that release never asked, has no kernel for so small a head.
    target = "onnx" if stored["target"] == "tensorrt" else None
    result = amp.convert(graph, plan=path, data=data, steps=0, target=target, save_plan=tmp_path / "new.json")
    assert (result.report.verdict, result.report.dtype) == ("passed", stored["dtype"])

    new = json.loads((tmp_path / "new.json").read_text())
    assert all(new[key] == stored[key] for key in ("dtype", "level", "target", "low_io"))
    assert stored.get("judging", {}).items() <= new["judging"].items()
    now = {node["id"]: node["precision"] for node in new["nodes"] if node["precision"]}
    then = {node["id"]: node["precision"] for node in stored["nodes"] if node.get("precision")}
    assert now.keys() & then.keys()
    assert {key: now[key] for key in now.keys() & then.keys()} == {key: then[key] for key in now.keys() & then.keys()}
    assert amp.convert(graph, plan=tmp_path / "new.json", verify=False, target=target).model == result.model


@pytest.mark.parametrize("path", ["plans-v1/mlp.json", "plans-v3/cross.weights.json"])
def test_a_plan_keeps_its_weights_in_16_bits(path):
    graph, _ = graph_and_samples(STORED / path)
    weights = amp.convert(graph, plan=STORED / path, verify=False).model.graph.initializer
    assert {tensor.data_type for tensor in weights if np.prod(tensor.dims) >= 256} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize(
    ("path", "node"),
    [
        ("plans-v1/layernorm_spelled_out.json", "y"),
        ("plans-v2/encoder.cuda.json", "joined"),
        ("plans-v3/blocks.cuda.json", "y"),
    ],
)
def test_an_edit_by_hand_outlives_the_new_fusions(path, node, tmp_path):
    graph, _ = graph_and_samples(STORED / path)
    plan = edited(STORED / path, node, "fp32", tmp_path)
    amp.convert(graph, plan=plan, verify=False, save_plan=tmp_path / "new.json")
    nodes = json.loads((tmp_path / "new.json").read_text())["nodes"]
    assert [entry["precision"] for entry in nodes if entry["id"] == node] == ["fp32"]


@pytest.mark.parametrize(("rule", "is_fused"), [("plan", False), ("tuner", True)])
def test_an_fp32_node_stays_fp32_where_todays_amp_would_fuse_it(rule, is_fused, tmp_path):
    body = "h = MatMul(x, w) d = Div(h, root) e = Erf(d) o = Add(e, one) k = Mul(half, o) y = Mul(h, k)"
    graph, path = model(body, root=2**0.5, one=1.0, half=0.5), tmp_path / "plan.json"
    amp.convert(graph, target="cuda", fuse=False, verify=False, save_plan=path)
    plan = json.loads(path.read_text())
    plan["preparation"]["clean_up"] = True  # as if it came from an amp that did not know this fusion
    next(node for node in plan["nodes"] if node["id"] == "e").update(precision="fp32", rule=rule)
    path.write_text(json.dumps(plan))
    result = amp.convert(graph, plan=path, data=samples(graph))
    assert ("Gelu" in ops(result.model)) == is_fused
    assert [node.op_type for node in result.report.fp32_nodes if node.rule == rule] == [
        "com.microsoft.Gelu" if is_fused else "Erf"
    ]


@pytest.mark.parametrize("version", [2, 3])
def test_a_plan_survives_retraining(version):
    graph = stored_graph("blocks", seed=1)
    gain = next(tensor for tensor in graph.graph.initializer if tensor.name == "gain")
    gain.CopyFrom(onnx.numpy_helper.from_array(np.float32(1.1), "gain"))
    report = amp.convert(graph, plan=STORED / f"plans-v{version}" / "blocks.cuda.json", data=inputs_for(graph)).report
    assert report.verdict == "passed"
    assert report.fused


@pytest.mark.parametrize("version", [2, 3])
def test_a_plan_refuses_another_graph(version):
    graph, plan = stored_graph("blocks"), STORED / f"plans-v{version}" / "blocks.cuda.json"
    next(node for node in graph.graph.node if node.output[0] == "x5").op_type = "Mul"
    with pytest.raises(amp.InputError, match=r"1 changed \(MatMul 'x5' \(now Mul\)\)"):
        amp.convert(graph, plan=plan, verify=False)
    with pytest.raises(amp.InputError, match="the graph has changed"):
        amp.convert(model("other = Relu(x)", "(float[2,4] x) => (float[2,4] other)"), plan=plan, verify=False)


@pytest.mark.parametrize("name", ["report-v1", "report-v1-3258963", "report-v1-61b9c9c"])
def test_a_report_opens_whole(name):
    stored = json.loads((STORED / f"{name}.json").read_text())
    [report] = amp.load_reports(STORED / f"{name}.json")
    now = json.loads(json.dumps(dataclasses.asdict(report)))
    assert keys_within(stored) - {"format", "version"} <= keys_within(now)
    assert all(
        now[key] == stored[key] for key in stored.keys() & {"verdict", "fp32_nodes", "fused", "traffic", "notes"}
    )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_metadata_still_explains_a_model(version):
    report = amp.inspect(STORED / f"converted-v{version}.onnxtxt")
    assert [(node.name, node.rule) for node in report.fp32_nodes] == [("up", "tuner"), ("down", "tuner")]
    assert ["INFERENCE_PRECISION_HINT" in line for line in report.assumes] == [True] * (version == 3)


def test_a_version_1_target_opens(folder):
    Path("npu.toml").write_text(
        'format = 1\nname = "npu"\ndescription = "d"\nsource = "s"\nstore_weights = false\n'
        '[arithmetic]\naccumulate = "16-bit"\nflush_subnormals = true\ntf32 = true\n'
        '[kernels.fp16]\nMatMul = "1-10, 11+"\n[kernels.fp32]\nRelu = "6+"'
    )
    report = amp.convert("model.onnx", data="data", target="npu.toml").report
    assert report.verification.arithmetic == "emulated fp16 storage, fp16 accumulation, subnormals flushed, TF32"
    assert {node.op_type for node in report.fp32_nodes} == {"Add", "Relu"}


def test_a_version_2_target_opens():
    graph = stored_graph("encoder")
    result = amp.convert(graph, target=STORED / "target-v2.toml", data=inputs_for(graph))
    assert "MultiHeadAttention" in ops(result.model)
    assert (result.report.verdict, result.report.oldest_onnxruntime) == ("passed", "1.29")
    assert "subnormals flushed" in result.report.verification.arithmetic


def test_a_version_3_target_opens():
    graph = stored_graph("encoder")
    result = amp.convert(graph, target=STORED / "target-v3.toml", data=inputs_for(graph))
    assert (result.report.verdict, result.report.target) == ("passed", "my-gpu")
    assert [fused.kind for fused in result.report.fused].count("attention") == 1


def test_a_version_1_recording_opens(folder):
    onnx.save(model("y = MatMul(x, w)"), "model.onnx")
    report = amp.convert("model.onnx", data=STORED / "recording-v1").report
    assert (report.verdict, report.verification.samples) == ("passed", 2)
