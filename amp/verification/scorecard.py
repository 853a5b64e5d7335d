"""All outputs of one model, held against the original's over many samples."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from amp.choices import OutputKind
from amp.samples.spool import Values
from amp.verification.criteria import Bound
from amp.verification.detections import Pairing, beyond_ties
from amp.verification.error import Difference, compare
from amp.verification.expected import Expected
from amp.verification.findings import OutputCheck


class Scorecard:
    def __init__(self, expected: Expected, bounds: Mapping[str, Bound]) -> None:
        self._expected = expected
        floats = expected.floats
        self._tallies = {name: _Tally(bound, is_float=floats[name]) for name, bound in bounds.items()}
        members = expected.detections.layout.names if expected.detections else ()
        self._charged = [name for name in members if floats[name]] or list(members)
        """The outputs that answer for lost detections."""

    def add(self, index: int, actual: Values) -> float:
        """This sample's score: up to 1 passes."""
        expected, leads = self._expected.with_aids(index)
        labels, detections = self._expected.guide.labels, self._expected.detections
        match = None
        if detections:
            riders = [labels[name] for name in detections.layout.names if name in labels]
            match = detections.match(expected, actual, leads, riders)
            expected, actual = (match.expected, match.actual) if match else (expected, actual)
        scores = []
        for name, tally in self._tallies.items():
            if name not in expected:
                continue
            scales, own_labels = self._expected.scales[name], expected.get(labels.get(name, ""))
            differences = compare(expected[name], actual[name], scales, own_labels, tally.bound.elementwise)
            if match and name in self._charged:
                differences = tally.with_match(differences[0], match)
            scores.append(tally.add(index, differences))
        return max(scores, default=0.0)

    def checks(self) -> tuple[OutputCheck, ...]:
        scales = self._expected.scales
        return tuple(tally.check(name, scales[name].reading.kind) for name, tally in self._tallies.items())


def _score(difference: Difference, bound: Bound) -> float:
    """The difference in units of what is allowed: up to 1 passes."""
    if difference.broken or math.isnan(difference.error):
        return math.inf
    by_error = _share_of(difference.error, bound.tolerance)
    return max(by_error, _share_of(difference.inexact, bound.inexact), difference.excess)


def _share_of(amount: float, allowed: float | None) -> float:
    if allowed is None or not amount:
        return 0.0
    # With no tolerance at all, more error must still count for more, so that the tuner can rank it.
    return amount / allowed if allowed else 2 + amount


class _Tally:
    """One output over all samples."""

    def __init__(self, bound: Bound, *, is_float: bool) -> None:
        self.bound, self._is_float = bound, is_float
        self._worst, self._worst_sample = Difference(0.0), 0
        self._error = self._max_abs = 0.0
        self._cosine: float | None = None
        self._decibels: float | None = None
        self._rows = self._agreeing = self._nonfinite = 0
        self._boxes: int | None = None
        self._matched_boxes: int | None = None

    def with_match(self, difference: Difference, match: Pairing) -> list[Difference]:
        self._boxes = (self._boxes or 0) + match.boxes
        self._matched_boxes = (self._matched_boxes or 0) + match.matched_boxes
        lost = max(match.lost, beyond_ties(self._boxes, self._matched_boxes))
        if lost <= difference.error:
            return [difference]
        return [replace(difference, error=lost, part="a detection that is lost, new or out of order")]

    def add(self, index: int, differences: list[Difference]) -> float:
        """Returns this sample's score."""
        for found in differences:
            if (_score(found, self.bound), found.error) > (_score(self._worst, self.bound), self._worst.error):
                self._worst, self._worst_sample = found, index
            self._error, self._max_abs = max(self._error, found.error), max(self._max_abs, found.max_abs)
            self._cosine = _lowest(self._cosine, found.cosine)
            self._decibels = _lowest(self._decibels, found.decibels)
            self._rows += found.rows
            self._agreeing += found.agreeing_rows
            self._nonfinite += found.new_nonfinite
        return max((_score(found, self.bound) for found in differences), default=0.0)

    def check(self, name: str, kind: OutputKind) -> OutputCheck:
        passed = _score(self._worst, self.bound) <= 1
        return OutputCheck(
            name=name,
            passed=passed,
            error=self._error,
            tolerance=self.bound.tolerance,
            max_abs_error=self._max_abs,
            cosine=None if self._cosine is None else min(self._cosine, 1.0),
            top1_agreement=self._agreeing / self._rows if self._rows else None,
            new_nonfinite=self._nonfinite,
            worst_sample=self._worst_sample,
            problem=None if passed else self._problem(),
            kind=kind,
            worst_part=self._worst.part,
            decibels=self._decibels,
            boxes=self._boxes,
            matched_boxes=self._matched_boxes,
        )

    def _problem(self) -> str:
        worst, tolerance = self._worst, self.bound.tolerance
        if worst.broken:
            return worst.broken
        if not self._is_float:
            allowed = f"the tolerance is {tolerance:g}" if tolerance else "it must match unless given a tolerance"
            return f"differs in {worst.error:.2%} of its elements; {allowed}"
        if worst.excess > 1:
            return f"has an element that is off by {worst.excess:.3g} times what atol and rtol allow"
        if _share_of(worst.error, tolerance) <= 1:
            return f"holds whole numbers, such as ids, and {worst.inexact:.2%} of them differ"
        where = f" in {worst.part}" if worst.part else ""
        return f"has an error of {worst.error:.3g}{where}, above the tolerance of {tolerance:g}"


def _lowest(known: float | None, new: float | None) -> float | None:
    return min((value for value in (known, new) if value is not None), default=None)
