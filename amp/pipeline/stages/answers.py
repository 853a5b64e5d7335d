"""Adding to a finished report what the runtimes themselves say of the result."""

from __future__ import annotations

from dataclasses import replace

from amp.choices import Verdict
from amp.graph.view import View
from amp.pipeline.reporting.gain import why_no_gain
from amp.pipeline.stages.builds import builder_of, built, lost_fusions
from amp.policy.targets import Target, load_target, shipped_targets
from amp.report.report import Report
from amp.runtime.backends.base import Description
from amp.verification.findings import Verification
from amp.verification.reference import Reference


def with_answers(
    report: Report, original: View, converted: View, target: Target, reference: Reference | None
) -> Report:
    """Without a `reference`, nothing is to be checked, and no runtime is asked."""
    if reference is None or report.verification is None:
        return replace(report, no_gain=why_no_gain(report))
    found, builder = report.verification, builder_of(reference.harness)
    answer = built(converted, reference)
    losses = [lost_fusions(converted, reference)]
    # Another tool's model states nothing of the set-up, and the provider may be another runtime than the target's.
    set_up = load_target(builder.name).assumes if builder and builder.name in shipped_targets() else ()
    report = replace(report, assumes=tuple(dict.fromkeys((*report.assumes, *target.assumes, *set_up))))
    if isinstance(answer, Description):
        report = _with_description(report, found, answer, ran=reference.harness.runtime.backend is builder)
        if (engine := answer.engine) and engine.is_native and 0 < engine.products == engine.fp32_products:
            losses.append(f"{engine.builder} computes every matmul in fp32")
    elif answer:
        is_alike = isinstance(built(original, reference), str)
        report = _failed(report, found, answer + "; nor does it build the original" * is_alike)
    elif builder:
        note = f"whether it builds for {target.name} was not checked: that takes amp's extra {builder.name!r}"
        report = replace(report, notes=(*report.notes, f"{note}, which installs {builder.title}"))
    return replace(report, no_gain=why_no_gain(report, *filter(None, losses)))


def _failed(report: Report, found: Verification, fault: str) -> Report:
    found = replace(found, faults=(fault, *found.faults))
    return replace(report, verdict=Verdict.FAILED, problems=(fault, *report.problems), verification=found)


def _with_description(report: Report, found: Verification, made: Description, *, ran: bool) -> Report:
    report = replace(report, engine=made.engine and replace(made.engine, ran=ran))
    if made.engine and not made.engine.is_native:
        note = f"this processor only emulates {report.dtype}, so times and layers here say nothing of one that has it"
        report = replace(report, notes=(*report.notes, note))
    if made.advice and report.problems:
        return replace(report, advice=(*report.advice, made.advice))
    if made.caveat and not report.problems:
        found = replace(found, doubts=(*found.doubts, made.caveat))
        return replace(report, verification=found, verdict=Verdict.INCONCLUSIVE)
    return report
