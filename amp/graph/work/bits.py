"""How many bits each large weight of a model has, whichever tool has quantised it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from onnx import TensorProto

from amp.graph.nodes import Node
from amp.graph.view import View
from amp.model.builder import attribute

SMALLEST_WEIGHT = 4096
"""Elements. Below this, a quantised weight's scales and nodes take much of what it saves."""

_BITS = {
    **{elem: 2 for name, elem in TensorProto.DataType.items() if name.endswith("INT2")},
    **{elem: 4 for name, elem in TensorProto.DataType.items() if name.endswith("INT4") or "FLOAT4" in name},
    **{elem: 8 for name, elem in TensorProto.DataType.items() if name.endswith("INT8") or "FLOAT8" in name},
    TensorProto.FLOAT16: 16,
    TensorProto.BFLOAT16: 16,
    TensorProto.FLOAT: 32,
}
_WEIGHT_PORTS = {"MatMulNBits": 1, "MatMulBnb4": 1, "GatherBlockQuantized": 0, "DequantizeLinear": 0}
"""All other constant inputs of these ops are scales and zero points."""


@dataclass(frozen=True)
class WeightBits:
    name: str
    bits: int
    elements: int


def weight_bits(view: View) -> tuple[WeightBits, ...]:
    """In the order of their first readers. Empty if none is quantised."""
    if all(_BITS.get(tensor.data_type, 16) >= 16 for tensor in view.constants.values()):
        return ()
    found: dict[str, WeightBits] = {}
    for node in view.nodes:
        for port, name in enumerate(node.inputs):
            if (
                name in view.constants
                and name not in found
                and not _scales_integers(view, node)
                and _WEIGHT_PORTS.get(node.proto.op_type, port) == port
            ):
                found[name] = _measured(view, name, node)
    large = tuple(weight for weight in found.values() if weight.bits and weight.elements >= SMALLEST_WEIGHT)
    return large if any(weight.bits < 16 for weight in large) else ()


def elements_by_bits(weights: Iterable[WeightBits]) -> Counter[int]:
    counts = Counter[int]()
    for weight in weights:
        counts[weight.bits] += weight.elements
    return counts


def fewest_new_bits(converted: View, original: View) -> int | None:
    """4 or 8, if the converted model has weights of so few bits which the original had not."""
    before, after = (elements_by_bits(weight_bits(view)) for view in (original, converted))
    fewest = min(after - before, default=16)
    return None if fewest >= 16 else max(fewest, 4)


def _scales_integers(view: View, node: Node) -> bool:
    cast = view.producer.get(node.inputs[0]) if node.op == "Mul" else None
    return cast is not None and cast.op == "Cast" and _BITS.get(view.elem(cast.inputs[0]) or 0, 16) < 16


def _measured(view: View, name: str, reader: Node) -> WeightBits:
    tensor = view.constants[name]
    bits, elements = _BITS.get(tensor.data_type, 0), math.prod(tensor.dims)
    if reader.op == "Reshape":
        reader = next(iter(view.readers.get(reader.outputs[0], ())), reader)
    if tensor.data_type == TensorProto.UINT8 and reader.proto.op_type in _WEIGHT_PORTS.keys() - {"DequantizeLinear"}:
        bits = attribute(reader.proto, "bits", 4)  # several share a byte
        elements = elements * 8 // max(bits, 1)
    return WeightBits(name, bits, elements if len(tensor.dims) > 1 or bits < 16 else 0)
