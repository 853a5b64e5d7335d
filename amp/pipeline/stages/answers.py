"""Adding to a finished report what the runtimes themselves say of the result."""

from __future__ import annotations

from dataclasses import replace

from amp.graph.view import View
from amp.pipeline.reporting.gain import why_no_gain
from amp.policy.targets import Target
from amp.report.report import Report
from amp.verification.reference import Reference


def with_answers(
    report: Report, original: View, converted: View, target: Target, reference: Reference | None
) -> Report:
    return replace(report, no_gain=why_no_gain(report))
