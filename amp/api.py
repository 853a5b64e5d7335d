"""The public functions. Their keywords mirror the flags, and are declared in `amp.settings`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from amp import files
from amp.choices import Verdict
from amp.errors import InputError
from amp.files import PathLike
from amp.model.load import ModelSource
from amp.pipeline.convert import convert as run_convert
from amp.pipeline.destinations import check_together
from amp.pipeline.folders.bundle import of_folder, placed_alone
from amp.pipeline.folders.jobs import run_job
from amp.pipeline.folders.staging import convert_bundle
from amp.pipeline.inspect import inspect as run_inspect
from amp.pipeline.request import Request
from amp.pipeline.result import FolderResult, Result, VerificationError
from amp.pipeline.verify import verify as run_verify
from amp.policy.targets import load_target
from amp.prepare.inlining import open_model
from amp.report.report import Report
from amp.report.writers import write_reports
from amp.runtime.adapters import with_captured_casts_shielded
from amp.runtime.twin import make_twin
from amp.settings import Settings


def convert(model: ModelSource, **options: Any) -> Result:
    """Convert a model, or a folder of them, to mixed precision, and verify it.

    The keywords mirror the flags of `amp convert`. Raises `VerificationError`, with the result attached, if
    the verdict is "failed".
    """
    settings = Settings.from_keywords("convert", options)
    if isinstance(model, str | os.PathLike) and files.is_folder(model):
        result = _converted_folder(Path(model), settings)
    else:
        result = _converted_model(model, settings)
    for path in settings.reporting.report:
        write_reports(result.reports, path)
    verdict = result.report.verdict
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


def _converted_model(model: ModelSource, settings: Settings) -> Result:
    path = Path(model if isinstance(model, str | os.PathLike) else "model.onnx")
    job = placed_alone(path, settings, by_default=False)
    result = run_convert(model, Request(job.settings))
    result.report = replace(result.report, notes=(*job.notes, *result.report.notes))
    return result


def _converted_folder(folder: Path, settings: Settings) -> Result:
    data = (*settings.running.data, *settings.converting.eval_data)
    if any(isinstance(source, Iterator) for source in data):
        raise InputError("each model of a folder reads the samples, so pass a path or a list, and not an iterator")
    bundle = of_folder(folder, settings)
    check_together([job.settings for job in bundle.jobs], bundle.inputs)
    return FolderResult(convert_bundle(bundle, lambda job: run_job(job, settings.running.progress)))


def _written(report: Report, settings: Settings) -> Report:
    for path in settings.reporting.report:
        write_reports([report], path)
    return report
