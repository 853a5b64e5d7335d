"""Small models in ONNX text, and what tests ask of converted ones."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper

import amp
from amp.graph.view import View
from amp.model import walk
from amp.model.load import load

ROOT = Path(__file__).parent.parent
CASES = sorted((ROOT / "tests" / "cases").glob("*.onnxtxt"))
LOW = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
W = np.array([[4, -2, 1, 6], [-4, 3, 2, 1], [2, 4, -6, 3], [1, -3, 4, 2]], np.float32) / 8


def model(body, io="(float[2,4] x) => (float[2,4] y)", opset=18, **weights):
    """`w`, a 4x4 matrix, is there if the body uses it. Python floats become fp32, and ints int64."""
    imports = f'"": {opset}' + "".join(f', "{d}": 1' for d in ("com.microsoft", "my.ops") if d in body)
    made = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {io} {{ {body} }}")
    if any("w" in node.input for node in walk.nodes(made.graph)):
        weights.setdefault("w", W)
    for name, value in weights.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        made.graph.initializer.append(numpy_helper.from_array(array, name))
    return made


def case(name):
    return onnx.parser.parse_model((ROOT / "tests" / "cases" / f"{name}.onnxtxt").read_text())


def mlp(width=64, depth=3, seed=0, **replaced):
    """MatMul, Add and Relu layers, with weights large enough to be held outside the protobuf."""
    random = np.random.default_rng(seed)
    weights, lines, last = {}, [], "x"
    for k in range(depth):
        weights[f"w{k}"] = random.standard_normal((width, width)) / width**0.5
        weights[f"b{k}"] = random.standard_normal(width) / 10
        lines.append(f"m{k} = MatMul({last}, w{k}) a{k} = Add(m{k}, b{k})")
        last = "y" if k == depth - 1 else f"r{k}"
        lines.append(f"{last} = Relu(a{k})")
    return model(" ".join(lines), f"(float[N,{width}] x) => (float[N,{width}] y)", **{**weights, **replaced})


def samples(proto, count=4, seed=0, scale=1.0):
    random, stored = np.random.default_rng(seed), {tensor.name for tensor in proto.graph.initializer}
    shapes = {
        value.name: [dim.dim_value or 4 for dim in value.type.tensor_type.shape.dim]
        for value in proto.graph.input
        if value.name not in stored
    }
    return [
        {name: np.asarray(scale * random.standard_normal(shape), np.float32) for name, shape in shapes.items()}
        for _ in range(count)
    ]


def converted(proto, **options):
    """Converted and verified on random samples, and held against the full checker here too."""
    if options.get("verify", True):
        options.setdefault("data", samples(proto))
    result = amp.convert(proto, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


def run(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def low_ops(proto):
    """The op types of the nodes that read 16-bit data, in graph order, Casts aside."""
    view = View(load(proto))
    return [n.op for n in view.nodes if n.op != "Cast" and any(view.elem(name) in LOW.values() for name in n.inputs)]


def ops(proto):
    return [node.op_type for node in walk.nodes(proto.graph)]


def weights(proto):
    return {t.name: numpy_helper.to_array(t) for graph in walk.graphs(proto.graph) for t in graph.initializer}


def reasons(result):
    return {node.name: f"{node.rule}: {node.reason}" for node in result.report.fp32_nodes}


def error(report):
    return max(check.error for check in report.verification.outputs)


def relative_error(expected, actual):
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
