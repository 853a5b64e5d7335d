"""All outputs of one model, held against the original's over many samples."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from amp.choices import OutputKind
from amp.model.formats import Array
from amp.samples.spool import Values
from amp.verification.criteria import Bound
from amp.verification.detections import Pairing, beyond_ties
from amp.verification.error import Difference, compare
from amp.verification.expected import Expected
from amp.verification.findings import Figure, OutputCheck
from amp.verification.rules import limit_of

_MOST_LUCK = 4  # where a handful of values carry the error; it falls with the root of their number


class Scorecard:
    def __init__(self, expected: Expected, bounds: Mapping[str, Bound]) -> None:
        self._expected = expected
        self._tallies = {}
        for name, bound in bounds.items():
            by_margin = bound.margin is not None and name in expected.clear_leads
            bound = replace(bound, tolerance=None) if by_margin else replace(bound, margin=None)
            self._tallies[name] = _Tally(bound, expected, name)
        self._charged = [name for name in expected.boxes if expected.floats[name]] or list(expected.boxes)
        """The outputs that answer for lost detections."""

    def add(self, index: int, actual: Values) -> float:
        """This sample's score: up to 1 passes."""
        expected, actual, match = self._expected.paired(index, actual)
        labels, scores = self._expected.guide.labels, []
        for name, tally in self._tallies.items():
            if name not in expected:
                continue
            yardstick, own_labels = self._expected.yardsticks[name], expected.get(labels.get(name, ""))
            if name in self._expected.clear_leads:
                differences = self._of_choices(name, expected, actual[name])
            else:
                differences = compare(expected[name], actual[name], yardstick, own_labels, tally.bound)
            if match and name in self._charged:
                differences = [tally.with_match(differences[0], match)]
            scores += [tally.add(index, difference) for difference in differences]
        return max(scores, default=0.0)

    def _of_choices(self, name: str, expected: Values, got: Any) -> list[Difference]:
        guide, want = self._expected.guide, expected[name]
        if (found := compare(want, got)[0]).broken or not want.size:
            return [found]
        margin = guide.choices[name].margin([expected[score] for score in guide.scores[name]], want, got)
        flipped = Figure("margin", margin / self._expected.clear_leads[name], part="a changed choice")
        return [Difference((Figure("size", float(np.mean(want != got))), flipped), found.max_abs)]

    @property
    def at_worst(self) -> float:
        """The score that other roundings may give, as after a little more training."""
        return max((tally.at_worst for tally in self._tallies.values()), default=0.0)

    def checks(self) -> tuple[OutputCheck, ...]:
        yardsticks = self._expected.yardsticks
        return tuple(tally.check(name, yardsticks[name].reading.kind) for name, tally in self._tallies.items())


def _severity(figure: Figure) -> tuple[float, float]:
    """The figure in units of its limit, and then its value, for where there is no limit."""
    return (math.inf, math.inf) if math.isnan(figure.value) else (_share_of(figure.value, figure.limit), figure.value)


def _share_of(amount: float, allowed: float | None) -> float:
    if allowed is None or not amount:
        return 0.0
    # With no tolerance at all, more error must still count for more, so that the tuner can rank it.
    return amount / allowed if allowed else 2 + amount


