"""A matmul of 16-bit operands with fp32 sums, as TensorRT wants it written:

y = Cast<fp16>(MatMul(Cast<fp32>(a), Cast<fp32>(b)))

Its builder makes one 16-bit layer of these nodes. Other runtimes run them as they stand, in fp32.
"""

from __future__ import annotations

from amp.graph.nodes import Node
from amp.graph.ops import SCALABLE
from amp.graph.view import View
from amp.model.builder import attribute
from amp.model.formats import FLOAT, LOW_TYPES

_MATMULS = SCALABLE | {"Einsum"}
SURELY_WIDENED = frozenset({"MatMul", "Gemm", "Einsum"})
"""TensorRT documents the pattern for these, and its engines record their fp32 sums.

It also takes in the Casts around a convolution, but TensorRT-RTX 1.7 then records the same kernel as without them.
So the twin keeps the error of fp16 sums for a convolution, and a verdict holds either way.
"""


def can_have_fp32_sums(view: View, node: Node) -> bool:
    """A bias must be able to leave the node, and be added afterwards."""
    if node.op == "Einsum":
        return len(node.inputs) == 2
    if node.op not in _MATMULS or not any(node.inputs[2:]):
        return node.op in _MATMULS
    if node.op == "Gemm":
        return view.model.opset >= 11 and attribute(node.proto, "beta", 1.0) == 1
    return node.inputs[1] in view.shapes


def has_fp32_sums(view: View, node: Node) -> bool:
    if node.op not in _MATMULS or len(list(filter(None, node.inputs))) != 2 or view.elem(node.outputs[0]) != FLOAT:
        return False
    makers = [view.producer.get(name) for name in node.inputs[:2]]
    readers = view.readers.get(node.outputs[0], [])
    is_cast_up = all(maker and maker.op == "Cast" and view.elem(maker.inputs[0]) in LOW_TYPES for maker in makers)
    is_cast_down = len(readers) == 1 and readers[0].op == "Cast" and view.elem(readers[0].outputs[0]) in LOW_TYPES
    return is_cast_up and is_cast_down
