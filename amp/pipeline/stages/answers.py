"""Adding to a finished report what the runtimes themselves say of the result."""

from __future__ import annotations

from dataclasses import replace

from amp.choices import Verdict
from amp.graph.view import View
from amp.pipeline.reporting.gain import why_no_gain
from amp.pipeline.stages.builds import builder_of, built, lost_fusions
from amp.policy.targets import Target
from amp.report.report import Report
from amp.runtime.building import BUILDERS
from amp.runtime.engine import Engine
from amp.runtime.on_openvino import PRECISION_HINT
from amp.runtime.providers import OPENVINO
from amp.verification.findings import Verification
from amp.verification.reference import Reference

_TWIN_OF_OPENVINO = (
    f"the twin keeps fp32 nodes in fp32, which OpenVINO does only with {PRECISION_HINT}=f32; "
    "--provider openvino measures it with its 16-bit hint"
)


def with_answers(
    report: Report, original: View, converted: View, target: Target, reference: Reference | None
) -> Report:
    """Without a `reference`, nothing is to be checked, and no runtime is asked."""
    if reference is None or report.verification is None:
        return replace(report, no_gain=why_no_gain(report))
    found, builder = report.verification, builder_of(reference.bench)
    answer = built(converted, reference)
    losses = [lost_fusions(converted, reference)]
    if builder == "openvino" and found.provider is None:
        found = replace(found, blind_spots=(*found.blind_spots, _TWIN_OF_OPENVINO))
        report = replace(report, verification=found)
    if isinstance(answer, Engine):
        engine = replace(answer, ran=reference.bench.runtime.provider == OPENVINO)
        report = _with_engine(report, found, engine)
        if engine.is_native and engine.products and engine.fp32_products == engine.products:
            losses.append(f"{engine.builder} computes every product in fp32")
    elif answer:
        is_alike = isinstance(built(original, reference), str)
        report = _failed(report, found, answer + "; nor does it build the original" * is_alike)
    elif builder:
        note = f"whether it builds for {target.name} was not checked: that takes amp's extra {builder!r}"
        report = replace(report, notes=(*report.notes, f"{note}, which installs {BUILDERS[builder][0]}"))
    return replace(report, no_gain=why_no_gain(report, *filter(None, losses)))


def _failed(report: Report, found: Verification, fault: str) -> Report:
    found = replace(found, faults=(fault, *found.faults))
    return replace(report, verdict=Verdict.FAILED, problems=(fault, *report.problems), verification=found)


def _with_engine(report: Report, found: Verification, engine: Engine) -> Report:
    report = replace(report, engine=engine)
    if not engine.is_native:
        note = f"this processor only emulates {report.dtype}, so times and layers here say nothing of one that has it"
        report = replace(report, notes=(*report.notes, note))
    if not engine.ran:
        return report
    if found.problems and engine.fp32_products < engine.products and f"{PRECISION_HINT}=f32" not in engine.device:
        advice = f"OpenVINO narrows fp32 nodes too, unless it gets --provider-option {PRECISION_HINT}=f32"
        report = replace(report, advice=(*report.advice, advice))
    if report.census and report.census.work_share and engine.fp32_products == engine.products:
        found = replace(
            found, doubts=(*found.doubts, "OpenVINO ran the 16-bit products in fp32, which hides their error")
        )
        verdict = Verdict.FAILED if report.problems else Verdict.INCONCLUSIVE
        report = replace(report, verification=found, verdict=verdict)
    return report
