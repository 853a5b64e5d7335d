"""Plain runs of a converted model against the original's results: of its twin, or of the file itself."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from amp.graph.view import View
from amp.model.formats import Format
from amp.model.model import Model
from amp.policy.loss_scaling import LossScaling
from amp.runtime.noise import with_fixed_draws
from amp.runtime.runner import Runner, emulated, open_runner
from amp.runtime.sessions import CPU, RunError, Runtime
from amp.verification.findings import OutputCheck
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
    metric: float | None = None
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
        return self._run(twin, harness.cpu, only, steps=0)

    def of_file(self, view: View, only: int | None = None, *, optimised: bool = True) -> Run:
        """With a few steps over its state. The file is not charged with what the optimiser does to the original."""
        harness, model = self.reference.harness, with_fixed_draws(view)
        runtime = harness.runtime if optimised else harness.cpu
        if model is not view.model:  # its own random ops cannot be compared, but they must run
            untouched = self._run(view.model, runtime, only or 0)
            if untouched.error:
                return untouched
        if not optimised:
            return self._run(model, runtime, only)
        if runtime.provider == CPU and _depends_on_level(view):
            runs = (self._deployed(model, replace(runtime, extended=extended), only) for extended in (False, True))
            return max(runs, key=lambda run: run.score)
        run = self._run(model, runtime, only)
        if run.score > 1 and not run.error and self.reference.deployed:
            return min(self._deployed(model, runtime, only), run, key=lambda run: run.score)
        return run

    def _deployed(self, model: Model, runtime: Runtime, only: int | None) -> Run:
        """Against the original as its users run it."""
        deployed = self.reference.deployed
        run = replace(self, reference=deployed or self.reference)._run(model, runtime, only)
        return replace(run, extended=runtime.extended, against_deployed=deployed is not None)

    def _run(self, model: Model, runtime: Runtime, only: int | None, *, steps: int = _FILE_STEPS) -> Run:
        self.reference.harness.progress(self.stage, 0, None)
        try:
            with open_runner(model, runtime, self.scaling) as runner:
                return self._compare(runner, only, steps)
        except RunError as error:
            return Run(math.inf, only or 0, error, loaded=False)

    def _compare(self, runner: Runner, only: int | None, steps: int) -> Run:
        reference = self.reference
        card = reference.scorecard(self.fmt.tolerance)
        scores: dict[int | None, float] = {}
        for index in range(len(reference.samples)) if only is None else [only]:
            if only is None:
                reference.harness.progress(self.stage, index, len(reference.samples))
            try:
                outputs = runner.run(reference.samples[index])
            except RunError as error:
                return Run(math.inf, index, error, where=f"on {reference.samples.labels[index]}")
            scores[index] = card.add(index, outputs)
        metric = drift = None
        if only is None and steps and reference.rollout and math.isfinite(max(scores.values())):
            try:
                drift = reference.rollout.judge(runner.run, self.fmt.tolerance, up_to=steps)
            except RunError as error:
                return Run(math.inf, None, error, where="with its state fed back")
            scores[None] = drift.score
        if only is None and reference.metric is not None:
            try:
                metric = reference.evaluate(runner, {})
            except RunError as error:
                return Run(math.inf, None, error, where="on an input from the metric")
            scores[None] = max(scores.get(None, 0), reference.metric_score(metric))
        worst = max(scores, key=scores.__getitem__)
        return Run(scores[worst], worst, checks=tuple(card.checks()), metric=metric, drift=drift)


def _depends_on_level(view: View) -> bool:
    """Whether it has a product with quantised weights, which the CPU provider packs when it loads the model.

    In 16 bits, their scales come through a Cast that only the highest level folds, and it packs them differently.
    """
    return any("NBits" in node.op for node in view.nodes)
