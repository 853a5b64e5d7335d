"""Holding the prepared model against the original, in fp32, on the samples and on probes.

If it differs or throws, the forms first give up what they assume. If that does not help, bisection finds the
rewrite that is to blame, which gives way to its next form, or is dropped.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from amp.errors import InputError, one_line
from amp.graph.assumptions import Assumption
from amp.graph.view import View
from amp.graph.work.costs import Measures
from amp.measure.calibrate import calibrate
from amp.pipeline.stages.probing import Probes
from amp.policy.targets import Arithmetic
from amp.prepare.passes import prepare
from amp.prepare.prepared import PassOptions, Prepared
from amp.prepare.record import LoweringId, Rewrite
from amp.runtime.intermediates.opening import replaces_kernels
from amp.runtime.runner import Runner, emulated, open_runner
from amp.runtime.sessions import RunError
from amp.verification.reference import Reference

_TOLERANCE, _SHARE = 0.004, 0.25  # a quarter of that or of the user's tolerance; fp32 itself differs by about 1e-6
_MOST_CULPRITS = 10


class Trial(NamedTuple):
    """A draft, with what it has to assume after all, and what is wrong with it."""

    prepared: Prepared
    fault: str = ""
    probe: int | None = None
    """The probe that shows the fault, unless a sample does."""


class FusionCheck:
    def __init__(self, original: View, reference: Reference, probes: Probes) -> None:
        self._original, self._reference, self._probes = original, reference, probes

    def calibrated_if_exact(self, prepared: Prepared) -> tuple[Prepared, Measures] | None:
        """Calibration runs the prepared model anyway, so it can spare the check a run. None: `checked` must decide."""
        if replaces_kernels(prepared.view):
            return None
        reference, harness = self._reference, self._reference.harness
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
                afterwards=lambda runner: trials.append(self._probed(prepared, runner)),
            )
        except InputError:
            return None
        is_exact = all(score <= _SHARE for score in scores) and not trials[0].fault
        return (trials[0].prepared, measures) if is_exact else None

    def checked(self, prepared: Prepared, options: PassOptions) -> Prepared:
        """The draft, or one without the rewrites that change the results."""
        trial, notes = self._tried(prepared), []
        strikes: Counter[LoweringId] = Counter()
        while trial.fault:
            if doubted := self._wrong_assumptions(trial, options):
                options = replace(options, refuted=options.refuted | doubted)
            elif (plain := self._tried_with(replace(options, most_rewrites=0))).fault:
                if plain.probe is None:
                    break  # a fault that is there without any rewrite is for the verdict to show
                self._probes.ignored.add(plain.probe)
                notes.append(f"even with nothing fused, in fp32, {plain.fault}")
            elif strikes.total() == _MOST_CULPRITS:
                return plain.prepared.noting(f"nothing was fused: in fp32, {trial.fault}")
            else:
                form, result = self._culprit(trial.prepared, options)
                strikes[form] += 1
                # A form that fails twice would probably fail in every layer.
                refused = {rewrite for rewrite in trial.prepared.rewrites if rewrite.form == form and strikes[form] > 1}
                others = f" and {len(refused) - 1} more" if len(refused) > 1 else ""
                notes.append(f"{form} was dropped for {result!r}{others}: in fp32, {trial.fault}")
                options = replace(options, refused=options.refused | refused | {Rewrite(form, result)})
            trial = self._tried_with(options)
        return trial.prepared.noting(*notes)

    def _wrong_assumptions(self, trial: Trial, options: PassOptions) -> frozenset[Assumption]:
        """Those that only a run can refute, if the fault goes with them."""
        doubted = frozenset(assumption for assumption in trial.prepared.record.assumes if assumption.needs_a_run)
        if doubted and self._tried_with(replace(options, refuted=options.refuted | doubted)).fault != trial.fault:
            return doubted
        return frozenset()

    def _culprit(self, prepared: Prepared, options: PassOptions) -> Rewrite:
        """The first rewrite with which the model goes wrong."""

        def fails(count: int) -> bool:
            return bool(self._tried_with(replace(options, most_rewrites=count)).fault)

        return prepared.rewrites[bisect_left(range(1, len(prepared.rewrites)), True, key=fails)]

    def _tried_with(self, options: PassOptions) -> Trial:
        return self._tried(prepare(self._original, options))

    def _tried(self, prepared: Prepared) -> Trial:
        samples, harness = self._reference.samples, self._reference.harness
        card = self._reference.scorecard(_TOLERANCE, ignoring_metric=True)
        try:
            with open_runner(
                emulated(prepared.view, Arithmetic()), harness.cpu, prepared.record.loss_scaling
            ) as runner:
                for index in range(len(samples)):
                    harness.progress("checking the fusions", index, len(samples))
                    if not card.add(index, runner.run(samples[index])) <= _SHARE:
                        return Trial(prepared, f"the results differ from the original's on {samples.labels[index]}")
                return self._probed(prepared, runner)
        except RunError as error:
            return Trial(prepared, f"the model does not load or run ({one_line(error)})")

    def _probed(self, prepared: Prepared, runner: Runner) -> Trial:
        assumes = prepared.record.assumes
        if found := self._probes.first_fault(runner, assumes):
            return Trial(prepared, found[1], found[0])
        record = replace(prepared.record, assumes=assumes | self._probes.concessions(runner, assumes))
        return Trial(replace(prepared, record=record))
