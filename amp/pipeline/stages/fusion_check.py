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
from amp.prepare.draft import Draft, PassOptions
from amp.prepare.passes import prepare
from amp.prepare.record import FormId, Rewrite
from amp.runtime.insides.opening import replaces_kernels
from amp.runtime.runner import Runner, emulated, open_runner
from amp.runtime.sessions import RunError
from amp.verification.reference import Reference

_TOLERANCE, _SHARE = 0.004, 0.25  # a quarter of that or of the user's tolerance; fp32 itself differs by about 1e-6
_MOST_CULPRITS = 10


class Trial(NamedTuple):
    """A draft, with what it has to assume after all, and what is wrong with it."""

    draft: Draft
    fault: str = ""
    probe: int | None = None
    """The probe that shows the fault, unless a sample does."""


class FusionCheck:
    def __init__(self, original: View, reference: Reference, probes: Probes) -> None:
        self._original, self._reference, self._probes = original, reference, probes

    def calibrated_if_exact(self, draft: Draft) -> tuple[Draft, Measures] | None:
        """Calibration runs the prepared model anyway, so it can spare the check a run. None: `checked` must decide."""
        if replaces_kernels(draft.view):
            return None
        reference, bench = self._reference, self._reference.bench
        card, scores, trials = reference.scorecard(_TOLERANCE, ignoring_metric=True), [], []
        try:
            measures = calibrate(
                draft.view,
                reference.samples,
                bench.cpu,
                bench.progress,
                draft.record.loss_scaling,
                inside=bench.target.arithmetic.inside,
                on_outputs=lambda index, outputs: scores.append(card.add(index, outputs)),
                afterwards=lambda runner: trials.append(self._probed(draft, runner)),
            )
        except InputError:
            return None
        is_exact = all(score <= _SHARE for score in scores) and not trials[0].fault
        return (trials[0].draft, measures) if is_exact else None

    def checked(self, draft: Draft, options: PassOptions) -> Draft:
        """The draft, or one without the rewrites that change the results."""
        trial, notes = self._tried(draft), []
        strikes: Counter[FormId] = Counter()
        while trial.fault:
            if doubted := self._wrong_assumptions(trial, options):
                options = replace(options, refuted=options.refuted | doubted)
            elif (plain := self._tried_with(replace(options, most_rewrites=0))).fault:
                if plain.probe is None:
                    break  # a fault that is there without any rewrite is for the verdict to show
                self._probes.ignored.add(plain.probe)
                notes.append(f"even with nothing fused, in fp32, {plain.fault}")
            elif strikes.total() == _MOST_CULPRITS:
                return plain.draft.noting(f"nothing was fused: in fp32, {trial.fault}")
            else:
                form, result = self._culprit(trial.draft, options)
                strikes[form] += 1
                # A form that fails twice would probably fail in every layer.
                refused = {rewrite for rewrite in trial.draft.rewrites if rewrite.form == form and strikes[form] > 1}
                others = f" and {len(refused) - 1} more" if len(refused) > 1 else ""
                notes.append(f"{form} was dropped for {result!r}{others}: in fp32, {trial.fault}")
                options = replace(options, refused=options.refused | refused | {Rewrite(form, result)})
            trial = self._tried_with(options)
        return trial.draft.noting(*notes)

    def _wrong_assumptions(self, trial: Trial, options: PassOptions) -> frozenset[Assumption]:
        """Those that only a run can refute, if the fault goes with them."""
        doubted = frozenset(assumption for assumption in trial.draft.record.assumes if assumption.needs_a_run)
        if doubted and self._tried_with(replace(options, refuted=options.refuted | doubted)).fault != trial.fault:
            return doubted
        return frozenset()

    def _culprit(self, draft: Draft, options: PassOptions) -> Rewrite:
        """The first rewrite with which the model goes wrong."""

        def fails(count: int) -> bool:
            return bool(self._tried_with(replace(options, most_rewrites=count)).fault)

        return draft.rewrites[bisect_left(range(1, len(draft.rewrites)), True, key=fails)]

    def _tried_with(self, options: PassOptions) -> Trial:
        return self._tried(prepare(self._original, options))

    def _tried(self, draft: Draft) -> Trial:
        samples, bench = self._reference.samples, self._reference.bench
        card = self._reference.scorecard(_TOLERANCE, ignoring_metric=True)
        try:
            with open_runner(emulated(draft.view, Arithmetic()), bench.cpu, draft.record.loss_scaling) as runner:
                for index in range(len(samples)):
                    bench.progress("checking the fusions", index, len(samples))
                    if not card.add(index, runner.run(samples[index])) <= _SHARE:
                        return Trial(draft, f"the results differ from the original's on {samples.labels[index]}")
                return self._probed(draft, runner)
        except RunError as error:
            return Trial(draft, f"the model does not load or run ({one_line(error)})")

    def _probed(self, draft: Draft, runner: Runner) -> Trial:
        assumes = draft.record.assumes
        if found := self._probes.first_fault(runner, assumes):
            return Trial(draft, found[1], found[0])
        record = replace(draft.record, assumes=assumes | self._probes.concessions(runner, assumes))
        return Trial(replace(draft, record=record))
