"""The tuner's trials, all on one session."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from amp.graph.view import View
from amp.plan.plan import Plan
from amp.runtime.runner import Runner, open_runner
from amp.runtime.sessions import RunError
from amp.tune.switches import Switchable
from amp.verification.reference import Reference
from amp.verification.rollout import Drift, Rollout, Run
from amp.verification.verifier import Outcome

_JUDGED_SAMPLES = 8
_RANKING_WORK = 2e9  # multiply-adds for one ranking trial: small models are ranked on several samples
_RANKING_SECONDS = 0.5  # for the steps over state in one ranking trial
_HARMLESS_DRIFT, _HOPELESS = 0.4, 1.5  # scores
_BEYOND_SAMPLES = 1.25


@dataclass(frozen=True)
class Attempt:
    plan: Plan
    view: View
    """Of the converted model."""
    outcome: Outcome


@dataclass(frozen=True)
class Focus:
    """What trials run on: the part of the evidence on which conversions have come out worst."""

    samples: tuple[int, ...] = ()
    """The worst first."""
    drift: Drift | None = None
    """Feeding back state is slow, so trials do it only once it has shown what the samples do not."""

    def widened(self, outcome: Outcome, count: int, above: float = -1.0) -> Focus:
        """With the worst of the `count` samples that score more than `above` in this outcome."""
        scores = outcome.sample_scores or (0.0,) * count
        worst = sorted(range(count), key=lambda index: -scores[index])[:_JUDGED_SAMPLES]
        new = [index for index in worst if scores[index] > above and index not in self.samples]
        drifts = outcome.drift and outcome.drift.score > max(_HARMLESS_DRIFT, _BEYOND_SAMPLES * max(scores))
        return Focus((*new, *self.samples), self.drift or (outcome.drift if drifts else None))


@contextmanager
def open_trials(switchable: Switchable, plan: Plan, reference: Reference, focus: Focus, work: int) -> Iterator[Trials]:
    with open_runner(switchable.model, reference.harness.cpu, plan.preparation.loss_scaling) as runner:
        yield Trials(runner, switchable, reference.harness.criteria.default_tolerance(plan.fmt), reference, focus, work)


class Trials:
    """They run on a part of the evidence; the real result is confirmed on all."""

    def __init__(
        self, runner: Runner, switchable: Switchable, tolerance: float, reference: Reference, focus: Focus, work: int
    ) -> None:
        self._runner, self._switchable, self._tolerance, self._reference = runner, switchable, tolerance, reference
        self._judged, self._drift = list(focus.samples), focus.drift
        self._ranked = self._judged[: max(1, int(_RANKING_WORK / work))]

    def quick(self, rounded: frozenset[int]) -> float:
        """By output error even under the user's metric, which is too coarse to rank by."""
        run = self._run_with(rounded)
        card, rollout = self._reference.scorecard(self._tolerance, ignoring_metric=True), self._reference.rollout
        try:
            scores = [card.add(index, run(self._reference.samples[index])) for index in self._ranked]
            if rollout and self._drift:
                steps = _steps_that_show(self._drift, rollout)
                scores.append(rollout.judge(run, self._tolerance, glance_at=steps).score)
        except RunError:
            return math.inf  # rounding changed a shape or an index
        return max(scores)

    def full(self, rounded: frozenset[int]) -> float:
        """It ends as soon as the trial has failed, so a score above 1 may be too low."""
        reference, run, worst = self._reference, self._run_with(rounded), 0.0
        card = reference.scorecard(self._tolerance)
        try:
            for index in tuple(self._judged):
                worst = max(worst, card.add(index, run(reference.samples[index])))
                if worst > 1:
                    self._judged.sort(key=lambda other: other != index)  # it may well fail the next trial too
                    return worst
            if reference.rollout and self._drift:
                worst = max(worst, reference.rollout.judge(run, self._tolerance, give_up_at=_HOPELESS).score)
        except RunError:
            return math.inf
        if reference.metric is None or worst == math.inf:
            return worst
        return max(worst, reference.metric_score(reference.evaluate(self._runner, self._switchable.feeds(rounded))))

    def _run_with(self, rounded: frozenset[int]) -> Run:
        switches = self._switchable.feeds(rounded)
        return lambda inputs: self._runner.run(inputs | switches)


def _steps_that_show(drift: Drift, rollout: Rollout) -> int:
    """Enough steps to rank by: until the drift is plain to see, if that can be afforded."""
    plain = next(step for step, score in drift.scores.items() if score >= min(drift.score / 2, _HOPELESS))
    return max(2, min(plain, int(_RANKING_SECONDS / rollout.step_seconds)))
