"""How far one tensor is from the original's."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from amp.choices import OutputKind
from amp.model.formats import Array
from amp.verification.kinds import Reading
from amp.verification.masks import far_error, far_values
from amp.verification.parts import Parts, Sums
from amp.verification.scales import Scales

_CENTRED_FROM = 16
_ONE_POSITION = 4  # times the tolerance; the worst of many positions is well above their average
_SCORES = (OutputKind.TENSOR, OutputKind.LOGITS, OutputKind.PROBABILITIES)


@dataclass(frozen=True)
class Difference:
    error: float
    part: str | None = None
    """Where the error is largest, such as "channel 4 of axis 1"; None for the tensor as a whole."""
    max_abs: float = 0.0
    cosine: float | None = None
    decibels: float | None = None
    rows: int = 0
    agreeing_rows: int = 0
    new_nonfinite: int = 0
    inexact: float = 0.0
    """The share of its whole numbers that differ."""
    excess: float = 0.0
    """The largest ratio of a difference to `atol + rtol * |reference|`."""
    broken: str | None = None
    """What fails it under any tolerance."""


class _Found(NamedTuple):
    error: float
    part: str | None = None


def arrays_in(value: Any) -> list[Array]:
    """The tensors of an output, which may be a sequence, a map or an empty optional."""
    if isinstance(value, list):
        return [array for member in value for array in arrays_in(member)]
    if isinstance(value, dict):
        return [np.array([value[key] for key in sorted(value)])]
    return [] if value is None else [np.asarray(value)]


def is_float(value: Any) -> bool:
    return all(array.dtype.kind == "f" for array in arrays_in(value))


def compare(
    reference: Any,
    converted: Any,
    scales: Scales | None = None,
    labels: Array | None = None,
    elementwise: tuple[float, float] | None = None,
) -> list[Difference]:
    """One difference for each tensor of an output. Without `scales`, it is a plain tensor with one sample."""
    if change := _changed_structure(reference, converted):
        return [Difference(math.inf, broken=change)]
    expected = arrays_in(reference)
    if scales is None:
        scales = Scales(Reading())
        for array in expected:
            scales.learn(array)
    with np.errstate(all="ignore"):
        pairs = zip(expected, arrays_in(converted), strict=True)
        return [_compare(first, second, scales, labels, elementwise) for first, second in pairs]


def _changed_structure(reference: Any, converted: Any) -> str | None:
    before, after = _structure(reference), _structure(converted)
    if before != after:
        return f"is {after}, not {before}"
    if isinstance(reference, dict) and reference.keys() != converted.keys():
        key = next(key for key in (*reference, *converted) if (key in reference) != (key in converted))
        return f"lacks the key {key!r}" if key in reference else f"has a new key {key!r}"
    if not isinstance(reference, list):
        return None
    if len(reference) != len(converted):
        return f"has {len(converted)} members, not {len(reference)}"
    return next(filter(None, map(_changed_structure, reference, converted)), None)


def _structure(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a sequence" if isinstance(value, list) else "a map"
    if value is None:
        return "an empty optional"
    return "a tensor of floats" if is_float(value) else f"a tensor of {np.asarray(value).dtype.name}"


def _compare(
    expected: Array, actual: Array, scales: Scales, labels: Array | None, elementwise: tuple[float, float] | None
) -> Difference:
    if expected.shape != actual.shape:
        return Difference(math.inf, broken=f"has shape {list(actual.shape)}, not {list(expected.shape)}")
    if not expected.size:
        return Difference(0.0)
    if expected.dtype.kind != "f":
        gap = np.abs(expected.astype(float) - actual.astype(float)).max() if expected.dtype.kind in "iub" else 0
        return Difference(float(np.mean(expected != actual)), max_abs=float(gap))

    want, got = np.atleast_1d(expected.astype(np.float64)), np.atleast_1d(actual.astype(np.float64))
    far = far_values(want)
    if (far is not None or not np.isfinite(got).all()) and (broken := _changed_finiteness(want, got)):
        return broken
    found, rows, agreeing = _top1(want, got, scales)
    excess = far_gap = 0.0
    if far is not None:
        finite = far & np.isfinite(want)
        huge = far_error(want[finite], got[finite], scales.reading.mask_levels)
        if huge:
            gaps = np.abs(got - want)[finite]
            far_gap, excess = float(gaps.max()), _excess(want[finite], gaps, elementwise)
        found = _worst(found, _Found(huge, "its huge negative values"))
        want, got = np.where(far, 0, want), np.where(far, 0, got)
    change = got - want
    max_abs = max(float(change.max()), -float(change.min()))
    if max_abs:
        found = _worst(_by_parts(want, change, scales, labels), _centred(want, change, far, scales), found)
        excess = max(excess, _excess(want, change, elementwise))
    exact = scales.exact(want.shape, labels) if max_abs else None
    difference = Difference(
        error=found.error,
        part=found.part,
        max_abs=max(max_abs, far_gap),
        rows=rows,
        agreeing_rows=agreeing,
        inexact=float(np.mean(change[exact] != 0)) if exact is not None and exact.any() else 0.0,
        excess=excess,
    )
    return replace(difference, cosine=_cosine(want, got, scales), decibels=_decibels(want, change, scales))


def _changed_finiteness(want: Array, got: Array) -> Difference | None:
    same = (want == got) | (np.isnan(want) & np.isnan(got))
    if new := int(np.count_nonzero(~np.isfinite(got) & ~same)):
        return Difference(math.inf, max_abs=math.inf, new_nonfinite=new, broken=f"has {new} new NaN or inf values")
    if lost := int(np.count_nonzero(~np.isfinite(want) & ~same)):
        return Difference(math.inf, max_abs=math.inf, broken=f"is finite in {lost} places where the original is not")
    return None


def _worst(*found: _Found) -> _Found:
    return max(found, key=lambda each: each.error)


def _by_parts(want: Array, change: Array, scales: Scales, labels: Array | None) -> _Found:
    """The largest relative error of a piece, or of a row or a channel within one."""
    if not scales.peak and not scales.chances.any():
        return _Found(float(np.abs(change).max()))
    parts, squares, changes = Parts(want.shape, labels, scales.pieces), np.square(want), np.square(change)

    def worst_slice(sums: Sums, scale: Array, axis: int | None, noun: str) -> _Found:
        count, wrong = np.maximum(sums.count, 1), parts.total(changes, axis)
        # Even where all slices are equally good, the worst of many short ones looks this much worse.
        luck = 1 + np.sqrt(2 * math.log(count.shape[1]) / count)
        as_chances = np.sqrt(wrong / np.maximum(sums.squares, scales.largest_chance**2))
        errors = np.where(scales.chances, as_chances, np.sqrt(wrong / count) / scale / luck)
        piece, position = np.unravel_index(np.argmax(errors), errors.shape)
        places = [] if axis is None else [noun.format(position)]
        places += [] if labels is None else [f"the piece {scales.reading.packing.sources[piece]!r}"]
        return _Found(float(errors[piece, position]), ", in ".join(places) or None)

    sums = parts.sums(want, squares, None)
    of_pieces = scales.of_slices(sums, None)
    found = [worst_slice(sums, of_pieces, None, "")]
    if want.ndim > 1 and len(want) > 1:
        sums = parts.sums(want, squares, 0)
        found.append(worst_slice(sums, scales.of_slices(sums, 0), 0, "row {}"))
    for axis in scales.channel_axes(want.shape):
        sums = parts.sums(want, squares, axis)
        found.append(worst_slice(sums, scales.of_channels(sums, axis, of_pieces), axis, f"channel {{}} of axis {axis}"))
    return _worst(*found)


def _centred(want: Array, change: Array, far: Array | None, scales: Scales) -> _Found:
    """Logits may average -68, and plain L2 would pass a model that gave only that mean."""
    if want.shape[-1] < _CENTRED_FROM or scales.chances.any():
        return _Found(0.0)
    counts = want.shape[-1] if far is None else np.maximum((~far).sum(-1), 1)

    def spread(values: Array) -> Array:
        """Each vector's squared norm once it has lost its mean, with a row for each row of the batch."""
        vectors = np.maximum(np.einsum("...i,...i->...", values, values) - values.sum(-1) ** 2 / counts, 0)
        return np.asarray(np.reshape(vectors, (len(want) if want.ndim > 1 else 1, -1)))

    signal, wrong = spread(want), spread(change)
    # What is constant up to fp32's own noise holds no signal to compare with.
    if signal.sum() <= 1e-12 * np.vdot(want, want):
        return _Found(0.0)
    floor = want.size * float(scales.floor.min()) ** 2
    found = _Found(math.sqrt(wrong.sum() / max(signal.sum(), floor)))
    if scales.reading.kind is not OutputKind.LOGITS or signal.size == 1:
        return found
    rows = np.sqrt(wrong.sum(1) / np.maximum(signal.sum(1), 0.01 * signal.sum(1).mean()))
    # A decoder's caller reads one position alone, so a long prompt must not hide its error.
    positions = np.sqrt(wrong / np.maximum(signal, 0.01 * signal.mean())).max(0) / _ONE_POSITION
    return _worst(
        found,
        _Found(float(rows.max()), f"row {rows.argmax()}" if len(rows) > 1 else None),
        _Found(float(positions.max()), f"position {positions.argmax()}"),
    )


