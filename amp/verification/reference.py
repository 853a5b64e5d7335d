"""The original's results, which everything is held against."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np

from amp.choices import Origin, OutputKind, Padding
from amp.errors import AmpError, InputError, one_line
from amp.graph.patterns.state import find_pairs
from amp.graph.roles import roles_of
from amp.graph.view import View
from amp.model.formats import FP16, LOW_TYPES
from amp.policy.targets import Arithmetic, Target
from amp.runtime.backends.ort import Twin
from amp.runtime.explaining import SampleError, explained
from amp.runtime.noise import with_fixed_draws
from amp.runtime.runner import Runner, emulated, open_runner
from amp.runtime.sessions import CPU, RunError, Runtime
from amp.samples import made_up
from amp.samples.axes import CannotMakeUp
from amp.samples.samples import Samples, fit_sample
from amp.samples.spool import Values
from amp.settings import Progress
from amp.verification.caveats import barely_differ, idle_samples
from amp.verification.criteria import Criteria
from amp.verification.error import arrays_in
from amp.verification.expected import Expected, Guide
from amp.verification.findings import MetricCheck
from amp.verification.rollout import Rollout
from amp.verification.scales import LEAST_PROBABILITY
from amp.verification.scorecard import Scorecard

_SAMPLES_FROM_METRIC = 32
_ALIKE = 0.1  # of the tolerance


@dataclass(frozen=True)
class Harness:
    """Where models run, and what they are held to."""

    criteria: Criteria
    target: Target
    runtime: Runtime
    on_provider: bool
    """Whether `runtime.provider` gives the verdict, in place of the twin."""
    progress: Progress
    padding: Padding = Padding.ANY
    """What the user states about the inputs, and so what the steps over state keep to."""
    max_time: float | None = None
    """For the whole conversion, of which the steps over state get a share."""

    @property
    def arithmetic(self) -> Arithmetic:
        """The target's, without TF32: the original pays for that too, so it is no error of the conversion."""
        return replace(self.target.arithmetic, tf32=False)

    @property
    def cpu(self) -> Runtime:
        """Where twins run."""
        return replace(self.runtime, backend=Twin, provider=CPU, provider_options={})


class Way(Enum):
    """How the original is run. Its twin stands in for it on the CPU, since it may have 16-bit parts already."""

    EXACT = auto()
    ON_TARGET = auto()
    """With the target's arithmetic."""
    DEPLOYED = auto()
    """The file itself, with the default options of onnxruntime, or of the provider."""


