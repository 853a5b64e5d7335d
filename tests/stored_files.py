"""The files in stored/, which earlier releases wrote or were given."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx

STORED = Path(__file__).parent / "stored"
_MAIN = ("Attention", "Norm", "Gelu", "Swish", "Rotary", "MatMul", "Softmax", "ReduceMean", "Erf", "Tanh", "Sigmoid")


def stored_graph(name, seed=0):
    """The text declares each weight as a float input of a fixed shape, which gets seeded values here."""
    made = onnx.parser.parse_model((STORED / "graphs" / f"{name}.onnxtxt").read_text())
    random = np.random.default_rng(seed)
    for value in list(made.graph.input):
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        if all(shape):
            weight = random.standard_normal(shape) / shape[0] ** 0.5
            made.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), value.name))
            made.graph.input.remove(value)
    return made


def main_ops(proto):
    """How often each fused op, or op that could have been fused, gives each type."""
    graph = onnx.shape_inference.infer_shapes(proto).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    main = [node for node in graph.node if any(part in node.op_type for part in _MAIN)]
    kinds = (f"{node.op_type} {onnx.TensorProto.DataType.Name(types.get(node.output[0], 0))}" for node in main)
    return dict(sorted(Counter(kinds).items()))


def keys_within(value):
    if isinstance(value, dict):
        return {*value, *(f"{key}.{inner}" for key, member in value.items() for inner in keys_within(member))}
    return {key for member in value for key in keys_within(member)} if isinstance(value, list) else set()
