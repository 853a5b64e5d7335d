"""Holding the fused model against the original, in fp32, and finding the rewrite that is to blame for a difference."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections import Counter
from dataclasses import replace

from amp.errors import InputError, one_line
from amp.graph.view import View
from amp.graph.work.costs import Measures
from amp.measure.calibrate import calibrate
from amp.policy.targets import Arithmetic
from amp.prepare.draft import Brief, Draft
from amp.prepare.passes import prepare
from amp.prepare.record import FormId
from amp.runtime.insides.opening import replaces_kernels
from amp.runtime.runner import emulated, open_runner
from amp.runtime.sessions import RunError
from amp.verification.reference import Reference

_log = logging.getLogger(__name__)

_TOLERANCE, _SHARE = 0.004, 0.25  # a quarter of that or of the user's tolerance; fp32 itself differs by about 1e-6
_MOST_CULPRITS = 6


def checked(original: View, draft: Draft, brief: Brief, reference: Reference) -> Draft:
    """The draft, or one without the rewrites that change the results on the samples."""
    fault = _fault(draft, reference)
    if fault and draft.assumes:
        brief = replace(brief, refuted=draft.assumes)
        draft = prepare(original, brief)
        fault = _fault(draft, reference)
    if not fault or _fault(prepare(original, replace(brief, most_rewrites=0)), reference):
        return draft  # a fault that is there without any rewrite is for the verdict to show

    notes = []
    failures: Counter[FormId] = Counter()
    while fault and failures.total() < _MOST_CULPRITS:
        form, result = _culprit(original, draft, brief, reference)
        failures[form] += 1
        # A form that fails twice would probably fail in every layer.
        dropped = {value for name, value in draft.rewrites if name == form and failures[form] > 1} | {result}
        others = f" and {len(dropped) - 1} more" if len(dropped) > 1 else ""
        notes.append(f"{form} was dropped for {result!r}{others}: in fp32, {fault}")
        brief = replace(brief, dropped=brief.dropped | dropped)
        draft = prepare(original, brief)
        fault = _fault(draft, reference)
    if fault:
        return prepare(original, replace(brief, most_rewrites=0)).noting(f"nothing was fused: in fp32, {fault}")
    return draft.noting(*notes)


def calibrated_if_exact(draft: Draft, reference: Reference) -> Measures | None:
    """Calibration runs the fused model anyway, so it can spare the check a run. None: `checked` must decide."""
    if replaces_kernels(draft.view):
        return None
    bench, card = reference.bench, reference.scorecard(_TOLERANCE, ignoring_metric=True)
    scores: list[float] = []
    try:
        measures = calibrate(
            draft.view,
            reference.samples,
            bench.cpu,
            bench.progress,
            draft.record.loss_scaling,
            inside=bench.target.arithmetic.inside,
            on_outputs=lambda index, outputs: scores.append(card.add(index, outputs)),
        )
    except InputError:
        return None
    return measures if all(score <= _SHARE for score in scores) else None


def _culprit(original: View, draft: Draft, brief: Brief, reference: Reference) -> tuple[FormId, str]:
    """The first rewrite with which the model goes wrong, by bisection."""

    def fails(count: int) -> bool:
        return bool(_fault(prepare(original, replace(brief, most_rewrites=count)), reference))

    return draft.rewrites[bisect_left(range(1, len(draft.rewrites)), True, key=fails)]


def _fault(draft: Draft, reference: Reference) -> str:
    """What is wrong with the draft; nothing if it gives the original's results."""
    samples, bench = reference.samples, reference.bench
    card = reference.scorecard(_TOLERANCE, ignoring_metric=True)
    try:
        with open_runner(emulated(draft.view, Arithmetic()), bench.cpu, draft.record.loss_scaling) as runner:
            for index in range(len(samples)):
                bench.progress("checking the fusions", index, len(samples))
                score = card.add(index, runner.run(samples[index]))
                if not score <= _SHARE:
                    _log.debug("with %d rewrites, %s scores %g", len(draft.rewrites), samples.labels[index], score)
                    return f"the results differ from the original's on {samples.labels[index]}"
    except RunError as error:
        return f"the model does not load or run ({one_line(error)})"
    return ""
