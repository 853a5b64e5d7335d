"""Matching detections as a set, so that near ties may swap.

The outputs are read as one table, with a row for each detection. Each of the original's rows gets the
nearest converted one. Matched rows are then compared like any tensor. A row without a match costs the
margin by which it made the cut.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from amp.model.formats import Array
from amp.samples.spool import Values
from amp.verification.scales import LEAST_PROBABILITY
from amp.verification.selection import ChosenRows

BOX = 4  # columns
_SAME_ROW = 0.1  # of a column's largest value: rows that differ by more in any column are different detections
_IN_PLACE = 0.01  # rows this close need no search
_CONFIDENT = 0.25  # of the best score on any sample; weaker rows are not counted as boxes
_LEAST_BOX = 0.05  # nor are rows below this score
_MOST_TIES = 2  # rows
_MOST_SEARCHED = 2000  # rows; if more have moved, they are compared where they are


class Pairing(NamedTuple):
    expected: Values
    """The rows that have a match."""
    actual: Values
    """Their matches, in the same order."""
    lost: float
    """The worth of the best row that has none, or that is out of order."""
    boxes: int
    matched_boxes: int


@dataclass(frozen=True)
class BoxLayout:
    """Where the rows lie in a group of outputs."""

    names: tuple[str, ...]
    axis: int
    """Axes before it are the batch."""
    transposed: bool = False
    """Whether the rows of the only output lie along its last axis, as in YOLOv8's."""

    def fits(self, values: Values) -> bool:
        arrays = [values[name] for name in self.names]
        if not all(isinstance(array, np.ndarray) and array.dtype.kind in "fiub" for array in arrays):
            return False
        if any(array.ndim <= self.axis + self.transposed for array in arrays):
            return False
        return len({self.rows(array).shape[:2] for array in arrays}) == 1

    def rows(self, array: Array) -> Array:
        """As [batch, row, ...]."""
        array = array.swapaxes(-1, -2) if self.transposed else array
        return array if self.axis else array[None]

    def restored(self, rows: Array) -> Array:
        """From [row, ...], as a batch of one."""
        array = rows[None] if self.axis else rows
        return array.swapaxes(-1, -2) if self.transposed else array

    def table(self, values: Values) -> Array:
        """As [batch, row, column]."""
        return np.concatenate([self.columns(values[name]) for name in self.names], -1, dtype=np.float64)

    def columns(self, array: Array) -> Array:
        rows = self.rows(array)
        return rows.reshape(*rows.shape[:2], math.prod(rows.shape[2:]))


def find_layout(values: Values, names: Sequence[str], *, chosen: bool) -> BoxLayout | None:
    """The outputs that share their rows with the widest float one. `chosen` rows never lie along the last axis."""
    arrays = {name: values[name] for name in names if isinstance(values[name], np.ndarray) and values[name].ndim}
    if not arrays:
        return None
    widest = max(arrays.values(), key=lambda array: (array.dtype.kind == "f", array.ndim == 2, array.size))
    deepest = min(max(array.ndim for array in arrays.values()), 3)
    axis = int(deepest == 3 and all(array.ndim > 1 for array in arrays.values()))
    if len(arrays) == 1 and widest.ndim in (2, 3) and not chosen and BOX < widest.shape[-2] < widest.shape[-1] / 2:
        return BoxLayout(tuple(arrays), axis, transposed=True)
    members = [name for name, array in arrays.items() if array.shape[: axis + 1] == widest.shape[: axis + 1]]
    layout = BoxLayout(tuple(members), axis)
    return layout if layout.fits(values) else None


def _least_confident(best: float) -> float:
    """The score from which a row counts as a box, given the best score on any sample."""
    return max(_CONFIDENT * best, _LEAST_BOX)


def beyond_ties(boxes: int, matched: int) -> float:
    """The share of boxes that are lost, if that is most of them: no near tie explains so much."""
    return 1 - matched / boxes if boxes - matched > max(matched, _MOST_TIES) else 0.0


