"""Ops that work along an axis: reductions, Softmax and norms."""

from __future__ import annotations

from amp.graph.ops.products import places_of_window
from amp.graph.ops.record import Call, Flow, Holds, Op, by_reference, like_first
from amp.graph.shapes.dims import Dims

_EXACT = Flow.KEEPS_WHOLE | Flow.KEEPS_HUGE
_NORM = Flow.NORM | Flow.BOUNDED
_BOTH = Holds.SUM | Holds.TOTAL


def _reduced(call: Call) -> Dims:
    shape = call.shapes[0]
    every = [] if call.attribute("noop_with_empty_axes") else range(len(shape))
    axes = [axis % len(shape) for axis in call.setting(1, "axes")] or every
    if call.attribute("keepdims", 1):
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _pooled(call: Call) -> list[Dims | None]:
    return [(*call.shapes[0][:2], *places_of_window(call, call.attribute("kernel_shape")))] * 2


def _with_sum(call: Call) -> list[Dims | None]:
    return [like_first(call), None, None, like_first(call)]


def _embedded(call: Call) -> Dims:
    return (*call.shapes[0], call.shapes[2][1])


RECORDS = (
    Op("ReduceSum", Flow.SUM | _EXACT, _reduced, by_reference),
    Op("ReduceL2", Flow.SUM, _reduced, by_reference, holds=Holds.TOTAL),
    Op("ReduceL1 ReduceSumSquare", Flow.SUM, _reduced),
    Op("ReduceProd", Flow.KEEPS_WHOLE, _reduced, by_reference),
    Op("ReduceMax ReduceMin", _EXACT, _reduced),
    Op("ReduceLogSum ReduceLogSumExp", Flow.MIXES, _reduced, holds=Holds.TOTAL),
    Op("ReduceMean", Flow.MEAN, _reduced, holds=Holds.TOTAL),
    Op("GlobalAveragePool", Flow.MEAN, holds=Holds.TOTAL),
    Op("AveragePool", Flow.MEAN, _pooled, holds=Holds.TOTAL),
    Op("MaxPool", Flow.MIXES, _pooled),
    Op("CumSum", Flow.KEEPS_WHOLE, like_first),
    Op("Softmax", Flow.BOUNDED, like_first, holds=Holds.TOTAL),
    Op("LogSoftmax", Flow.KEEPS_HUGE, like_first, holds=Holds.TOTAL),
    Op("Hardmax", Flow.BOUNDED),
    Op("LayerNormalization RMSNormalization", _NORM | Flow.LAYER_NORM, like_first, holds=Holds.TOTAL),
    Op("SimplifiedLayerNormalization", _NORM | Flow.LAYER_NORM, like_first, holds=Holds.TOTAL),
    Op("GroupNormalization InstanceNormalization LpNormalization", _NORM, like_first, holds=Holds.TOTAL),
    Op("MeanVarianceNormalization", _NORM, like_first, holds=Holds.TOTAL, fp32_body=True),
    Op("com.microsoft.SkipLayerNormalization", _NORM, _with_sum, holds=_BOTH, terms=(0, 1, 4)),
    Op("com.microsoft.SkipSimplifiedLayerNormalization", _NORM, _with_sum, holds=_BOTH, terms=(0, 1, 3)),
    Op("com.microsoft.EmbedLayerNormalization", Flow.READS_PART, _embedded, holds=_BOTH),
)
