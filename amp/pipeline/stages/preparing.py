"""Preparing a model, with what only a run on the samples can tell."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from amp.choices import Level, Origin
from amp.graph.assumptions import Assumption
from amp.graph.view import View
from amp.graph.work.costs import Measures
from amp.measure.calibrate import calibrate
from amp.pipeline.stages.fusion_check import FusionCheck
from amp.pipeline.stages.probing import Probes
from amp.plan.stream_shifts import stream_shifts
from amp.prepare.passes import prepare
from amp.prepare.prepared import PassOptions, Prepared
from amp.prepare.streams import scale_streams
from amp.samples.padding import check_padding
from amp.samples.samples import Samples
from amp.verification.reference import Harness, Reference


def prepare_and_calibrate(
    original: View, options: PassOptions, samples: Samples | None, reference: Reference | None, harness: Harness
) -> tuple[Prepared, Measures]:
    """Fuse, check the fusions, calibrate, and scale the residual streams that turn out too large."""
    measures = None
    if samples and samples.origin is not Origin.MADE_UP:
        check_padding(original, samples, options.preparing.padding)
    original, options, prepared = _without_contradictions(original, options, samples)
    if prepared.rewrites and samples:
        reference = reference or Reference(original, samples, harness)
        check = FusionCheck(original, reference, Probes(reference, prepared.record.assumes, options.preparing.padding))
        prepared, measures = check.calibrated_if_exact(prepared) or (check.checked(prepared, options), None)
    elif prepared.rewrites:
        prepared = prepared.noting("the fusions were not checked against the original, since there are no samples")
    if options.policy.level is Level.WEIGHTS or not samples:
        return prepared, Measures()

    inside = harness.target.arithmetic.inside
    if measures is None:
        measures = calibrate(
            prepared.view, samples, harness.cpu, harness.progress, prepared.record.loss_scaling, inside=inside
        )
    if options.recorded or prepared.record.loss_scaling or not options.preparing.fuse:
        return prepared, measures
    shifts = stream_shifts(prepared.view, measures, options.policy.fmt)
    if not shifts:
        return prepared, measures
    prepared = scale_streams(prepared, replace(options, stream_shifts=shifts))
    return prepared, calibrate(prepared.view, samples, harness.cpu, harness.progress, inside=inside)


def _without_contradictions(
    original: View, options: PassOptions, samples: Samples | None
) -> tuple[View, PassOptions, Prepared]:
    """The first draft that assumes nothing against the samples. Without one assumption, it may make another."""
    while True:
        if options.refuted != original.model.refuted:
            original = View(replace(original.model, refuted=options.refuted))
        prepared = prepare(original, options)
        contradicted = _contradicted(prepared.record.assumes, samples) - options.refuted if samples else None
        if not contradicted:
            return original, options, prepared
        options = replace(options, refuted=options.refuted | contradicted)


def _contradicted(assumptions: Iterable[Assumption], samples: Samples) -> frozenset[Assumption]:
    found: set[Assumption] = set()
    for index in range(len(samples)) if assumptions else ():
        sample = samples[index]
        found.update(assumption for assumption in assumptions if not assumption.holds(sample))
    return frozenset(found)
