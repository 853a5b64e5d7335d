"""Ops that take dot products, where nearly all of a model's work is."""

from __future__ import annotations

import math
from functools import partial

from amp.graph.nodes import Node
from amp.graph.ops.record import Call, Flow, Holds, Op, Sizes
from amp.graph.shapes.dims import Dims, broadcast_shapes
from amp.model.builder import attribute

MATRIX_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_SCALABLE = Flow.PRODUCT | Flow.SCALABLE
_INTEGER = Flow.INTEGER_PRODUCT

Place = tuple[str, int]
"""An operand, and one of its axes. A vector has no axis -2, and its only one is meant."""


def summed_axes(product: Node) -> list[list[Place]]:
    """For each axis that is summed over, the places where the operands have it."""
    proto = product.proto
    if product.op != "Einsum":
        left, right = product.inputs[:2]
        return [[(left, 0 if attribute(proto, "transA") else -1), (right, -1 if attribute(proto, "transB") else -2)]]
    operands, arrow, result = attribute(proto, "equation").decode().replace(" ", "").partition("->")
    places: dict[str, list[Place]] = {}
    for name, letters in zip(product.inputs, operands.split(","), strict=False):
        before, _, after = letters.partition("...")
        for axis, letter in (*enumerate(before), *enumerate(after, -len(after))):
            is_summed = letter not in result if arrow else operands.count(letter) > 1
            if is_summed:
                places.setdefault(letter, []).append((name, axis))
    return list(places.values())


def _matmul(call: Call) -> Dims:
    left, right = call.shapes
    return (*broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


def _gemm(call: Call) -> Dims:
    return call.shapes[0][call.attribute("transA", 0)], call.shapes[1][1 - call.attribute("transB", 0)]


def _with_packed_weight(call: Call) -> Dims:
    return (*call.shapes[0][:-1], call.attribute("N"))


def _rows_work(node: Node, sizes: Sizes) -> int:
    return sizes.size(node.outputs[0]) * sizes.axis(node.inputs[0], -1)


def _gemm_work(node: Node, sizes: Sizes) -> int:
    return math.isqrt(math.prod(map(sizes.size, (*node.inputs[:2], node.outputs[0]))))


def _conv_work(node: Node, sizes: Sizes) -> int:
    places = node.inputs[0] if node.op == "ConvTranspose" else node.outputs[0]
    return sizes.size(places) * sizes.size(node.inputs[1]) // sizes.axis(node.inputs[1], 0)


def _recurrent_work(node: Node, sizes: Sizes) -> int:
    return sizes.size(node.inputs[0]) // sizes.axis(node.inputs[0], -1) * sum(map(sizes.size, node.inputs[1:3]))


def _integer_work(port: int, node: Node, sizes: Sizes) -> int:
    """The weight is at `port`. An integer result is not measured, so this goes by the input."""
    data, weight = sizes.size(node.inputs[0]), node.inputs[port]
    if "Conv" not in node.op:
        return data * sizes.axis(weight, 0 if attribute(node.proto, "transB") else -1)
    channels: int = sizes.axis(weight, 1) * attribute(node.proto, "group", 1)
    return data * sizes.size(weight) // (channels * int(math.prod(attribute(node.proto, "strides", []))))


RECORDS = (
    Op("MatMul", _SCALABLE, _matmul, work=_rows_work),
    Op("Gemm", _SCALABLE, _gemm, work=_gemm_work),
    Op("Conv ConvTranspose", _SCALABLE, work=_conv_work),
    Op("Einsum", Flow.PRODUCT, work=_rows_work),
    Op("LSTM GRU RNN", Flow.PRODUCT | Flow.RECURRENT, work=_recurrent_work, holds=Holds.STATE),
    Op("com.microsoft.FusedMatMul", Flow.PRODUCT, work=_rows_work),
    Op("com.microsoft.FusedGemm", Flow.PRODUCT, work=_gemm_work),
    Op("com.microsoft.FusedConv", Flow.PRODUCT, work=_conv_work),
    Op("com.microsoft.MatMulNBits", Flow.PRODUCT, _with_packed_weight, work=_rows_work),
    Op("MatMulInteger ConvInteger com.microsoft.QAttention", _INTEGER, work=partial(_integer_work, 1)),
    Op("com.microsoft.MatMulIntegerToFloat", _INTEGER, work=partial(_integer_work, 1)),
    Op("com.microsoft.DynamicQuantizeMatMul", _INTEGER, work=partial(_integer_work, 1)),
    Op("QLinearMatMul QLinearConv", _INTEGER, work=partial(_integer_work, 3)),
    Op("com.microsoft.QGemm com.microsoft.QLinearConv", _INTEGER, work=partial(_integer_work, 3)),
)
