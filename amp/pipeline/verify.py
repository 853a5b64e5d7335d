"""Judging any tool's conversion against the original."""

from __future__ import annotations

from amp.graph.shapes.growth import check_max_shapes
from amp.graph.view import View
from amp.graph.work.census import low_format
from amp.model.formats import FP16
from amp.model.load import ModelSource
from amp.pipeline.destinations import check_destinations
from amp.pipeline.references import References
from amp.pipeline.reporting.assembly import verification_report
from amp.pipeline.request import Request
from amp.pipeline.stages.answers import with_answers
from amp.pipeline.stages.sizes import sized_verification
from amp.prepare.inlining import open_model
from amp.report.report import Report
from amp.rewrite.stamp import read_stamp
from amp.verification.verifier import Verifier


def verify(original: ModelSource, converted: ModelSource, request: Request) -> Report:
    with request.staging:
        return _verified(open_model(original), open_model(converted), request)


def _verified(before: View, after: View, request: Request) -> Report:
    check_destinations(request.settings, [before.model, after.model])
    max_shapes = dict(request.settings.judging.max_shape)
    check_max_shapes(before, max_shapes)
    fmt, stamp = low_format(after, before) or FP16, read_stamp(after.model)
    reference = References(before, request, stamp.preparation.padding if stamp else None).for_verdict
    assert reference is not None
    verifier = Verifier(reference, after, fmt, stamp.preparation.loss_scaling if stamp else None)
    outcome = verifier.conclude(verifier.run(), trace=request.wants_trace)
    outcome = sized_verification(outcome, after, reference, max_shapes)
    report = verification_report(before, after, fmt, outcome, request)
    return with_answers(report, before, after, request.target, reference)