class Reference:
    def __init__(
        self, view: View, samples: Samples, harness: Harness, beside: Reference | None = None, way: Way = Way.EXACT
    ) -> None:
        """Runs the original. `beside` holds other samples, on which the same models are judged too."""
        self._beside = beside
        self.view, self.samples, self.harness = view, samples, harness
        self.pairs = find_pairs(view, harness.criteria.judging.state)
        if way is Way.DEPLOYED:
            model, runtime = with_fixed_draws(view).copy(), harness.runtime
        else:
            model, runtime = emulated(view, Arithmetic() if way is Way.EXACT else harness.arithmetic), harness.cpu
        self.outputs = Expected(Guide(view, model, harness.criteria, self.pairs))
        self.rollout: Rollout | None = None
        self.metric: float | None = None
        session = open_runner(model, runtime, original=way is Way.EXACT)
        with explained(view), session as runner:
            if harness.criteria.metric:
                self.metric = self.evaluate(runner, {}, keep_inputs=not len(samples))
                if not (len(samples) and math.isfinite(self.metric)):
                    raise InputError("the metric must run the model, and give a finite score for the original")
            for index in range(len(samples)):
                harness.progress("running the original", index, len(samples))
                with explained(view, samples.labels[index]):
                    outputs = runner.run(samples[index])
                self._refuse_nan(outputs, samples.labels[index])
                self.outputs.append(outputs)
            self.outputs.varies = not barely_differ(samples)
            if self.pairs and harness.criteria.judging.steps != 0:
                self.rollout = Rollout(view, self.pairs, samples, self.outputs, harness.criteria, harness.padding)
                self.rollout.record(runner.run, harness.progress, harness.max_time)

    @classmethod
    def on_made_up_inputs(cls, view: View, shapes: Mapping[str, Sequence[int]], harness: Harness) -> Reference:
        failures = []
        for samples in made_up.candidates(view, shapes):
            try:
                return cls(view, samples, harness)
            except SampleError as error:
                failures.append(error)
        raise CannotMakeUp(f"{failures[0]}; pass real inputs with --data, or other sizes with --shape")

    @cached_property
    def on_target(self) -> Reference | None:
        """The original under the target's arithmetic, if it has 16-bit parts for which that matters."""
        has_low = any(kind.elem in LOW_TYPES for kind in self.view.types.values())
        return self._again(Way.ON_TARGET) if has_low else None

    @cached_property
    def deployed(self) -> Reference | None:
        """The original as its users run it, if that gives other results than it does as written."""
        other, card = self._again(Way.DEPLOYED), self.scorecard(FP16.tolerance, ignoring_metric=True)
        if other is None:
            return None
        differs = any(card.add(index, other.outputs[index]) > _ALIKE for index in range(len(self.samples)))
        return other if differs else None

    def _again(self, way: Way) -> Reference | None:
        try:
            return Reference(self.view, self.samples, self.harness, self._beside, way)
        except (InputError, RunError):  # it does not run that way, or gives NaN, and so excuses nothing
            return None

    @cached_property
    def caveats(self) -> tuple[str, ...]:
        """Those that the samples leave, whatever the converted model is."""
        caveats = [self.rollout.caveat] if self.rollout and self.rollout.caveat else []
        if not (self._beside and self._beside.samples.origin is Origin.GIVEN and not self._beside.caveats):
            roles = roles_of(self.view)
            helpers = (*(pair.input for pair in self.pairs), *roles.masks, *roles.positions, *roles.segments)
            caveats += idle_samples(self.samples, self.outputs, helpers)
        return tuple(caveats)

    @cached_property
    def blind_spots(self) -> tuple[str, ...]:
        spots = []
        if self.pairs and not self.rollout:
            spots.append("with --steps 0, no state was fed back, so an error that builds up in it is not seen")
        if self.harness.criteria.judging.steps and not self.pairs:
            spots.append("no state was found, so --steps had no effect; --state IN=OUT names it")
        if not self.outputs.varies:
            spots.append("the samples barely differ, so they cannot show whether the result follows its input")
        for name, yardstick in self.outputs.yardsticks.items():
            if yardstick.reading.kind is OutputKind.PROBABILITIES and yardstick.peak < LEAST_PROBABILITY:
                spots.append(f"{name!r} stays below {LEAST_PROBABILITY:g}, so no sample shows it saying yes")
        return tuple(spots)

    def scorecard(self, default_tolerance: float, *, ignoring_metric: bool = False) -> Scorecard:
        bounds = self.harness.criteria.bounds(self.outputs.floats, default_tolerance, ignoring_metric=ignoring_metric)
        return Scorecard(self.outputs, bounds)

    def metric_score(self, value: float) -> float:
        assert self.metric is not None
        return self.harness.criteria.metric_score(self.metric, value)

    def metric_check(self, runner: Runner) -> MetricCheck | None:
        judging = self.harness.criteria.judging
        if self.metric is None or judging.max_drop is None:
            return None
        value, name = self.evaluate(runner, {}), getattr(self.harness.criteria.metric, "__name__", "the metric")
        passed = self.metric_score(value) <= 1
        return MetricCheck(name, self.metric, value, judging.max_drop, judging.lower_is_better, passed)

    def evaluate(self, runner: Runner, extra_feeds: Values, *, keep_inputs: bool = False) -> float:
        """The user's metric for the model in `runner`."""
        metric, names = self.harness.criteria.metric, [value.name for value in self.view.root.graph.output]
        assert metric is not None

        def run(sample: Mapping[str, Any]) -> Values:
            if keep_inputs and len(self.samples) < _SAMPLES_FROM_METRIC:
                self.samples.add("an input from the metric", sample)
            outputs = runner.run(fit_sample(self.view.model, "an input from the metric", sample) | extra_feeds)
            return {name: outputs[name] for name in names}

        try:
            return float(metric(run))
        except AmpError:
            raise
        except Exception as error:
            raise InputError(f"the metric raised {type(error).__name__}: {one_line(error)}") from error

    def _refuse_nan(self, outputs: Values, label: str) -> None:
        for name in self.outputs.guide.readings:
            if any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays_in(outputs[name])):
                raise SampleError(f"{self.view.model.label}: the original itself gives NaN in {name!r} on {label}")