class _Tally:
    """One output over all samples."""

    def __init__(self, bound: Bound, expected: Expected, name: str) -> None:
        self.bound, self._is_float, self._vectors = bound, expected.floats[name], expected.vectors[name]
        self._samples = len(expected) if expected.varies else 0
        self._means: dict[str, float] = {}
        self._powers = np.zeros(2)
        self._zeroed: list[Array] = []
        self._worst, self._worst_sample, self._score = Difference(), 0, 0.0
        self._figures = {"size": Figure("size", 0.0, bound.tolerance)}
        self._max_abs = 0.0
        self._cosine: float | None = None
        self._decibels: float | None = None
        self._rows = self._agreeing = self._nonfinite = 0
        self._boxes: int | None = None
        self._matched_boxes: int | None = None

    def with_match(self, difference: Difference, match: Pairing) -> Difference:
        self._boxes = (self._boxes or 0) + match.boxes
        self._matched_boxes = (self._matched_boxes or 0) + match.matched_boxes
        lost = max(match.lost, beyond_ties(self._boxes, self._matched_boxes))
        figure = Figure("boxes", lost, part="a detection that is lost, new, moved or out of order")
        return replace(difference, figures=(*difference.figures, figure))

    def add(self, index: int, found: Difference) -> float:
        """Returns the difference in units of what is allowed: up to 1 passes."""
        score = math.inf if found.broken else max(_share_of(found.inexact, self.bound.inexact), found.excess)
        for total in found.totals:  # a mean only grows on its way through the samples, so their order is of no account
            self._means[total.rule] = self._means.get(total.rule, 0.0) + total.value / self._vectors
        figures = (*found.figures, *self._dead_channel(found), *(Figure(*mean) for mean in self._means.items()))
        for measured in (Figure("size", math.inf),) if found.broken else figures:
            limit = self.bound.margin if measured.rule == "margin" else limit_of(measured.rule, self.bound.tolerance)
            figure = replace(measured, limit=limit, sample=index)
            self._figures[figure.rule] = max(self._figures.get(figure.rule, figure), figure, key=_severity)
            score = max(score, _severity(figure)[0])
        if (score, found.error) > (self._score, self._worst.error):
            self._worst, self._worst_sample, self._score = found, index, score
        self._max_abs = max(self._max_abs, found.max_abs)
        self._cosine = _lowest(self._cosine, found.cosine)
        self._decibels = _lowest(self._decibels, found.decibels)
        self._powers += found.powers
        self._rows += found.rows
        self._agreeing += found.agreeing_rows
        self._nonfinite += found.new_nonfinite
        return score

    @property
    def at_worst(self) -> float:
        """Only uncertain probabilities show an error. Where those are few, its size is a matter of luck."""
        squares, fourths = map(float, self._powers)
        luck = min(1 + 2 * _MOST_LUCK * math.sqrt(fourths) / squares, _MOST_LUCK) if squares else 1.0
        return luck * _severity(self._figures["size"])[0]

    def _dead_channel(self, found: Difference) -> list[Figure]:
        """A small value may round to 0 in one sample or two, but not in every one of more."""
        self._zeroed += [] if found.zeroed is None else [found.zeroed]
        if len(self._zeroed) != self._samples or self._samples < 3 or len(set(map(len, self._zeroed))) > 1:
            return []
        dead = np.flatnonzero(np.all(self._zeroed, 0))
        return [Figure("lost", 1.0, part=f"channel {dead[0]} of the last axis")] if dead.size else []

    def check(self, name: str, kind: OutputKind) -> OutputCheck:
        passed, figures = self._score <= 1, self._figures.values()
        nearest = next((each for each in figures if _severity(each)[0] > 1), max(figures, key=_severity))
        return OutputCheck(
            name=name,
            passed=passed,
            error=self._figures["size"].value,
            tolerance=self.bound.tolerance,
            max_abs_error=self._max_abs,
            cosine=None if self._cosine is None else min(self._cosine, 1.0),
            top1_agreement=self._agreeing / self._rows if self._rows else None,
            new_nonfinite=self._nonfinite,
            worst_sample=self._worst_sample,
            problem=None if passed else self._problem(nearest),
            kind=kind,
            worst_part=nearest.part,
            decibels=self._decibels,
            boxes=self._boxes,
            matched_boxes=self._matched_boxes,
            figures=tuple(self._figures.values()) if self._is_float or self.bound.margin else (),
        )

    def _problem(self, figure: Figure) -> str:
        worst, tolerance = self._worst, self.bound.tolerance
        if worst.broken:
            return worst.broken
        if figure.rule == "lost":
            return f"has lost {figure.part}"
        if figure.rule == "margin":
            return (
                f"differs in {worst.error:.2%} of its elements, and not only at near ties: the original's margin is "
                f"up to {figure.value:.3g}, and the limit {figure.limit:g}"
            )
        if not self._is_float and figure.rule == "size":
            allowed = f"the tolerance is {tolerance:g}" if tolerance else "it must match unless given a tolerance"
            return f"differs in {worst.error:.2%} of its elements; {allowed}"
        if worst.excess > 1:
            return f"has an element that is off by {worst.excess:.3g} times what atol and rtol allow"
        if _share_of(worst.inexact, self.bound.inexact) > 1 >= _share_of(worst.error, tolerance):
            return f"holds whole numbers, such as ids, and {worst.inexact:.2%} of them differ"
        where = f" in {figure.part}" if figure.part else ""
        if figure.rule == "size":
            return f"has an error of {figure.value:.3g}{where}, above the tolerance of {tolerance:g}"
        return f"has an error of {figure.value:.3g}{where} by the {figure.rule} rule, whose limit is {figure.limit:g}"


def _lowest(known: float | None, new: float | None) -> float | None:
    return min((value for value in (known, new) if value is not None), default=None)
