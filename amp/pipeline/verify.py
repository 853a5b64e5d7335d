"""Judging any tool's conversion against the original."""

from __future__ import annotations

from dataclasses import replace

from amp.graph.shapes.growth import check_max_shapes
from amp.graph.view import View
from amp.graph.work.bits import fewest_new_bits
from amp.graph.work.census import low_format
from amp.model.formats import FP16
from amp.model.load import ModelSource
from amp.pipeline.destinations import check_destinations
from amp.pipeline.references import References
from amp.pipeline.reporting.assembly import verification_report
from amp.pipeline.request import Request
from amp.pipeline.stages.answers import with_answers
from amp.pipeline.stages.probing import Probes
from amp.pipeline.stages.sizes import sized_verification
from amp.prepare.inlining import open_model
from amp.report.report import Report
from amp.rewrite.stamp import Stamp, read_stamp, stated_target
from amp.runtime.runner import emulated, open_runner
from amp.verification.reference import Reference
from amp.verification.verifier import Outcome, Verifier

_ON_PROBES = 4
"""Times the tolerance. A probe is no real input, so it shows only a fault that rounding does not explain."""


def verify(original: ModelSource, converted: ModelSource, request: Request) -> Report:
    before, after = open_model(original), open_model(converted)
    if request.settings.running.target is None:
        request = Request(request.settings.but(target=stated_target(after.model)))
    with request.staging:
        return _verified(before, after, request)


def _verified(before: View, after: View, request: Request) -> Report:
    check_destinations(request.settings, [before.model, after.model])
    max_shapes = dict(request.settings.judging.max_shape)
    check_max_shapes(before, max_shapes)
    fmt, stamp = low_format(after, before) or FP16, read_stamp(after.model)
    bits = fewest_new_bits(after, before)
    if bits and stamp and stamp.bits:  # amp's own file is judged as its conversion was
        bits = stamp.bits
    references = References(before, request, stamp.preparation.padding if stamp else None, bits)
    reference = references.for_verdict
    assert reference is not None
    verifier = Verifier(reference, after, fmt, stamp.preparation.loss_scaling if stamp else None)
    outcome = verifier.conclude(verifier.run(), trace=request.wants_trace)
    outcome = _probed(outcome, after, reference, stamp)
    outcome = sized_verification(outcome, after, reference, max_shapes)
    report = verification_report(before, after, fmt, outcome, request)
    report = replace(report, notes=(*references.unread, *report.notes))
    return with_answers(report, before, after, request.target, reference)


def _probed(outcome: Outcome, converted: View, reference: Reference, stamp: Stamp | None) -> Outcome:
    """Another tool may have changed the graph in a way that only other sizes, masks or ids show."""
    found, harness, expected = outcome.verification, reference.harness, reference.outputs
    limits = {
        check.name: _ON_PROBES * check.tolerance
        for check in found.outputs
        if check.tolerance and expected.floats[check.name] and check.name not in expected.guide.selection.outputs
    }
    if found.problems or not limits or (stamp and stamp.preparation.loss_scaling):
        return outcome
    assumes = stamp.preparation.assumes if stamp else frozenset()
    probes = Probes(reference, assumes, harness.padding, limits)
    if not probes.labels:
        return outcome
    with open_runner(emulated(converted, harness.arithmetic), harness.cpu) as runner:
        fault = probes.first_fault(runner, assumes)
    return replace(outcome, verification=replace(found, faults=(fault[1],))) if fault else outcome
