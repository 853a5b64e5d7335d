"""The rules that every float output is held to. docs/outputs.md has the main ones as lines of numpy."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from amp.choices import OutputKind
from amp.model.formats import FP16, Array
from amp.verification.findings import Figure
from amp.verification.masks import FAR
from amp.verification.scales import MANY, NOISE, Scales, by_channel

_TIMES_TOLERANCE = {"spread": 10, "vector": 15, "position": 4}
"""The worst of many channels or vectors lies well above their average. Any other rule's limit is the tolerance."""
CLEAR_LEAD = 4
"""A lead of so many times the scores' own size is as clear as any. A near tie is the tolerance's share of that."""


def limit_of(rule: str, tolerance: float | None) -> float | None:
    if tolerance is not None and rule == "kl":  # which is of second order in the error
        return round(2 * tolerance**2, 15)
    return None if tolerance is None else round(tolerance * _TIMES_TOLERANCE.get(rule, 1), 15)


def log_odds(probabilities: Array) -> Array:
    """0.999 and 0.9999 are as far apart as 0.5 and 0.9, for whoever ranks them."""
    bounded = np.clip(probabilities.astype(np.float64), NOISE, 1 - NOISE)
    return np.asarray(np.log(bounded / (1 - bounded)))


def size(want: Array, change: Array, scales: Scales) -> Figure:
    """The relative L2 error."""
    return Figure("size", float(_errors(change, want, want, want.size, scales)[0, 0]))


def by_parts(want: Array, change: Array, is_mask: Array | None, scales: Scales) -> Iterator[Figure]:
    """The errors that one norm over the whole would hide. Both tensors have two axes or more."""
    # Logits may average -68, which tells their reader nothing. So a wide vector's size is taken without its mean.
    is_wide = want.shape[-1] >= MANY and not scales.is_absolute
    signal, contrast = (_centred(want, is_mask), _centred(change, is_mask)) if is_wide else (want, change)
    if want[0].size >= MANY:
        errors = _errors(contrast, signal, want, want[0].size, scales)
        yield Figure("row", float(errors.max()), part=f"row {errors.argmax()}" if len(want) > 1 else None)
    yield max(
        (_spread(want, change, axis, scales) for axis in scales.channel_axes(want.shape)), key=attrgetter("value")
    )
    errors = _errors(change, signal, want, want.shape[-1], scales)
    place = [int(index) for index in np.unravel_index(errors.argmax(), want.shape[:-1])]
    yield Figure("vector", float(errors.max()), part=f"the vector at {place}" if errors.size > 1 else None)
    if scales.reading.kind is OutputKind.LOGITS and is_wide:  # a decoder's caller reads one position alone
        errors = _errors(contrast, signal, want, want.shape[-1], scales).max(0)
        yield Figure("position", float(errors.max()), part=f"position {errors.argmax()}" if len(errors) > 1 else None)
    yield _lost(want, change, scales)


def by_choices(want: Array, got: Array, scales: Scales) -> Iterator[Figure]:
    """Where a winner or an order has changed: by how clear a lead the original had decided it."""
    reading, in_odds = scales.reading, scales.is_probability and not scales.is_absolute
    if not reading.may_be_scores:
        return
    clear = CLEAR_LEAD if scales.is_absolute else CLEAR_LEAD * scales.loudest or 1.0
    channels = scales.channel_axes(want.shape)
    axes = {want.ndim - 1, *[1] * (1 in channels and (want.ndim > 3 or 2 not in channels))}
    # With one axis beside the batch, the values are a row's scores for some classes or candidates.
    is_table = sum(length > 1 for length in want.shape[1:]) <= 1
    if is_table:
        axes, want, got = {1}, want.reshape(len(want), -1), got.reshape(len(got), -1)
    for axis in (axis for axis in sorted(axes) if want.shape[axis] > 1):
        ours, theirs = (np.moveaxis(each, axis, -1) for each in (want, got))
        is_winner = theirs == theirs.max(-1, keepdims=True)
        changed = (is_winner & (ours < ours.max(-1, keepdims=True))).any(-1)
        ours, is_winner = ours[changed], is_winner[changed]
        if in_odds and (is_table or np.allclose(ours.sum(-1), 1, atol=1e-3)):  # as far apart as their logits
            yield _top1(log_odds(ours) if is_table else np.log(np.maximum(ours, NOISE)), is_winner, CLEAR_LEAD)
        else:
            yield _top1(ours, is_winner, min(clear, 1) if reading.kind is OutputKind.LOGITS else clear)
    if is_table and len(want) > 1 and want.shape[1] < MANY:
        spreads = (each for each in scales.spreads.values() if len(each) == want.shape[1])
        yield _order(want, got, CLEAR_LEAD * next(spreads, scales.spreads[None]))
        if in_odds:
            yield _order(log_odds(want), got, CLEAR_LEAD * np.maximum(log_odds(want).std(0), 1))


