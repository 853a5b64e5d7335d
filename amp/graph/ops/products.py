"""Ops that take dot products, where nearly all of a model's work is."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from amp.graph.nodes import Node
from amp.graph.ops.record import Call, Flow, Holds, Op, Sizes
from amp.graph.shapes.dims import Dim, Dims, windows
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
    left, right = call.shapes[:2]
    call.forced.append((left[-1:], right[-2:][:1]))
    return (*call.broadcast(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


def _gemm(call: Call) -> Dims:
    return call.shapes[0][call.attribute("transA", 0)], call.shapes[1][1 - call.attribute("transB", 0)]


def _fused_matmul(call: Call) -> Dims:
    def turned(shape: Dims, operand: str) -> Dims:
        if call.attribute(f"transBatch{operand}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        return (*shape[:-2], *shape[-2:][::-1]) if call.attribute(f"trans{operand}") else shape

    return _matmul(replace(call, shapes=[turned(call.shapes[0], "A"), turned(call.shapes[1], "B")]))


def _einsum(call: Call) -> Dims:
    operands, arrow, result = call.attribute("equation").decode().replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        result = sorted(letter for letter in {*operands, "."} - {","} if letter == "." or operands.count(letter) == 1)
    sizes: dict[str, Dims] = {}
    for letters, shape in zip(operands.split(","), call.shapes, strict=True):
        rest = list(shape)
        for letter in letters:
            own = tuple(rest.pop(0) for _ in range(len(shape) - len(letters) + 1 if letter == "." else 1))
            sizes[letter] = call.broadcast(sizes.get(letter, ()), own)
    return tuple(size for letter in result for size in sizes.get(letter, ()))


def places_of_window(call: Call, kernel: Dims) -> Dims:
    """The spatial axes of a convolution's or a pool's result."""
    rank, padding = len(kernel), call.attribute("auto_pad", b"NOTSET")
    if call.attribute("ceil_mode") or call.attribute("channels_last"):
        raise ValueError("left to onnx")
    pads, sizes = call.attribute("pads", [0] * 2 * rank), list[Dim]()
    for axis, size in enumerate(call.shapes[0][2:]):
        reach = (kernel[axis] - 1) * call.attribute("dilations", [1] * rank)[axis] + 1
        span = size - 1 if padding.startswith(b"SAME") else size + pads[axis] + pads[axis + rank] - reach
        sizes.append(windows(span, call.attribute("strides", [1] * rank)[axis]))
    return tuple(sizes)


def _conv(call: Call) -> Dims:
    data, weight = call.shapes[:2]
    return (data[0], weight[0], *places_of_window(call, weight[2:]))


def _with_packed_weight(call: Call) -> Dims:
    call.forced.append((call.shapes[0][-1:], (call.attribute("K"),)))
    return (*call.shapes[0][:-1], call.attribute("N"))


def _quantised(shape: Callable[[Call], Dims]) -> Callable[[Call], Dims]:
    """The same rule for an op whose first operand is followed by its scale and its zero point."""
    return lambda call: shape(replace(call, shapes=call.shapes[::3]))


def _rows_work(node: Node, sizes: Sizes) -> int:
    return sizes.size(node.outputs[0]) * sizes.axis(node.inputs[0], -1)


def _gemm_work(node: Node, sizes: Sizes) -> int:
    return math.isqrt(math.prod(map(sizes.size, (*node.inputs[:2], node.outputs[0]))))


def _conv_work(node: Node, sizes: Sizes) -> int:
    places = node.inputs[0] if node.op == "ConvTranspose" else node.outputs[0]
    return sizes.size(places) * sizes.size(node.inputs[1]) // sizes.axis(node.inputs[1], 0)


def _recurrent_work(node: Node, sizes: Sizes) -> int:
    return sizes.size(node.inputs[0]) // sizes.axis(node.inputs[0], -1) * sum(map(sizes.size, node.inputs[1:3]))


def integer_work(port: int, node: Node, sizes: Sizes) -> int:
    """The weight is at `port`. An integer result is not measured, so this goes by the input."""
    data, weight = sizes.size(node.inputs[0]), node.inputs[port]
    if "Conv" not in node.op:
        return data * sizes.axis(weight, 0 if attribute(node.proto, "transB") else -1)
    channels: int = sizes.axis(weight, 1) * attribute(node.proto, "group", 1)
    return data * sizes.size(weight) // (channels * int(math.prod(attribute(node.proto, "strides", []))))


RECORDS = (
    Op("MatMul", _SCALABLE, _matmul, work=_rows_work),
    Op("Gemm", _SCALABLE, _gemm, work=_gemm_work),
    Op("Conv", _SCALABLE, _conv, work=_conv_work),
    Op("ConvTranspose", _SCALABLE, work=_conv_work),
    Op("Einsum", Flow.PRODUCT, _einsum, work=_rows_work),
    Op("LSTM GRU RNN", Flow.PRODUCT | Flow.RECURRENT, work=_recurrent_work, holds=Holds.STATE),
    Op("com.microsoft.FusedMatMul", Flow.PRODUCT, _fused_matmul, work=_rows_work),
    Op("com.microsoft.FusedGemm", Flow.PRODUCT, _gemm, work=_gemm_work),
    Op("com.microsoft.FusedConv", Flow.PRODUCT, _conv, work=_conv_work),
    Op("com.microsoft.MatMulNBits", Flow.PRODUCT, _with_packed_weight, work=_rows_work),
    Op("MatMulInteger com.microsoft.MatMulIntegerToFloat", _INTEGER, _matmul, work=partial(integer_work, 1)),
    Op("com.microsoft.DynamicQuantizeMatMul", _INTEGER, _matmul, work=partial(integer_work, 1)),
    Op("ConvInteger", _INTEGER, _conv, work=partial(integer_work, 1)),
    Op("QLinearMatMul", _INTEGER, _quantised(_matmul), work=partial(integer_work, 3)),
    Op("QLinearConv com.microsoft.QLinearConv", _INTEGER, _quantised(_conv), work=partial(integer_work, 3)),
    Op("com.microsoft.QGemm", _INTEGER, _quantised(_gemm), work=partial(integer_work, 3)),
)
