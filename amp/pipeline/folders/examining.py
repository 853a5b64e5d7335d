"""`amp verify` and `amp inspect`, of one model or of a folder."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from amp import files
from amp.choices import Verdict
from amp.errors import InputError
from amp.model.outline import Outline
from amp.pipeline.destinations import check_together
from amp.pipeline.folders import hub
from amp.pipeline.folders.contents import contents_of
from amp.pipeline.folders.jobs import JUDGED_ALONE, Job, OwnSettings, jobs_for, unusable
from amp.pipeline.inspect import inspect
from amp.pipeline.request import Request
from amp.pipeline.verify import verify
from amp.report.report import Report
from amp.samples.axes import CannotMakeUp
from amp.settings import Progress, Settings


def examinations(
    paths: list[Path], settings: Settings, own: OwnSettings = lambda model, settings: settings
) -> list[Job]:
    """`paths` are what is inspected, or the original and its conversion."""
    folders = [path for path in paths if files.is_folder(path)]
    if not folders:
        check_together([settings], paths)  # reports are written even when a model cannot be read
        return [Job(paths[0], settings, converted=paths[1] if len(paths) > 1 else None)]
    if folders != paths:
        other = next(path for path in paths if path not in folders)
        raise InputError(f"{other}: {'not a' if other.exists() else 'no such'} folder; name two folders, or two models")
    found = [contents_of(folder, []) for folder in folders]
    contents, folder = found[0], folders[0]
    readable = [variant for variant in contents.variants if not variant.problem]
    if len(folders) == 1:
        models = sorted([*contents.models, *readable], key=lambda model: model.path)
    else:
        models = [*contents.models, *(model for model in readable if _is_converted_q4(model, folder, folders[1]))]
    if not models:
        raise InputError(f"{folder}: there is no {'fp32 ' * (len(folders) > 1)}.onnx model in this folder")
    jobs = jobs_for([(model, own(model.path, settings)) for model in models])
    if len(folders) > 1:
        jobs = [
            replace(job, converted=_conversion_of(job.model, folder, folders[1]), advice=JUDGED_ALONE) for job in jobs
        ]
    check_together([job.settings for job in jobs], [file for each in found for file in each.files])
    return jobs


def examine(job: Job, progress: Progress) -> Report:
    """Among several models, one that nobody has inputs for does not stop the others."""
    request = Request(job.settings.but(progress=progress))
    if job.converted is None:
        return job.completed(inspect(job.model, request))
    try:
        return job.completed(verify(job.model, job.converted, request))
    except CannotMakeUp as error:
        if not job.is_one_of_several:
            raise
        report = replace(unusable("verify", job.model, job.settings, ""), verdict=Verdict.INCONCLUSIVE, problems=())
        return job.with_note(f"it was not verified: {error}").completed(report)


def _conversion_of(model: Path, folder: Path, converted: Path) -> Path:
    """A name that says "converted" comes first, since a copy of the original may lie beside it."""
    name = model.relative_to(folder)
    endings = (".fp16.onnx", ".bf16.onnx", "_fp16.onnx", "_bf16.onnx", ".q8.onnx", ".q4.onnx")
    names = [hub.hub_path(name, dtype) for dtype in hub.SUFFIXES]
    names += [name.with_name(name.stem + ending) for ending in endings]
    return next((converted / other for other in names if (converted / other).exists()), converted / name)


def _is_converted_q4(model: Outline, folder: Path, converted: Path) -> bool:
    return hub.is_q4(model) and (converted / hub.hub_path(model.path.relative_to(folder))).exists()
