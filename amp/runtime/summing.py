"""The error of a long sum whose every partial sum is rounded to fp16, drawn from its distribution."""

from __future__ import annotations

from onnx import NodeProto

from amp.graph.ops import MEANS, SCALABLE
from amp.model.builder import Builder, attribute
from amp.model.formats import FLOAT
from amp.runtime.intermediates.totals import count_terms
from amp.runtime.noise import Draws

_ROUNDING_RMS = 2.1e-4  # the relative error of one rounding to fp16, over a binade
_LOST_BELOW = 8e-5  # a term this much smaller than the result is half lost; fitted to sums in numpy's float16
_TINY = 1e-30


def summing_error(out: Builder, node: NodeProto, draws: Draws, key: str, terms_at_once: int = 1) -> str:
    """What the rounding adds to the result of `node`, a sum, a mean or a product that is written already.

    On the way to a result y, the partial sums of K terms whose squares add up to Q are a random
    bridge, with a mean square of y²/3 + Q/6. Each is rounded, and terms that are zero round nothing.
    Terms far smaller than the sum, as most are after a Softmax, are lost outright.

    A tensor core adds several terms exactly and rounds once, so for it a group of terms counts as one.
    """
    operands = list(node.input[: _count_operands(node)])
    left, others = operands[0], operands[1:]
    count = count_terms(out, node) if node.op_type in MEANS else ""

    def as_sum(name: str) -> str:
        return out.op("Mul", name, count) if count else name

    def summed(replaced: list[str]) -> str:
        settings = node.input[len(operands) :] if node.op_type not in SCALABLE else []
        bias = [out.constant(0)] if node.op_type == "Gemm" else []
        again = out.keep(node)
        again.name = ""
        again.input[:] = [*replaced, *settings, *bias]
        again.output[0] = out.names.fresh("amp_product")
        return as_sum(again.output[0])

    def square(name: str) -> str:
        return out.op("Mul", name, name)

    def mean_square(name: str) -> str:
        return out.op("ReduceMean", square(name), keepdims=0)

    def present(name: str) -> str:
        return out.cast(out.op("Greater", out.op("Abs", name), out.constant(0)), FLOAT)

    def ones(name: str) -> str:
        return out.op("Expand", out.constant(1), out.op("Shape", name))

    result, gain = as_sum(node.output[0]), abs(attribute(node, "alpha", 1.0)) or 1.0
    if terms_at_once == 1:
        terms = out.op("Abs", summed([present(name) for name in operands]))
    else:  # few groups are all zeros, so each counts
        length = _length(out, node) or summed([ones(name) for name in operands])
        terms = out.op("Ceil", out.op("Div", out.op("Abs", length), out.constant(terms_at_once)))
    squares = out.op("Abs", summed([square(name) for name in operands]))
    bridge = out.op(
        "Add",
        out.op("Mul", square(result), out.constant(1 / 3)),
        out.op("Mul", squares, out.constant(gain / 6)),
    )
    variance = out.op("Mul", bridge, out.op("Mul", terms, out.constant(_ROUNDING_RMS**2 / gain)))
    noise = draws.draw(out, out.op("Shape", result), key, normal=True)

    limit = mean_square(result)
    for name in others:
        limit = out.op("Div", limit, out.op("Add", mean_square(name), out.constant(_TINY)))
    limit = out.op(
        "Add", out.op("Mul", limit, out.constant((_LOST_BELOW / terms_at_once / gain) ** 2)), out.constant(_TINY)
    )
    lost = summed([out.op("Mul", left, out.op("Div", limit, out.op("Add", limit, square(left)))), *others])
    # Lost terms of both signs cancel, and the noise already stands for them.
    one_sign = out.op("Not", out.op("Less", out.reduce("ReduceMin", left), out.constant(0)))
    lost = out.op("Mul", lost, out.cast(one_sign, FLOAT))
    error = out.op("Sub", out.op("Mul", noise, out.op("Sqrt", variance)), lost)
    return out.op("Div", error, count) if count else error


def _length(out: Builder, node: NodeProto) -> str | None:
    """The number of terms, where a shape gives it more cheaply than a product of ones would."""
    if node.op_type == "MatMul":
        return out.cast(out.sizes(node.input[0], -1), FLOAT)
    if node.op_type == "Conv":
        weights = node.input[1]
        return out.op("Div", out.cast(out.op("Size", weights), FLOAT), out.cast(out.sizes(weights, 0), FLOAT))
    return None


def _count_operands(node: NodeProto) -> int:
    if node.op_type == "Einsum":
        return len(node.input)
    return 2 if node.op_type in SCALABLE else 1
