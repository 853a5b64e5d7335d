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
from amp.verification.rollout import Drift
from amp.verification.verifier import Outcome

_JUDGED_SAMPLES = 8
_RANKING_WORK = 2e9  # multiply-adds for one ranking trial: small models are ranked on several samples
_RANKING_SECONDS = 0.5  # for the steps over state in one ranking trial
_HARMLESS_DRIFT, _HOPELESS = 0.4, 2.0  # scores
_BEYOND_SAMPLES = 1.25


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
        drift = first.outcome.drift
        # Feeding back state is slow, so trials do it only where it shows what the samples do not.
        self._drifts = drift is not None and drift.score > max(_HARMLESS_DRIFT, _BEYOND_SAMPLES * max(scores))
        self._ranked_steps = _steps_that_show(drift, reference) if drift and self._drifts else 0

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
        reference, feeds, worst = self._reference, self._feeds(rounded), 0.0
        card = reference.scorecard(self._plan.form.tolerance, ignoring_metric=ranking)
        for index in samples:
            try:
                outputs = self._runner.run(reference.samples[index] | feeds)
            except RunError:
                return math.inf  # rounding changed a shape or an index
            worst = max(worst, card.add(index, outputs))
        if not self._drifts or reference.rollout is None:
            return worst
        try:
            drift = reference.rollout.judge(
                lambda inputs: self._runner.run(inputs | feeds),
                self._plan.form.tolerance,
                steps=self._ranked_steps if ranking else None,
                give_up_at=math.inf if ranking else _HOPELESS,
                ignoring_metric=ranking,
            )
        except RunError:
            return math.inf
        return max(worst, drift.score)


def _steps_that_show(drift: Drift, reference: Reference) -> int:
    """Enough steps to rank by: until the drift is plain to see, if that can be afforded."""
    assert reference.rollout is not None
    plain = next(step for step, score in drift.scores.items() if score >= min(drift.score / 2, _HOPELESS))
    return max(2, min(plain, int(_RANKING_SECONDS / reference.rollout.step_seconds)))
