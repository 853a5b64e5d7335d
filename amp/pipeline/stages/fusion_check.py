"""Running the prepared model in fp32: to measure its ranges, and to hold it against the original.

It is held against the original on the samples and on probes. If it differs or throws, the lowerings first give up
what they assume. If that does not help, bisection finds the rewrite that is to blame, which gives way to its next
lowering, or is dropped.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from amp.choices import Level
from amp.errors import InputError, one_line
from amp.graph.assumptions import Assumption
from amp.graph.view import View
from amp.graph.work.costs import Measures
from amp.measure.calibrate import calibrate
from amp.pipeline.references import References
from amp.pipeline.stages.probing import Probes
from amp.policy.targets import Arithmetic
from amp.prepare.passes import prepare
from amp.prepare.prepared import PassOptions, Prepared
from amp.runtime.intermediates.opening import replaces_kernels
from amp.runtime.runner import Runner, emulated, open_runner
from amp.runtime.sessions import RunError

_TOLERANCE, _SHARE = 0.004, 0.25  # a quarter of that or of the user's tolerance; fp32 itself differs by about 1e-6


class Trial(NamedTuple):
    prepared: Prepared
    """With all that it turned out to assume."""
    measures: Measures = Measures()
    fault: str = ""
    """How it differs from the original, if its rewrites are to blame for that."""
    probe: int | None = None
    """The probe that shows the fault, unless a sample does."""


class FusionCheck:
    def __init__(self, original: View, references: References) -> None:
        self._original, self._references, self._harness = original, references, references.harness
        self._probes: dict[frozenset[Assumption], Probes] = {}
        self._notes: list[str] = []

    def calibrate(self, prepared: Prepared, options: PassOptions) -> Trial:
        """A trial without a fault has the ranges, if there are samples and any node may become 16-bit."""
        samples, harness = self._references.samples, self._harness
        if not samples:
            unchecked = "the fusions were not checked against the original, since there are no samples"
            return Trial(prepared.noting(unchecked) if prepared.rewrites else prepared)
        trial = Trial(prepared)
        if prepared.rewrites:
            if both := self._checked_while_calibrating(prepared):
                return both._replace(measures=Measures()) if options.policy.level is Level.WEIGHTS else both
            trial = self._checked(prepared, options)
        if trial.fault or options.policy.level is Level.WEIGHTS:
            return trial
        scaling, inside = prepared.record.loss_scaling, harness.target.arithmetic.inside
        measures = calibrate(prepared.view, samples, harness.cpu, harness.progress, scaling, inside=inside)
        return trial._replace(measures=measures)

    def without_culprit(self, trial: Trial, options: PassOptions) -> PassOptions:
        """Options that rule out the assumptions, or else the rewrite, to which the trial's fault is due."""
        prepared, probes = trial.prepared, self._probes_for(trial.prepared)
        if doubted := frozenset(assumption for assumption in prepared.record.assumes if assumption.needs_a_run):
            without = replace(options, refuted=options.refuted | doubted)
            if self._tried_with(without, probes).fault != trial.fault:
                return without

        def fails(count: int) -> bool:
            return bool(self._tried_with(replace(options, most_rewrites=count), probes).fault)

        culprit = prepared.rewrites[bisect_left(range(1, len(prepared.rewrites)), True, key=fails)]
        refused, (lowering, result) = {culprit}, culprit
        if any(earlier == lowering for earlier, _ in options.refused):  # then it would probably fail in every layer
            refused = {rewrite for rewrite in prepared.rewrites if rewrite[0] == lowering}
        others = f" and {len(refused) - 1} more" if len(refused) > 1 else ""
        note = f"{lowering} was dropped for {result!r}{others}: in fp32, {trial.fault}"
        return replace(options, refused=options.refused | refused).noting(note)

    def _checked_while_calibrating(self, prepared: Prepared) -> Trial | None:
        """Calibration runs the prepared model anyway, so it can spare the check a run. None: `_checked` must decide."""
        reference, harness = self._references.for_fusions, self._harness
        if replaces_kernels(prepared.view) or reference.samples is not self._references.samples:
            return None
        probes = self._probes_for(prepared)
        card, scores, trials = reference.scorecard(_TOLERANCE, ignoring_metric=True), [], []
        try:
            measures = calibrate(
                prepared.view,
                reference.samples,
                harness.cpu,
                harness.progress,
                prepared.record.loss_scaling,
                inside=harness.target.arithmetic.inside,
                on_outputs=lambda index, outputs: scores.append(card.add(index, outputs)),
                afterwards=lambda runner: trials.append(self._probed(prepared, runner, probes)),
            )
        except InputError:
            return None
        is_exact = all(score <= _SHARE for score in scores) and not trials[0].fault
        return trials[0]._replace(measures=measures) if is_exact else None

    def _checked(self, prepared: Prepared, options: PassOptions) -> Trial:
        """A fault that is there without any rewrite is not held against the rewrites."""
        probes = self._probes_for(prepared)
        while (trial := self._tried(prepared, probes)).fault:
            plain = self._tried_with(replace(options, most_rewrites=0), probes)
            if not plain.fault:
                break
            if plain.probe is None:
                return Trial(prepared)  # on a sample, the verdict will show it
            probes.ignored.add(plain.probe)
            self._notes.append(f"even with nothing fused, in fp32, {plain.fault}")
        return trial

    def _probes_for(self, prepared: Prepared) -> Probes:
        assumes = prepared.record.assumes
        if assumes not in self._probes:
            self._probes[assumes] = Probes(self._references.for_fusions, assumes, prepared.record.padding)
        return self._probes[assumes]

    def _tried_with(self, options: PassOptions, probes: Probes) -> Trial:
        return self._tried(prepare(self._original, options), probes)

    def _tried(self, prepared: Prepared, probes: Probes) -> Trial:
        reference, harness = self._references.for_fusions, self._harness
        samples, card = reference.samples, reference.scorecard(_TOLERANCE, ignoring_metric=True)
        model = emulated(prepared.view, Arithmetic())
        try:
            with open_runner(model, harness.cpu, prepared.record.loss_scaling) as runner:
                for index in range(len(samples)):
                    harness.progress("checking the fusions", index, len(samples))
                    if not card.add(index, runner.run(samples[index])) <= _SHARE:
                        return Trial(
                            prepared, fault=f"the results differ from the original's on {samples.labels[index]}"
                        )
                return self._probed(prepared, runner, probes)
        except RunError as error:
            return Trial(prepared, fault=f"the model does not load or run ({one_line(error)})")

    def _probed(self, prepared: Prepared, runner: Runner, probes: Probes) -> Trial:
        assumes = prepared.record.assumes
        if found := probes.first_fault(runner, assumes):
            return Trial(prepared, fault=found[1], probe=found[0])
        record = replace(prepared.record, assumes=assumes | probes.concessions(runner, assumes))
        return Trial(replace(prepared, record=record).noting(*self._notes))
