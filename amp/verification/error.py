"""How far one tensor is from the original's."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from amp.choices import OutputKind
from amp.model.formats import Array
from amp.verification import rules
from amp.verification.criteria import Bound
from amp.verification.findings import Figure
from amp.verification.kinds import Reading
from amp.verification.masks import far_error, far_values
from amp.verification.pieces import cut_up
from amp.verification.scales import Scales

_SCORES = (OutputKind.TENSOR, OutputKind.LOGITS, OutputKind.PROBABILITIES)


@dataclass(frozen=True)
class Difference:
    figures: tuple[Figure, ...] = ()
    """A rule may come several times, once for each piece."""
    max_abs: float = 0.0
    powers: tuple[float, float] = (0.0, 0.0)
    """For probabilities of classes: the sums of the squares and fourth powers of its relative errors."""
    totals: tuple[Figure, ...] = ()
    """Sums over its vectors, for the rules that take a mean over all samples."""
    cosine: float | None = None
    decibels: float | None = None
    rows: int = 0
    agreeing_rows: int = 0
    zeroed: Array | None = None
    """For each place along the last axis, whether all its values have become 0."""
    new_nonfinite: int = 0
    inexact: float = 0.0
    """The share of its whole numbers that differ."""
    excess: float = 0.0
    """The largest ratio of a difference to `atol + rtol * |reference|`."""
    broken: str | None = None
    """What fails it under any tolerance."""

    @property
    def error(self) -> float:
        sizes = (figure.value for figure in self.figures if figure.rule == "size")
        return math.inf if self.broken else max(sizes, default=0.0)


class Yardstick:
    """What the original's results on all samples tell of one output, piece by piece."""

    def __init__(self, reading: Reading, *, varies: bool = True) -> None:
        self.reading = reading
        self.scales = [Scales(reading, piece, varies=varies) for piece in range(len(reading.probabilities))]
        self.loudest = self.peak = 0.0

    def learn(self, value: Any, labels: Array | None = None) -> None:
        """Take in one of the output's values, with the labels of its pieces."""
        for array in arrays_in(value):
            if array.size and array.dtype.kind == "f":
                tensor = np.atleast_1d(array.astype(np.float64))
                tensor = tensor if (far := far_values(tensor)) is None else np.where(far, 0, tensor)
                for piece, (own,) in cut_up(labels, tensor):
                    self.scales[piece].learn(own)
        self.loudest, self.peak = max(each.loudest for each in self.scales), max(each.peak for each in self.scales)
        for scales in self.scales:
            scales.around = self.loudest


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
    yardstick: Yardstick | None = None,
    labels: Array | None = None,
    bound: Bound = Bound(None),  # noqa: B008
) -> list[Difference]:
    """One difference for each tensor of an output. Without a `yardstick`, it is a plain tensor with one sample.

    Where the bound has no tolerance, the rules set no limit, and only the size of the error is measured.
    """
    if change := _changed_structure(reference, converted):
        return [Difference(broken=change)]
    if yardstick is None:
        yardstick = Yardstick(Reading())
        yardstick.learn(reference)
    with np.errstate(all="ignore"):
        pairs = zip(arrays_in(reference), arrays_in(converted), strict=True)
        return [_compare(first, second, yardstick, labels, bound) for first, second in pairs]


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


