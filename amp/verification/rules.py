"""The rules that every float output is held to. docs/outputs.md has each as a line of numpy."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from amp.model.formats import Array
from amp.verification.findings import Figure
from amp.verification.scales import MANY, Scales, along, squares_along

_TIMES_TOLERANCE = {"spread": 10, "vector": 15, "position": 4}
"""The worst of many channels or vectors lies well above their average. Any other rule's limit is the tolerance."""


def limit_of(rule: str, tolerance: float | None) -> float | None:
    return None if tolerance is None else round(tolerance * _TIMES_TOLERANCE.get(rule, 1), 15)


def size(want: Array, change: Array, scales: Scales) -> Figure:
    """The relative L2 error."""
    return Figure("size", _worst(squares_along(change, None), want, along(want, None), scales)[0])


def by_parts(want: Array, change: Array, is_mask: Array | None, scales: Scales, *, is_logits: bool) -> Iterator[Figure]:
    """The errors that one norm over the whole would hide. Both tensors have two axes or more."""
    # Logits may average -68, which tells their reader nothing. So a wide vector's size is taken without its mean.
    is_wide = want.shape[-1] >= MANY and not scales.is_chance
    signal, contrast = (_centred(want, is_mask), _centred(change, is_mask)) if is_wide else (want, change)
    if want[0].size >= MANY:
        value, row = _worst(squares_along(contrast, 0), signal, along(want, 0), scales)
        yield Figure("row", value, part=f"row {row}" if len(want) > 1 else None)
    yield _spread(change, scales)
    value, place = _worst_vector(want, signal, change, scales)
    yield Figure("vector", value, part=f"the vector at {place}" if want.size > want.shape[-1] else None)
    if is_logits and is_wide:  # a decoder's caller reads one position alone
        value, place = _worst_vector(want, signal, contrast, scales)
        yield Figure("position", value, part=f"position {place[-1]}" if want.ndim > 2 else None)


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


def _spread(change: Array, scales: Scales) -> Figure:
    """The worst channel's error, against how much that channel varies over all samples."""
    worst = Figure("spread", 0.0)
    for axis in scales.channel_axes(change.shape):
        wrong = squares_along(change, axis)
        errors = np.sqrt(wrong * len(wrong) / change.size) / scales.of_channels(axis)
        if errors.max() > worst.value:
            part = f"channel {errors.argmax()} of axis {axis}" if len(errors) > 1 else None
            worst = Figure("spread", float(errors.max()), part=part)
    return worst


def _worst_vector(want: Array, signal: Array, change: Array, scales: Scales) -> tuple[float, list[int]]:
    """The worst vector's error, against its own size, or the median size in its row of the batch if that is larger."""
    width = want.shape[-1]
    wrong, norms = (np.sqrt(np.einsum("...i,...i", each, each)).reshape(len(want), -1) for each in (change, signal))
    nonzero = np.count_nonzero(want, -1).reshape(norms.shape)
    errors = wrong / np.maximum(scales.of_parts(norms, width, nonzero), np.median(norms, 1, keepdims=True))
    return float(errors.max()), [int(index) for index in np.unravel_index(errors.argmax(), want.shape[:-1])]


def _worst(wrong: Array, signal: Array, parts: Array, scales: Scales) -> tuple[float, int]:
    """The largest relative error among some parts, given as [1, part, value], and which part has it."""
    norms = np.sqrt(squares_along(signal.reshape(parts.shape), 1))
    errors = np.sqrt(wrong) / scales.of_parts(norms, parts.shape[2], np.count_nonzero(parts[0], -1))
    return float(errors.max()), int(errors.argmax())


def _centred(tensor: Array, is_mask: Array | None) -> Array:
    """Each vector without its mean. Where a mask was, the tensor is 0, and stays so."""
    if is_mask is None:
        return np.asarray(tensor - tensor.mean(-1, keepdims=True))
    means = tensor.sum(-1, keepdims=True) / np.maximum((~is_mask).sum(-1, keepdims=True), 1)
    return np.where(is_mask, 0, tensor - means)
