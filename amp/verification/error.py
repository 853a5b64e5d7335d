"""How far one output is from the original's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from amp.model.formats import FP16, Array
from amp.verification.criteria import Bound
from amp.verification.findings import OutputCheck

_CENTRED_FROM = 16
SENTINEL = 1e38
_MASK = -5e3


@dataclass(frozen=True)
class Difference:
    error: float
    max_abs: float = 0.0
    cosine: float | None = None
    rows: int = 0
    agreeing_rows: int = 0
    new_nonfinite: int = 0
    excess: float = 0.0
    """The largest ratio of a difference to `atol + rtol * |reference|`."""
    broken: str | None = None
    """What fails it under any tolerance."""


def arrays_in(value: Any) -> list[Array]:
    """The tensors of an output, which may be a sequence, a map or an empty optional."""
    if isinstance(value, list):
        return [array for member in value for array in arrays_in(member)]
    if isinstance(value, dict):
        return [np.array([value[key] for key in sorted(value)])]
    return [] if value is None else [np.asarray(value)]


def is_float(value: Any) -> bool:
    return all(array.dtype.kind == "f" for array in arrays_in(value))


def compare(reference: Any, converted: Any, elementwise: tuple[float, float] | None = None) -> list[Difference]:
    expected, actual = arrays_in(reference), arrays_in(converted)
    if len(expected) != len(actual):
        return [Difference(math.inf, broken=f"has {len(actual)} members, not {len(expected)}")]
    with np.errstate(all="ignore"):
        return [_compare(first, second, elementwise) for first, second in zip(expected, actual, strict=True)]


def _compare(expected: Array, actual: Array, elementwise: tuple[float, float] | None) -> Difference:
    if expected.shape != actual.shape:
        return Difference(math.inf, broken=f"has shape {list(actual.shape)}, not {list(expected.shape)}")
    if not expected.size:
        return Difference(0.0)
    if expected.dtype.kind != "f":
        gap = np.abs(expected.astype(float) - actual.astype(float)).max() if expected.dtype.kind in "iub" else 0
        return Difference(float(np.mean(expected != actual)), float(gap))

    want, got = np.atleast_1d(expected.astype(np.float64)), np.atleast_1d(actual.astype(np.float64))
    counted: Array | None = None
    mask_error = 0.0
    if not (np.abs(want).max() < -_MASK and np.isfinite(got).all()):
        same = (want == got) | (np.isnan(want) & np.isnan(got))
        if new := int(np.count_nonzero(~np.isfinite(got) & ~same)):
            return Difference(math.inf, math.inf, new_nonfinite=new, broken=f"has {new} new NaN or inf values")
        if lost := int(np.count_nonzero(~np.isfinite(want) & ~same)):
            return Difference(math.inf, math.inf, broken=f"is finite in {lost} places where the original is not")
        sentinels, mask_error = _matching_sentinels(want, got)
        counted = np.isfinite(want) & ~sentinels
    rows, agreeing = _top1(want, got)
    if counted is not None:
        want, got = np.where(counted, want, 0), np.where(counted, got, 0)
    gaps = np.abs(got - want)
    error = max(_relative(gaps, want), mask_error)
    if want.shape[-1] >= _CENTRED_FROM:
        centred = _centred(want, counted)
        # Rows that are constant up to fp32's own noise hold no signal to compare with.
        if _norm(centred) > 1e-6 * _norm(want):
            error = max(error, _relative(_centred(got, counted) - centred, centred))
    lengths = _norm(want) * _norm(got)
    cosine = float(np.vdot(want, got)) / lengths if lengths else None
    excess = 0.0
    if elementwise and gaps.any():
        excess = float((gaps / (elementwise[0] + elementwise[1] * np.abs(want)))[gaps > 0].max())
    return Difference(error, float(gaps.max()), cosine, rows, agreeing, excess=excess)


def _matching_sentinels(want: Array, got: Array) -> tuple[Array, float]:
    """Values that stand for "masked out", which would drown every other difference, and their own error."""
    sentinels = np.abs(want) >= SENTINEL
    lowest = want[~sentinels].min(initial=0)
    masked = (want <= 0.99 * lowest) & ~sentinels
    rest = np.abs(want[~masked & ~sentinels])
    if not (lowest <= _MASK and rest.size and rest.max() < -lowest / 20):
        masked[:] = False  # a mask, such as -1e4 or -1e9, is one value far from all the rest
    saturated = (np.abs(want) > FP16.largest) & (np.abs(got * np.sign(want) / FP16.largest - 1) < 0.01)
    close = np.abs(got - want) <= 0.01 * np.abs(want)
    rounded = masked & close
    own_error = _relative((got - want)[rounded], want[rounded]) if rounded.any() else 0.0
    return (sentinels | masked) & (saturated | close), own_error


def _norm(values: Array) -> float:
    return math.sqrt(float(np.vdot(values, values)))


def _relative(difference: Array, reference: Array) -> float:
    size = _norm(reference)
    return _norm(difference) / size if size else float(np.abs(difference).max())


def _centred(values: Array, counted: Array | None) -> Array:
    if counted is None:
        return np.asarray(values - values.mean(-1, keepdims=True))
    means = values.sum(-1, keepdims=True) / np.maximum(counted.sum(-1, keepdims=True), 1)
    return np.where(counted, values - means, 0)


def _top1(want: Array, got: Array) -> tuple[int, int]:
    if want.ndim > 3 or want.shape[-1] < 2:
        return 0, 0
    agree = want.argmax(-1) == got.argmax(-1)
    return int(agree.size), int(np.count_nonzero(agree))


def score(difference: Difference, bound: Bound) -> float:
    """The difference in units of what is allowed: up to 1 passes."""
    if difference.broken or math.isnan(difference.error):
        return math.inf
    if bound.tolerance is None or not difference.error:
        return difference.excess
    # With no tolerance at all, more error must still count for more, so that the tuner can rank it.
    return max(difference.error / bound.tolerance if bound.tolerance else 2 + difference.error, difference.excess)


class Tally:
    """One output over all samples."""

    def __init__(self, name: str, bound: Bound, *, is_float: bool, is_scores: bool) -> None:
        self.name, self._bound, self._is_float, self._is_scores = name, bound, is_float, is_scores
        self._worst, self._worst_sample = Difference(0.0), 0
        self._error = self._max_abs = 0.0
        self._cosine: float | None = None
        self._rows = self._agreeing = self._nonfinite = 0
        self.always_empty = True

    def add(self, index: int, reference: Any, converted: Any) -> float:
        """Returns this sample's score."""
        differences = compare(reference, converted, self._bound.elementwise)
        self.always_empty &= not any(array.size for array in arrays_in(reference))
        for found in differences:
            if (score(found, self._bound), found.error) > (
                score(self._worst, self._bound),
                self._worst.error,
            ):
                self._worst, self._worst_sample = found, index
            self._error, self._max_abs = max(self._error, found.error), max(self._max_abs, found.max_abs)
            if found.cosine is not None:
                self._cosine = min(found.cosine, 1.0 if self._cosine is None else self._cosine)
            self._rows += found.rows
            self._agreeing += found.agreeing_rows
            self._nonfinite += found.new_nonfinite
        return max((score(found, self._bound) for found in differences), default=0.0)

    def check(self) -> OutputCheck:
        passed = score(self._worst, self._bound) <= 1
        top1 = self._agreeing / self._rows if self._rows and self._is_scores else None
        return OutputCheck(
            self.name,
            passed,
            self._error,
            self._bound.tolerance,
            self._max_abs,
            self._cosine,
            top1,
            self._nonfinite,
            self._worst_sample,
            None if passed else self._problem(),
        )

    def _problem(self) -> str:
        worst, tolerance = self._worst, self._bound.tolerance
        if worst.broken:
            return worst.broken
        if not self._is_float:
            allowed = f"the tolerance is {tolerance:g}" if tolerance else "it must match unless given a tolerance"
            return f"differs in {worst.error:.2%} of its elements; {allowed}"
        if worst.excess > 1:
            return f"has an element that is off by {worst.excess:.3g} times what atol and rtol allow"
        return f"has an error of {worst.error:.3g}, above the tolerance of {tolerance:g}"