def totals(want: Array, got: Array, scales: Scales) -> Iterator[Figure]:
    """Summed over vectors of scores: the KL divergence, and the winners that changed though they were no near tie."""
    ours, theirs = (each.reshape(-1, each.shape[-1]).astype(np.float32) for each in (want, got))
    if scales.is_probability and np.allclose(ours.sum(-1), 1, atol=1e-3):
        ours, theirs = (np.log(np.maximum(each, NOISE**2)) for each in (ours, theirs))
    elif scales.reading.kind is not OutputKind.LOGITS:
        return
    ours, theirs = (np.maximum(each - each.max(-1, keepdims=True), -100) for each in (ours, theirs))
    weights, their_total = np.exp(ours), np.exp(theirs).sum(-1, dtype=np.float64)
    total = weights.sum(-1, dtype=np.float64)
    divergences = (weights * (ours - theirs)).sum(-1, dtype=np.float64) / total + np.log(their_total / total)
    yield Figure("kl", float(np.maximum(divergences, 0).sum()))
    leads = -np.take_along_axis(ours, theirs.argmax(-1)[:, None], -1)
    yield Figure("top-1 changes", float(np.count_nonzero(leads > CLEAR_LEAD * FP16.tolerance)))


def _top1(scores: Array, is_winner: Array, least_height: float) -> Figure:
    """Beside the old winner's height above the crowd, which a mask's values do not move."""
    best = scores.max(-1, keepdims=True)
    lead = best - np.where(is_winner, scores, np.inf).min(-1, keepdims=True)
    crowd = np.median(np.maximum(scores, best - 100), -1, keepdims=True) if len(scores) else best
    clarity = np.nan_to_num(lead / np.maximum(best - crowd, least_height), posinf=1)
    return Figure("top-1", float(clarity.max(initial=0)), part="its top-1 choice")


def _order(scores: Array, got: Array, clear_leads: Array) -> Figure:
    """In each column, the largest lead of one row over another that has been reversed, or has become a tie."""
    ranked = np.take_along_axis(scores, np.lexsort((-scores, got), axis=0), 0)
    leads = np.nan_to_num(np.maximum.accumulate(ranked) - ranked).max(0) / clear_leads
    return Figure("order", float(leads.max()), part="the order of its rows")


def _lost(want: Array, change: Array, scales: Scales) -> Figure:
    """1 if a vector, a slice along any axis, or a single value has gone to nothing, and else 0.

    A few values, or those behind a Relu, may do so by rounding, unless they stand far above the usual error.
    A probability never does.
    """
    got, is_dense = want + change, not scales.is_absolute and want.all()
    error = float(_squares(change, None).sum()) / max(int(np.count_nonzero(want + change / 2)), 1)
    for axis in (None, *range(want.ndim)):
        before, after = (_squares(each, axis) for each in (want, got))
        # One value of a signal may come near zero by a small shift, so it is lost only if nothing at all is left.
        is_lost = after * FAR**2 < before if before.size < want.size else (after == 0) & (before > 0)
        if is_lost.any():
            count = np.count_nonzero(want, -1) if axis is None else by_channel(want != 0, axis)
            least = np.maximum(np.where(is_dense & (count >= MANY), 0, FAR**2 * error), scales.negligible**2)
            for place in np.argwhere(is_lost & (before > least * count))[:1].tolist():
                part = f"the vector at {place}" if axis is None else f"slice {place[0]} of axis {axis}"
                return Figure("lost", 1.0, part=part)
    if (is_dense or scales.is_probability) and not got.all():
        smallest = max(0 if scales.is_probability else FAR * error**0.5, scales.negligible)
        for place in np.argwhere((got == 0) & (np.abs(want) > smallest))[:1].tolist():
            return Figure("lost", 1.0, part=f"the value at {place}")
    return Figure("lost", 0.0)


def _squares(tensor: Array, axis: int | None) -> Array:
    """The sum of squares of each slice along the axis, or with none, of each vector."""
    return (
        np.asarray(np.einsum("...i,...i", tensor, tensor)) if axis is None else by_channel(tensor, axis, squared=True)
    )


def _errors(change: Array, signal: Array, want: Array, values: int, scales: Scales) -> Array:
    """For each run of so many values, as [row, run]: its error against its size, or its row's median size if larger."""
    shape = (-1, max(want[0].size // values, 1), values)
    change, signal, want = (each.reshape(shape) for each in (change, signal, want))
    wrong, norms = (np.sqrt(_squares(each, None)) for each in (change, signal))
    scale = scales.of_parts(norms, values, np.count_nonzero(want, -1))
    return np.asarray(wrong / np.maximum(scale, np.median(norms, 1, keepdims=True)))


def _spread(want: Array, change: Array, axis: int | None, scales: Scales) -> Figure:
    """The worst channel's error, against how much that channel varies over all samples, or in this one if more."""
    wrong, mean = by_channel(change, axis, squared=True), scales.mean(axis)
    count = change.size / len(wrong)
    here = by_channel(want, axis, squared=True) / count - 2 * mean * by_channel(want, axis) / count + mean**2
    errors = np.sqrt(wrong / count / np.maximum(scales.spreads[axis] ** 2, here))
    part = f"channel {errors.argmax()} of axis {axis}" if len(errors) > 1 else None
    return Figure("spread", float(errors.max()), part=part)


def _centred(tensor: Array, is_mask: Array | None) -> Array:
    """Each vector without its mean. Where a mask was, the tensor is 0, and stays so."""
    if is_mask is None:
        return np.asarray(tensor - tensor.mean(-1, keepdims=True))
    means = tensor.sum(-1, keepdims=True) / np.maximum((~is_mask).sum(-1, keepdims=True), 1)
    return np.where(is_mask, 0, tensor - means)
