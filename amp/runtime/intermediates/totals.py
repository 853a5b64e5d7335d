"""The total that a kernel holds on the way to a far smaller result, such as the sum behind a mean."""

from __future__ import annotations

import math

from onnx import NodeProto

from amp.graph.ops import MEANS, NORMS
from amp.model import walk
from amp.model.builder import Builder, attribute
from amp.model.formats import FLOAT
from amp.runtime.intermediates.kernel import Kernel

_LARGEST_EXPONENT = 88.0  # fp32 just holds its exponential


def watch_total(kernel: Kernel, node: NodeProto, data: str) -> None:
    """`node` has been written already, and `data` is what it works on."""
    out, op, result = kernel.out, walk.op_name(node), node.output[0]
    if op in MEANS:
        count = kernel.watch(count_terms(out, node))
        kernel.watch(out.op("Mul", result, count))
    elif op in ("ReduceLogSum", "ReduceLogSumExp"):  # a total near 0 is as bad as a huge one
        kernel.watch(out.op("Exp", out.op("Min", out.op("Abs", result), out.constant(_LARGEST_EXPONENT))))
    elif op in ("Softmax", "LogSoftmax"):  # the largest term is 1
        peak = _peak(out, node)
        kernel.watch(out.op("Reciprocal", peak if op == "Softmax" else out.op("Exp", peak)))
    elif op in NORMS or op == "com.microsoft.EmbedLayerNormalization":
        kernel.watch(out.reduce("ReduceMean", out.op("Mul", data, data), [-1]))
    elif op in ("ReduceL2", "Asinh"):
        root = result if op == "ReduceL2" else data
        kernel.watch(out.op("Mul", root, root))


def count_terms(out: Builder, mean: NodeProto) -> str:
    """How many values each element of a mean is taken over."""
    if mean.op_type == "AveragePool":
        return out.op("Identity", out.constant(math.prod(attribute(mean, "kernel_shape"))))
    before, after = (out.cast(out.op("Size", name), FLOAT) for name in (mean.input[0], mean.output[0]))
    return out.op("Div", before, out.op("Max", after, out.constant(1)))


def _peak(out: Builder, softmax: NodeProto) -> str:
    if out.opset >= 13:
        return out.reduce("ReduceMax", softmax.output[0], [attribute(softmax, "axis", -1)])
    return out.reduce("ReduceMax", out.op("Flatten", softmax.output[0], axis=attribute(softmax, "axis", 1)), [1])
