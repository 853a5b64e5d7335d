"""Ops that ONNX defines by a function body, which a checker or a runtime may put in their place."""

from __future__ import annotations

from functools import cache
from typing import Any

from onnx import FunctionProto, NodeProto, TensorProto, defs

from amp.model.builder import attribute
from amp.model.formats import FLOAT


@cache
def body_needs_fp32(op: str, opset: int) -> bool:
    """Whether the body computes with an fp32 constant as it is, so that 16-bit data makes it invalid."""
    if not defs.has(op, opset):
        return False
    schema: Any = defs.get_schema(op, opset)
    versions = [version for version in schema.function_opset_versions if version <= opset]
    if not versions:
        return False
    body = FunctionProto.FromString(schema.get_function_with_opset_version(max(versions)))
    constants = {node.output[0] for node in body.node if _is_fp32_constant(node)}
    for node in body.node:
        mixes_with_data = not constants.issuperset(node.input) and node.op_type not in ("Cast", "CastLike")
        if mixes_with_data and not constants.isdisjoint(node.input):
            return not any(step.op_type == "Cast" for step in body.node)  # unless the data is widened first
    return False


def _is_fp32_constant(node: NodeProto) -> bool:
    if node.op_type != "Constant":
        return False
    if node.attribute[0].name != "value":
        return node.attribute[0].name in ("value_float", "value_floats")
    value: TensorProto = attribute(node, "value")
    return value.data_type == FLOAT
