"""Plain runs of a converted model against the original's results: of its twin, or of the file itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from amp.graph.view import View
from amp.model.formats import Format
from amp.model.model import Model
from amp.policy.loss_scaling import LossScaling
from amp.runtime.noise import with_fixed_draws
from amp.runtime.runner import Runner, emulated, open_runner
from amp.runtime.sessions import CPU, RunError, Runtime
from amp.samples.spool import Values
from amp.verification.findings import MetricCheck, OutputCheck
from amp.verification.reference import Reference
from amp.verification.rollout import Drift

_FILE_STEPS = 8
"""Enough to show a step that throws, or a wrong kernel. The twin takes the rest, for the error that builds up."""


@dataclass(frozen=True)
class Run:
    score: float
    """The worst result in units of what is allowed: up to 1 passes."""
    sample: int | None
    """The sample that gave it, or None if the metric or the steps over state did."""
    error: RunError | None = None
    loaded: bool = True
    checks: tuple[OutputCheck, ...] = ()
    sample_scores: tuple[float, ...] = ()
    at_worst: float = 0.0
    metric: MetricCheck | None = None
    where: str = ""
    """On which input the error came, such as "on 0.npz"."""
    drift: Drift | None = None
    extended: bool = False
    """Whether the optimiser was at ORT_ENABLE_EXTENDED."""
    against_deployed: bool = False
    """Whether it was held against the original's own file, and not against its exact results."""


@dataclass(frozen=True)
class Runs:
    """Each method runs every sample and the metric, or else `only` the sample with this index."""

    reference: Reference
    fmt: Format
    scaling: LossScaling | None
    stage: str
    """What to call the work in the progress display."""

    def of_twin(self, view: View, only: int | None = None, *, tf32: bool = False) -> Run:
        harness = self.reference.harness
        twin = emulated(view, replace(harness.arithmetic, tf32=tf32))
        return self.of_model(twin, harness.cpu, only, steps=0)

    def of_file(self, view: View, only: int | None = None, *, optimised: bool = True) -> Run:
        """With a few steps over its state. The file is not charged with what the optimiser does to the original."""
        harness, model = self.reference.harness, with_fixed_draws(view)
        runtime = harness.runtime if optimised else harness.cpu
        if model is not view.model:  # its own random ops cannot be compared, but they must run
            untouched = self.of_model(view.model, runtime, only or 0)
            if untouched.error:
                return untouched
        if not optimised:
            return self.of_model(model, runtime, only)
        if runtime.provider == CPU and _depends_on_level(view):
            runs = (self._deployed(model, replace(runtime, extended=extended), only) for extended in (False, True))
            return max(runs, key=lambda run: run.score)
        run = self.of_model(model, runtime, only)
        if run.score > 1 and not run.error and self.reference.deployed:
            return min(self._deployed(model, runtime, only), run, key=lambda run: run.score)
        return run

    def _deployed(self, model: Model, runtime: Runtime, only: int | None) -> Run:
        """Against the original as its users run it."""
        deployed = self.reference.deployed
        run = replace(self, reference=deployed or self.reference).of_model(model, runtime, only)
        return replace(run, extended=runtime.extended, against_deployed=deployed is not None)

    def of_model(self, model: Model, runtime: Runtime, only: int | None = None, *, steps: int = _FILE_STEPS) -> Run:
        """One run of just this model, on just this runtime."""
        self.reference.harness.progress(self.stage, 0, None)
        try:
            with open_runner(model, runtime, self.scaling) as runner:
                return self.compare(runner, only, steps)
        except RunError as error:
            return Run(math.inf, only or 0, error, loaded=False)

    def compare(
        self, runner: Runner, only: int | None, steps: int | None, watch: Callable[[Values], None] = lambda _: None
    ) -> Run:
        """With so many steps over state, or with all. `watch` sees the outputs that are judged."""
        reference, progress, rollout = self.reference, self.reference.harness.progress, self.reference.rollout
        tolerance = reference.harness.criteria.default_tolerance(self.fmt)
        card, scores = reference.scorecard(tolerance), dict[int | None, float]()
        index, where, metric, drift = only, "", None, None

        def on_judged(step: int, outputs: Values) -> None:
            progress("feeding back the state", step, steps or (rollout.steps if rollout else None))
            watch(outputs)

        try:
            for index in range(len(reference.samples)) if only is None else [only]:
                progress(self.stage, index, len(reference.samples))
                where = f"on {reference.samples.labels[index]}"
                watch(outputs := runner.run(reference.samples[index]))
                scores[index] = card.add(index, outputs)
            on_samples, index, where = tuple(scores.values()), None, "with its state fed back"
            # A broken output may not even fit its input.
            if only is None and steps != 0 and rollout and math.isfinite(max(on_samples)):
                drift = rollout.judge(runner.run, tolerance, up_to=steps, on_judged=on_judged)
            where = "on an input from the metric"
            metric = reference.metric_check(runner) if only is None else None
        except RunError as error:
            return Run(math.inf, index, error, where=where)
        scores[None] = max(drift.score if drift else 0.0, reference.metric_score(metric.converted) if metric else 0.0)
        worst = max(scores, key=scores.__getitem__)
        run = Run(scores[worst], worst, checks=card.checks(), metric=metric, drift=drift)
        return replace(run, sample_scores=on_samples, at_worst=card.at_worst)


def _depends_on_level(view: View) -> bool:
    """Whether it has a matmul with quantised weights, which the CPU provider packs when it loads the model.

    In 16 bits, their scales come through a Cast that only the highest level folds, and it packs them differently.
    """
    return any("NBits" in node.op for node in view.nodes)