def _compare(expected: Array, actual: Array, yardstick: Yardstick, labels: Array | None, bound: Bound) -> Difference:
    if expected.shape != actual.shape:
        return Difference(broken=f"has shape {list(actual.shape)}, not {list(expected.shape)}")
    if not expected.size:
        return Difference()
    if expected.dtype.kind != "f":
        gap = np.abs(expected.astype(float) - actual.astype(float)).max() if expected.dtype.kind in "iub" else 0
        return Difference((Figure("size", float(np.mean(expected != actual))),), max_abs=float(gap))

    want, got = np.atleast_1d(expected.astype(np.float64)), np.atleast_1d(actual.astype(np.float64))
    far, reading = far_values(want), yardstick.reading
    if (far is not None or not np.isfinite(got).all()) and (broken := _changed_finiteness(want, got)):
        return broken
    is_ranked = reading.kind in _SCORES and not reading.is_state and want.ndim <= 3 and want.shape[-1] > 1
    kept = want.argmax(-1) == got.argmax(-1) if is_ranked else np.array([])
    added, excess, far_gap, whole = [], 0.0, 0.0, (want, got)
    if far is not None:
        finite = far & np.isfinite(want)
        if huge := far_error(want[finite], got[finite], reading.mask_levels):
            gaps = np.abs(got - want)[finite]
            far_gap, excess = float(gaps.max()), _excess(want[finite], gaps, bound.elementwise)
            added.append(Figure("masks", huge, part="its huge negative values"))
        want, got = np.where(far, 0, want), np.where(far, 0, got)

    change = got - want
    figures, inexact = [], []
    for piece, (ours, wrong, *rest) in cut_up(labels, want, change, *whole, *([] if far is None else [far])):
        scales = yardstick.scales[piece]
        found = [rules.size(ours, wrong, scales)]
        if bound.tolerance is not None:
            found += rules.by_parts(ours, wrong, None if far is None else rest[2], scales)
            found += rules.by_choices(rest[0], rest[1], scales)
        figures += found if labels is None else [_within(figure, reading.packing.sources[piece]) for figure in found]
        inexact.append(scales.whole_numbers(wrong) != 0)
    changed = np.concatenate(inexact)
    return Difference(
        figures=(*figures, *added),
        max_abs=max(float(change.max()), -float(change.min()), far_gap),
        totals=tuple(rules.totals(*whole, yardstick.scales[0])) if bound.on_average and is_ranked else (),
        powers=_powers(want, change, figures[0].value) if all(reading.probabilities) else (0.0, 0.0),
        cosine=_cosine(want, got, reading.kind),
        decibels=_decibels(want, change, yardstick),
        rows=kept.size,
        agreeing_rows=int(np.count_nonzero(kept)),
        zeroed=((got == 0) & (np.abs(want) > yardstick.scales[0].negligible)).reshape(-1, want.shape[-1]).all(0),
        inexact=float(changed.mean()) if changed.size else 0.0,
        excess=max(excess, _excess(want, change, bound.elementwise)),
    )


def _changed_finiteness(want: Array, got: Array) -> Difference | None:
    same = (want == got) | (np.isnan(want) & np.isnan(got))
    if new := int(np.count_nonzero(~np.isfinite(got) & ~same)):
        return Difference(max_abs=math.inf, new_nonfinite=new, broken=f"has {new} new NaN or inf values")
    if lost := int(np.count_nonzero(~np.isfinite(want) & ~same)):
        return Difference(max_abs=math.inf, broken=f"is finite in {lost} places where the original is not")
    return None


def _within(figure: Figure, piece: str) -> Figure:
    return replace(figure, part=", in ".join(filter(None, [figure.part, f"the piece {piece!r}"])))


def _powers(want: Array, change: Array, error: float) -> tuple[float, float]:
    """A Sigmoid of more than two axes gives maps or coordinates, and no classes."""
    squares = np.square(change).ravel()
    if not squares.any() or not (want.ndim <= 2 or np.allclose(want.sum(-1), 1, atol=1e-3)):
        return 0.0, 0.0
    return error**2, error**4 * float(np.square(squares / squares.sum()).sum())


def _excess(want: Array, change: Array, elementwise: tuple[float, float] | None) -> float:
    if elementwise is None:
        return 0.0
    (atol, rtol), gaps = elementwise, np.abs(change)
    return float((gaps / (atol + rtol * np.abs(want)))[gaps > 0].max(initial=0))


def _cosine(want: Array, got: Array, kind: OutputKind) -> float | None:
    """Of the whole tensor; for embeddings, of the worst vector."""
    width = want.shape[-1] if kind is OutputKind.EMBEDDINGS else want.size
    first, second = want.reshape(-1, width), got.reshape(-1, width)
    lengths = np.sqrt(np.einsum("ij,ij->i", first, first) * np.einsum("ij,ij->i", second, second))
    cosines = (np.einsum("ij,ij->i", first, second) / lengths)[lengths > 0]
    return float(cosines.min()) if cosines.size else None


def _decibels(want: Array, change: Array, yardstick: Yardstick) -> float | None:
    """The signal-to-noise ratio of sound, or the peak signal-to-noise ratio of a picture."""
    if yardstick.reading.kind is OutputKind.AUDIO:
        signal = max(float(np.mean(np.square(want))), *(scales.floor**2 for scales in yardstick.scales))
    elif yardstick.reading.kind is OutputKind.IMAGE:
        signal = max(yardstick.peak, float(np.ptp(want))) ** 2
    else:
        return None
    noise = np.mean(np.square(change))
    return float(10 * np.log10(signal / noise)) if signal and noise else None
