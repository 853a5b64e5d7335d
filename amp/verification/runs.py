"""Plain runs of a converted model against the original's results: of its twin, or of the file itself."""

from __future__ import annotations

import math
from dataclasses import dataclass

from amp.graph.view import View
from amp.model.formats import Format
from amp.model.model import Model
from amp.policy.loss_scaling import LossScaling
from amp.runtime.noise import with_fixed_draws
from amp.runtime.runner import Runner, emulated, open_runner
from amp.runtime.sessions import RunError, Runtime
from amp.verification.findings import OutputCheck
from amp.verification.reference import Reference


@dataclass(frozen=True)
class Run:
    score: float
    """The worst result in units of what is allowed: up to 1 passes."""
    sample: int | None
    """The sample that gave it, or None if the metric did."""
    error: RunError | None = None
    loaded: bool = True
    checks: tuple[OutputCheck, ...] = ()
    metric: float | None = None


@dataclass(frozen=True)
class Runs:
    """Each method runs every sample and the metric, or else `only` the sample with this index."""

    reference: Reference
    fmt: Format
    scaling: LossScaling | None
    stage: str
    """What to call the work in the progress display."""

    def of_twin(self, view: View, only: int | None = None) -> Run:
        bench = self.reference.bench
        return self._run(emulated(view, bench.target.arithmetic), bench.cpu, only, as_deployed=False)

    def of_file(self, view: View, only: int | None = None, *, as_deployed: bool = True) -> Run:
        runtime, comparable = self.reference.bench.runtime, with_fixed_draws(view)
        if comparable is not view.model:  # its own random ops cannot be compared, but they must run
            untouched = self._run(view.model, runtime, only or 0, as_deployed=as_deployed)
            if untouched.error:
                return untouched
        return self._run(comparable, runtime, only, as_deployed=as_deployed)

    def _run(self, model: Model, runtime: Runtime, only: int | None, *, as_deployed: bool) -> Run:
        self.reference.bench.progress(self.stage, 0, None)
        try:
            with open_runner(model, runtime, self.scaling, as_deployed=as_deployed) as runner:
                return self._compare(runner, only)
        except RunError as error:
            return Run(math.inf, only or 0, error, loaded=False)

    def _compare(self, runner: Runner, only: int | None) -> Run:
        reference = self.reference
        card = reference.scorecard(self.fmt.tolerance)
        scores: dict[int | None, float] = {}
        for index in range(len(reference.samples)) if only is None else [only]:
            if only is None:
                reference.bench.progress(self.stage, index, len(reference.samples))
            try:
                outputs = runner.run(reference.samples[index])
            except RunError as error:
                return Run(math.inf, index, error)
            scores[index] = card.add(index, outputs)
        metric = None
        if only is None and reference.metric is not None:
            try:
                metric = reference.evaluate(runner, {})
            except RunError as error:
                return Run(math.inf, None, error)
            scores[None] = reference.metric_score(metric)
        worst = max(scores, key=scores.__getitem__)
        return Run(scores[worst], worst, checks=tuple(card.checks()), metric=metric)
