"""The pipeline: load, plan, rewrite, verify, save."""

from __future__ import annotations

from pathlib import Path
from typing import Unpack

from onnx import ModelProto

from amp.files import PathLike
from amp.model.formats import FP16
from amp.model.load import ModelSource
from amp.pipeline import options as keywords
from amp.pipeline.conversion import judge, replay_plan, search_plan, with_plans_settings
from amp.pipeline.evidence import Evidence
from amp.pipeline.gates import Gates
from amp.pipeline.inspection import inspection_report, low_format
from amp.pipeline.options import ConvertOptions, InspectOptions, VerifyOptions
from amp.pipeline.prepare import open_model
from amp.pipeline.reporting import conversion_report, verification_report
from amp.pipeline.result import Result, VerificationError, check_destinations, write_requested_reports
from amp.plan.planfile import read_plan
from amp.policy.targets import load_target
from amp.report.report import Report
from amp.rewrite.stamp import read_stamp
from amp.runtime.adapters import with_captured_casts_shielded
from amp.runtime.twin import make_twin
from amp.verification.verifier import Verifier


def convert(model: ModelSource, **given: Unpack[ConvertOptions]) -> Result:
    """Convert a model to mixed precision, and verify it. The keywords mirror the flags of `amp convert`.

    Raises `VerificationError`, with the result attached, if the verdict is "failed".
    """
    options = keywords.given(given, ConvertOptions)
    saved = read_plan(Path(options["plan"])) if "plan" in options else None
    options = with_plans_settings(options, saved)
    policy, gates = keywords.make_policy(options), Gates.of(options)
    original = open_model(model)
    check_destinations(options, [original.model])
    evidence = Evidence(original, options)

    conversion = replay_plan(original, saved, options) if saved else search_plan(original, policy, evidence, options)
    judged = judge(conversion, evidence, options)
    result = Result(conversion, conversion_report(original, conversion, judged, policy.target, gates, options))

    verdict = result.report.verdict
    if verdict != "failed" or options.get("keep_failed"):
        if "output" in options:
            evidence.bench.progress("writing", 0, None)
            result.save(options["output"])
        if "save_plan" in options:
            result.save_plan(options["save_plan"])
    write_requested_reports(result.report, options)
    if verdict == "failed" or (verdict == "inconclusive" and options.get("strict")):
        raise VerificationError(result)
    return result


def verify(original: ModelSource, converted: ModelSource, **given: Unpack[VerifyOptions]) -> Report:
    """Judge any tool's conversion. The keywords mirror the flags of `amp verify`; see `report.verdict`."""
    options = keywords.given(given, VerifyOptions)
    gates = Gates.of(options)
    before, after = open_model(original), open_model(converted)
    check_destinations(options, [before.model, after.model])
    reference = Evidence(before, options).for_verdict
    assert reference is not None
    form, stamp = low_format(after, before) or FP16, read_stamp(after.model)
    verifier = Verifier(reference, after, form, stamp.preparation.loss_scaling if stamp else None)
    outcome = verifier.run()
    judged = verifier.conclude(outcome.verification, trace=keywords.wants_trace(options)), outcome.measures
    report = verification_report(before, after, form, judged, reference.bench.target, gates)
    write_requested_reports(report, options)
    return report


def inspect(model: ModelSource, **given: Unpack[InspectOptions]) -> Report:
    """Precision by op type, Casts, bytes, and why each fp32 node is, or would stay, fp32."""
    options = keywords.given(given, InspectOptions)
    view = open_model(model)
    check_destinations(options, [view.model])
    report = inspection_report(view, options)
    write_requested_reports(report, options)
    return report


def twin(model: ModelSource, *, target: PathLike = "onnx") -> ModelProto:
    """An fp32 model that computes what `model` does in 16 bits. Run it with optimisation off."""
    return with_captured_casts_shielded(make_twin(open_model(model), load_target(target).arithmetic)).to_proto()
