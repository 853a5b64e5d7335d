"""Adding to a finished report what the runtimes themselves say of the result."""

from __future__ import annotations

from dataclasses import replace

from amp.choices import Verdict
from amp.graph.view import View
from amp.pipeline.reporting.gain import why_no_gain
from amp.pipeline.stages.builds import builder_of, built, lost_fusions
from amp.policy.targets import Target, load_target
from amp.report.report import Report
from amp.runtime.building import BUILDERS
from amp.runtime.engine import Engine
from amp.runtime.on_openvino import PRECISION_HINT
from amp.runtime.providers import OPENVINO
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
    # Another tool's model states nothing, and OpenVINO may be the provider under any target.
    set_up = load_target("openvino").assumes if builder == "openvino" else ()
    report = replace(report, assumes=tuple(dict.fromkeys((*report.assumes, *target.assumes, *set_up))))
    if isinstance(answer, Engine):
        engine = replace(answer, ran=reference.harness.runtime.provider == OPENVINO)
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
    if not engine.ran or f"{PRECISION_HINT}=f32" in engine.device:
        return report
    # The user's own hint narrows the fp32 nodes too, which only real 16-bit kernels can show.
    if report.problems:
        advice = f"with this {PRECISION_HINT}, OpenVINO narrows the fp32 nodes too; leave the option out"
        return replace(report, advice=(*report.advice, advice))
    if engine.fp32_products == engine.products:
        doubt = f"OpenVINO ran the products in fp32, which hides what this {PRECISION_HINT} does"
        found = replace(found, doubts=(*found.doubts, doubt))
        return replace(report, verification=found, verdict=Verdict.INCONCLUSIVE)
    return report