def _top1(want: Array, got: Array, scales: Scales) -> tuple[_Found, int, int]:
    """How clearly a changed winner had lost in the original, the number of rows, and how many keep theirs."""
    reading = scales.reading
    if want.ndim > 3 or want.shape[-1] < 2 or reading.kind not in _SCORES or reading.is_state:
        return _Found(0.0), 0, 0
    chosen = got.argmax(-1)
    changed = np.asarray(want.argmax(-1) != chosen)
    found = _Found(0.0)
    if changed.any() and (reading.kind is OutputKind.LOGITS or scales.sums_to_one):
        rows, picks = want[changed], np.asarray(chosen)[changed][:, None]
        best = rows.max(-1)
        lead = best - np.take_along_axis(rows, picks, -1)[:, 0]
        if scales.sums_to_one:  # a reversal counts as far as both models are sure of their choice
            theirs = got[changed]
            clarity = lead * (theirs.max(-1) - np.take_along_axis(theirs, rows.argmax(-1)[:, None], -1)[:, 0])
        else:  # beside the winner's height above the crowd, which a mask's values do not move
            clarity = lead / np.maximum(best - np.median(np.maximum(rows, best[:, None] - 100), -1), 1)
        found = _Found(float(np.nan_to_num(clarity, posinf=1).max()), "its top-1 choice")
    return found, changed.size, changed.size - int(np.count_nonzero(changed))


