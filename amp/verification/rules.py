"""The rules that every float output is held to. docs/outputs.md has each as a line of numpy."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from amp.model.formats import Array
from amp.verification.findings import Figure
from amp.verification.scales import MANY, Scales, by_channel

_TIMES_TOLERANCE = {"spread": 10, "vector": 15, "position": 4}
"""The worst of many channels or vectors lies well above their average. Any other rule's limit is the tolerance."""


def limit_of(rule: str, tolerance: float | None) -> float | None:
    return None if tolerance is None else round(tolerance * _TIMES_TOLERANCE.get(rule, 1), 15)


def size(want: Array, change: Array, scales: Scales) -> Figure:
    """The relative L2 error."""
    return Figure("size", float(_errors(change, want, want, want.size, scales)[0, 0]))


def by_parts(want: Array, change: Array, is_mask: Array | None, scales: Scales, *, is_logits: bool) -> Iterator[Figure]:
    """The errors that one norm over the whole would hide. Both tensors have two axes or more."""
    # Logits may average -68, which tells their reader nothing. So a wide vector's size is taken without its mean.
    is_wide = want.shape[-1] >= MANY and not scales.is_probability
    signal, contrast = (_centred(want, is_mask), _centred(change, is_mask)) if is_wide else (want, change)
    if want[0].size >= MANY:
        errors = _errors(contrast, signal, want, want[0].size, scales)
        yield Figure("row", float(errors.max()), part=f"row {errors.argmax()}" if len(want) > 1 else None)
    yield max((_spread(change, axis, scales) for axis in scales.channel_axes(want.shape)), key=attrgetter("value"))
    errors = _errors(change, signal, want, want.shape[-1], scales)
    place = [int(index) for index in np.unravel_index(errors.argmax(), want.shape[:-1])]
    yield Figure("vector", float(errors.max()), part=f"the vector at {place}" if errors.size > 1 else None)
    if is_logits and is_wide:  # a decoder's caller reads one position alone
        errors = _errors(contrast, signal, want, want.shape[-1], scales).max(0)
        yield Figure("position", float(errors.max()), part=f"position {errors.argmax()}" if len(errors) > 1 else None)


def top1(ours: Array, theirs: Array, least_height: float | None) -> Figure:
    """For rows of scores whose winner changed: how clearly the new one had lost in the original, at worst.

    Without `least_height`, the rows are distributions.
    """
    rows, best = np.arange(len(ours)), ours.max(-1)
    lead = best - ours[rows, theirs.argmax(-1)]
    if least_height is None:  # a reversal counts as far as both models are sure of their choice
        clarity = lead * (theirs.max(-1) - theirs[rows, ours.argmax(-1)])
    else:  # beside the winner's height above the crowd, which a mask's values do not move
        clarity = lead / np.maximum(best - np.median(np.maximum(ours, best[:, None] - 100), -1), least_height)
    return Figure("top-1", float(np.nan_to_num(clarity, posinf=1).max(initial=0)), part="its top-1 choice")


def _errors(change: Array, signal: Array, want: Array, values: int, scales: Scales) -> Array:
    """For each run of so many values, as [row, run]: its error against its size, or its row's median size if larger."""
    shape = (-1, max(want[0].size // values, 1), values)
    change, signal, want = (each.reshape(shape) for each in (change, signal, want))
    wrong, norms = (np.sqrt(np.einsum("...i,...i", each, each)) for each in (change, signal))
    scale = scales.of_parts(norms, values, np.count_nonzero(want, -1))
    return np.asarray(wrong / np.maximum(scale, np.median(norms, 1, keepdims=True)))


def _spread(change: Array, axis: int | None, scales: Scales) -> Figure:
    """The worst channel's error, against how much that channel varies over all samples."""
    wrong = by_channel(np.square(change), axis)
    errors = np.sqrt(wrong * len(wrong) / change.size) / scales.spreads[axis]
    part = f"channel {errors.argmax()} of axis {axis}" if len(errors) > 1 else None
    return Figure("spread", float(errors.max()), part=part)


def _centred(tensor: Array, is_mask: Array | None) -> Array:
    """Each vector without its mean. Where a mask was, the tensor is 0, and stays so."""
    if is_mask is None:
        return np.asarray(tensor - tensor.mean(-1, keepdims=True))
    means = tensor.sum(-1, keepdims=True) / np.maximum((~is_mask).sum(-1, keepdims=True), 1)
    return np.where(is_mask, 0, tensor - means)