class Detections:
    def __init__(self, layout: BoxLayout, samples: Iterable[Values], selection: ChosenRows, *, may_move: bool) -> None:
        """Learns from the original's results which columns hold scores and ids."""
        self.layout, self._thresholds, self._may_move = layout, selection.thresholds, may_move
        self._suppression = selection.suppression
        self._widths: list[int] = []
        extremes = []
        for values in filter(layout.fits, samples):
            widths = [layout.columns(values[name]).shape[-1] for name in layout.names]
            self._widths = self._widths or widths
            if widths == self._widths:
                rows = layout.table(values).reshape(-1, sum(widths))
                rows = np.where(np.isfinite(rows), rows, 0)
                fractions = np.abs(rows - np.rint(rows)).max(0, initial=0)
                extremes.append([-rows.min(0, initial=0), rows.max(0, initial=0), fractions])
        below, above, fractions = np.max(extremes, 0)
        self._ids = fractions == 0
        self._scores = self._score_columns((below == 0) & (above <= 1) & ~self._ids)
        self._best = max(float(above[self._scores].max()), LEAST_PROBABILITY) if self._scores.any() else 1.0
        self._sizes = np.where(self._scores, self._best, np.maximum(np.maximum(below, above), 1e-30))

    def match(self, expected: Values, actual: Values, leads: Array | None, riders: Sequence[str]) -> Pairing | None:
        """None if the outputs do not have the original's form. `riders` in `expected` go with its rows."""
        layout = self.layout
        if not (layout.fits(expected) and layout.fits(actual)) or not self._same_form(expected, actual):
            return None
        want, got = layout.table(expected), layout.table(actual)
        if want.shape[-1] != len(self._sizes) or not (np.isfinite(want).all() and np.isfinite(got).all()):
            return None
        if leads is not None and not leads.size == want[..., 0].size == got[..., 0].size:
            leads = None
        lost, boxes, matched, pairs = 0.0, 0, 0, []
        for item, (ours, theirs) in enumerate(zip(want, got, strict=True)):
            lead = None if leads is None else leads.reshape(len(want), -1)[item]
            # Where as many rows come out, one that is new has pushed out the last.
            last = [self._score(ours).min()] if lead is None and len(ours) == len(theirs) > 0 else []
            our_worth, their_worth = (self._worth(rows, lead, last) for rows in (ours, theirs))
            first, second = self._pairs(ours, theirs)
            confident = self._score(ours) >= _least_confident(self._best)
            boxes, matched = boxes + int(confident.sum()), matched + int(confident[first].sum())
            # Two different rows of little worth may lie near each other. That must cost no more than losing both.
            worth = np.maximum(our_worth[first], their_worth[second])
            alike = self._distance(ours[first], theirs[second]) <= np.maximum(worth, _IN_PLACE)
            first, second = first[alike], second[alike]
            pairs.append((first, second))
            gone = self._cost(np.delete(ours, first, 0), np.delete(our_worth, first), theirs)
            new = self._cost(np.delete(theirs, second, 0), np.delete(their_worth, second), ours)
            lost = max(lost, gone, new, self._disorder(ours, theirs), beyond_ties(boxes, matched))
        if not self._may_move:
            return Pairing(expected, actual, 0.0, boxes, matched)

        def taken(array: Array, side: int) -> Array:
            rows = [batch[pair[side]] for batch, pair in zip(layout.rows(array), pairs, strict=True)]
            return layout.restored(np.concatenate(rows)) if rows else array

        return Pairing(
            expected=expected | {name: taken(expected[name], 0) for name in (*layout.names, *riders)},
            actual=actual | {name: taken(actual[name], 1) for name in layout.names},
            lost=float(lost),
            boxes=boxes,
            matched_boxes=matched,
        )

    def _same_form(self, expected: Values, actual: Values) -> bool:
        """Only the number of rows may differ."""
        for name in self.layout.names:
            before, after = (self.layout.rows(values[name]).shape for values in (expected, actual))
            if (before[0], before[2:]) != (after[0], after[2:]) or (before != after and not self._may_move):
                return False
        return True

    def _score_columns(self, could_be: Array) -> Array:
        """A box may lie between 0 and 1 too. It is then an output of its own, or the first columns of one."""
        scores, start = could_be.copy(), 0
        for width in self._widths:
            if width >= BOX and could_be[start : start + BOX].all():
                scores[start : start + BOX] = False
            start += width
        return scores

    def _score(self, rows: Array) -> Array:
        return np.asarray(rows[:, self._scores].max(1)) if self._scores.any() else np.full(len(rows), self._best)

    def _worth(self, rows: Array, lead: Array | None, last: Sequence[float]) -> Array:
        worth = np.ones(len(rows))
        for threshold in (*self._thresholds, *last) if self._scores.any() else ():
            worth = np.minimum(worth, np.abs(self._score(rows) - threshold) / self._best)
        return worth if lead is None else np.minimum(worth, lead)

    def _cost(self, unmatched: Array, worth: Array, others: Array) -> float:
        """Of the dearest row that the other side lacks. It is cheap if one of their boxes all but suppresses it."""
        box = np.flatnonzero(~self._scores & ~self._ids)[:BOX]
        if self._suppression is None or len(box) < BOX or not self._scores.any() or len(worth) > _MOST_SEARCHED:
            return float(worth.max(initial=0))
        costs = [0.0]
        for row, own in zip(unmatched, worth, strict=True):
            rivals = others[(others[:, self._ids] == row[self._ids]).all(1)]
            lead = (self._score(row[None]) - self._score(rivals)) / self._best
            costs.append(np.maximum(lead, self._suppression.shortfall(row[box], rivals[:, box])).min(initial=own))
        return float(max(costs))

    def _disorder(self, ours: Array, theirs: Array) -> float:
        """Where the original gives the best row first, its users may rely on that."""
        if len(ours) < 3 or not len(theirs) or (np.diff(self._score(ours)) > 0).any():
            return 0.0
        scores = self._score(theirs)
        return float((scores - np.minimum.accumulate(scores)).max()) / self._best

    def _pairs(self, ours: Array, theirs: Array) -> tuple[Array, Array]:
        """The positions of the matching rows on either side."""
        shared = min(len(ours), len(theirs))
        in_place = self._distance(ours[:shared], theirs[:shared])
        partner = np.full(len(ours), -1)
        settled = np.flatnonzero(in_place <= _IN_PLACE)
        if not self._may_move or max(len(ours), len(theirs)) - len(settled) > _MOST_SEARCHED:
            settled = np.flatnonzero(in_place <= _SAME_ROW)
            return settled, settled
        partner[settled] = settled
        free = np.delete(np.arange(len(theirs)), settled)
        candidates = []
        for row in np.flatnonzero(partner < 0):
            distances = self._distance(ours[row], theirs[free])
            candidates += [(distances[near], row, free[near]) for near in np.flatnonzero(distances <= _SAME_ROW)]
        taken = set()
        for _, row, other in sorted(candidates):
            if partner[row] < 0 and other not in taken:
                partner[row] = other
                taken.add(other)
        return np.flatnonzero(partner >= 0), partner[partner >= 0]

    def _distance(self, ours: Array, theirs: Array) -> Array:
        gaps = np.abs(ours - theirs)
        return np.asarray(np.where(self._ids, gaps > 0, gaps / self._sizes).max(-1, initial=0))