def _excess(want: Array, change: Array, elementwise: tuple[float, float] | None) -> float:
    if elementwise is None:
        return 0.0
    (atol, rtol), gaps = elementwise, np.abs(change)
    return float((gaps / (atol + rtol * np.abs(want)))[gaps > 0].max(initial=0))


def _cosine(want: Array, got: Array, scales: Scales) -> float | None:
    """Of the whole tensor; for embeddings, of the worst vector."""
    width = want.shape[-1] if scales.reading.kind is OutputKind.EMBEDDINGS else want.size
    first, second = want.reshape(-1, width), got.reshape(-1, width)
    lengths = np.sqrt(np.einsum("ij,ij->i", first, first) * np.einsum("ij,ij->i", second, second))
    cosines = (np.einsum("ij,ij->i", first, second) / lengths)[lengths > 0]
    return float(cosines.min()) if cosines.size else None


def _decibels(want: Array, change: Array, scales: Scales) -> float | None:
    """The signal-to-noise ratio of sound, or the peak signal-to-noise ratio of a picture."""
    if scales.reading.kind is OutputKind.AUDIO:
        signal = max(np.mean(np.square(want)), scales.floor.max() ** 2)
    elif scales.reading.kind is OutputKind.IMAGE:
        signal = max(scales.peak, float(np.ptp(want))) ** 2
    else:
        return None
    noise = np.mean(np.square(change))
    return float(10 * np.log10(signal / noise)) if signal and noise else None
