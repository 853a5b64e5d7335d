"""The tuner's trials, all on one session."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from amp.graph.sites import Sites
from amp.graph.view import View
from amp.plan.plan import Plan
from amp.runtime.runner import Runner, open_runner
from amp.runtime.sessions import RunError
from amp.samples.spool import Values
from amp.tune.switches import make_switchable
from amp.verification.reference import Reference
from amp.verification.verifier import Outcome

_JUDGED_SAMPLES = 8
_RANKING_WORK = 2e9  # multiply-adds for one ranking trial: small models are ranked on several samples


@dataclass(frozen=True)
class Attempt:
    plan: Plan
    view: View
    """Of the converted model."""
    outcome: Outcome


@contextmanager
def open_trials(
    sites: Sites,
    first: Attempt,
    reference: Reference,
    candidates: Sequence[tuple[str, ...]],
    always_rounded: Sequence[str],
    work: int,
) -> Iterator[Trials]:
    positions = {key: index for index, keys in enumerate([*candidates, always_rounded]) for key in keys}
    switchable = make_switchable(sites, first.plan, positions, reference.bench.target.arithmetic)
    with open_runner(switchable.model, reference.bench.cpu, first.plan.preparation.loss_scaling) as runner:
        yield Trials(runner, switchable.input, len(candidates), first, reference, work)


class Trials:
    """They run on the samples that came out worst; the real result is confirmed on all."""

    def __init__(
        self, runner: Runner, switches: str, count: int, first: Attempt, reference: Reference, work: int
    ) -> None:
        self._runner, self._input, self._count = runner, switches, count
        self._reference, self._plan = reference, first.plan
        scores = first.outcome.sample_scores or (0.0,) * len(reference.samples)
        self._judged = sorted(range(len(scores)), key=lambda index: -scores[index])[:_JUDGED_SAMPLES]
        self._ranked = self._judged[: max(1, int(_RANKING_WORK / work))]

    def quick(self, rounded: frozenset[int]) -> float:
        """By output error even under the user's metric, which is too coarse to rank by."""
        return self._score(rounded, self._ranked, ranking=True)

    def full(self, rounded: frozenset[int]) -> float:
        score = self._score(rounded, self._judged, ranking=False)
        if self._reference.metric is None or score == math.inf:
            return score
        return max(score, self._reference.metric_score(self._reference.evaluate(self._runner, self._feeds(rounded))))

    def _feeds(self, rounded: frozenset[int]) -> Values:
        return {self._input: np.array([index in rounded for index in range(self._count)] + [True])}

    def _score(self, rounded: frozenset[int], samples: list[int], *, ranking: bool) -> float:
        reference, worst = self._reference, 0.0
        card = reference.scorecard(self._plan.form.tolerance, ignoring_metric=ranking)
        for index in samples:
            try:
                outputs = self._runner.run(reference.samples[index] | self._feeds(rounded))
            except RunError:
                return math.inf  # rounding changed a shape or an index
            worst = max(worst, card.add(index, outputs))
        return worst
