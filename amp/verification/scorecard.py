"""All outputs of one model, held against the original's."""

from __future__ import annotations

from amp.samples.spool import Spool, Values
from amp.verification.error import Tally
from amp.verification.findings import OutputCheck


class Scorecard:
    def __init__(self, expected: Spool, tallies: list[Tally]) -> None:
        self._expected, self._tallies = expected, tallies

    def add(self, index: int, actual: Values, against: Values | None = None) -> float:
        """This sample's score: up to 1 passes. `against` takes the place of the original's outputs."""
        expected = against or self._expected[index]
        return max(tally.add(index, expected[tally.name], actual[tally.name]) for tally in self._tallies)

    def checks(self) -> tuple[OutputCheck, ...]:
        return tuple(tally.check() for tally in self._tallies)
