"""The public functions. Their keywords mirror the flags, and are declared in `amp.settings`."""

from __future__ import annotations

from typing import Any

from onnx import ModelProto

from amp.choices import Verdict
from amp.files import PathLike
from amp.model.load import ModelSource
from amp.pipeline.convert import convert as run_convert
from amp.pipeline.inspect import inspect as run_inspect
from amp.pipeline.request import Request
from amp.pipeline.result import Result, VerificationError
from amp.pipeline.verify import verify as run_verify
from amp.policy.targets import load_target
from amp.prepare.inlining import open_model
from amp.report.report import Report
from amp.report.writers import write_reports
from amp.runtime.adapters import with_captured_casts_shielded
from amp.runtime.twin import make_twin
from amp.settings import Settings


def convert(model: ModelSource, **options: Any) -> Result:
    """Convert a model to mixed precision, and verify it. The keywords mirror the flags of `amp convert`.

    Raises `VerificationError`, with the result attached, if the verdict is "failed".
    """
    settings = Settings.from_keywords("convert", options)
    result = run_convert(model, Request(settings))
    verdict = _written(result.report, settings).verdict
    if verdict is Verdict.FAILED or (verdict is Verdict.INCONCLUSIVE and settings.gates.strict):
        raise VerificationError(result)
    return result


def verify(original: ModelSource, converted: ModelSource, **options: Any) -> Report:
    """Judge any tool's conversion. The keywords mirror the flags of `amp verify`; see `report.verdict`."""
    settings = Settings.from_keywords("verify", options)
    return _written(run_verify(original, converted, Request(settings)), settings)


def inspect(model: ModelSource, **options: Any) -> Report:
    """Precision by op type, Casts, bytes, and why each fp32 node is, or would stay, fp32."""
    settings = Settings.from_keywords("inspect", options)
    return _written(run_inspect(model, Request(settings)), settings)


def twin(model: ModelSource, *, target: PathLike = "onnx") -> ModelProto:
    """An fp32 model that computes what `model` does in 16 bits. Run it with optimisation off."""
    return with_captured_casts_shielded(make_twin(open_model(model), load_target(target).arithmetic)).to_proto()


def _written(report: Report, settings: Settings) -> Report:
    for path in settings.reporting.report:
        write_reports([report], path)
    return report
