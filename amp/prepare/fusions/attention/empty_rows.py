"""Giving a query whose keys are all masked the original's result, which is the mean of the values.

In fp32 a large mask swallows the scores, so that all weights are equal. No mask that fits 16 bits does that. There
are three ways to get the same result. Zero queries serve for any mask. Where whole sequences are empty, it is enough
to change the tensor that their keys or their values are projected from, and a fused op can still take the projections.
"""

from __future__ import annotations

from amp.model.formats import FLOAT
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention.arranging import SPLIT
from amp.prepare.fusions.attention.mask_parts import PaddingFlags
from amp.prepare.fusions.masking import BATCH, Mask


def with_zero_rows(out: Emitter, name: str, axes: str, mask: Mask, level: float) -> str:
    """A tensor with a row for each query, with zeros where the query's mask has no value above the level."""
    rows = mask.rows_above(out, level)
    if axes != SPLIT and mask.rank >= 3:
        by_head = rows
        rows = mask.shared(out, ("by token", level), lambda: out.reduce("ReduceMax", by_head, [mask.rank - 3]))
    return out.op("Mul", name, rows)


def zeroed_where_empty(out: Emitter, source: str, flags: PaddingFlags) -> str:
    """Keys that are projected from zeros are all the same, and so are their weights."""
    factors = out.shared(("1 unless empty", flags), lambda: out.cast(_has_a_token(out, flags), FLOAT))
    return out.shared(("zeroed", source, flags), lambda: out.op("Mul", source, factors))


def averaged_where_empty(out: Emitter, source: str, flags: PaddingFlags) -> str:
    """Values that are projected from the tokens' mean are the mean of the values, whatever their weights."""

    def make() -> str:
        count = out.sizes(source, [1])
        shares = out.op("Expand", out.op("Reciprocal", out.cast(count, FLOAT)), count)
        mean = out.op("MatMul", out.reshape(shares, [1, -1]), source)
        return out.op("Where", _has_a_token(out, flags), source, mean)

    return out.shared(("averaged", source, flags), make)


def averaged_in_one_matmul(out: Emitter, source: str, flags: PaddingFlags) -> str:
    """The same for each layer of self-attention, with a matrix that they share. It is no larger than their bias."""

    def mixture() -> str:
        count = out.sizes(source, 1)
        places = out.positions(count)
        identity = out.cast(out.op("Equal", out.reshape(places, [-1, 1]), places), FLOAT)
        return out.op("Where", _has_a_token(out, flags), identity, out.op("Reciprocal", out.cast(count, FLOAT)))

    shares = out.shared(("mixture", flags, out.shape(source)[1]), mixture)
    return out.op("MatMul", shares, source)


def _has_a_token(out: Emitter, flags: PaddingFlags) -> str:
    """Booleans of shape [batch, 1, 1]."""
    element = flags.element
    reduction, comparison = ("ReduceMax", "Greater") if flags.keeps_higher else ("ReduceMin", "Less")

    def make() -> str:
        others = [axis for axis, place in enumerate(element.index or ()) if place != BATCH]
        best = out.reshape(out.reduce(reduction, out.cast(element.tensor, FLOAT), others), [-1, 1, 1])
        return out.op(comparison, best, out.constant(flags.middle))

    return out.shared(("has a token", flags), make)
