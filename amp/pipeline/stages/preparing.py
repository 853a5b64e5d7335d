"""Preparing a model, with what only a run on the samples can tell."""

from __future__ import annotations

from dataclasses import replace

from amp.choices import Level
from amp.graph.view import View
from amp.graph.work.costs import Measures
from amp.measure.calibrate import calibrate
from amp.pipeline.stages.fusion_check import calibrated_if_exact, checked
from amp.plan.stream_shifts import stream_shifts
from amp.prepare.draft import Brief, Draft
from amp.prepare.passes import prepare
from amp.prepare.streams import scale_streams
from amp.samples.samples import Samples
from amp.verification.reference import Bench, Reference


def prepared(
    original: View, brief: Brief, samples: Samples | None, reference: Reference | None, bench: Bench
) -> tuple[Draft, Measures]:
    """Fuse, check the fusions, calibrate, and scale the residual streams that turn out too large."""
    draft, measures = prepare(original, brief), None
    if draft.rewrites and not brief.recorded:
        if samples:
            reference = reference or Reference(original, samples, bench)
            measures = calibrated_if_exact(draft, reference)
            if measures is None:
                draft = checked(original, draft, brief, reference)
        else:
            draft = draft.noting("the fusions were not checked against the original, since there are no samples")
    if brief.policy.level is Level.WEIGHTS or not samples:
        return draft, Measures()

    inside = bench.target.arithmetic.inside
    if measures is None:
        measures = calibrate(draft.view, samples, bench.cpu, bench.progress, draft.record.loss_scaling, inside=inside)
    if brief.recorded or draft.record.loss_scaling or not brief.preparing.fuse:
        return draft, measures
    shifts = stream_shifts(draft.view, measures, brief.policy.fmt)
    if not shifts:
        return draft, measures
    draft = scale_streams(draft, replace(brief, stream_shifts=shifts))
    return draft, calibrate(draft.view, samples, bench.cpu, bench.progress, inside=inside)
