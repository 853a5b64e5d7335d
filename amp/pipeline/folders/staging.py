"""Converting a bundle so that its folder appears whole, or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from amp import files
from amp.choices import FileLayout
from amp.errors import InputError
from amp.model.save import check_unshared
from amp.pipeline.destinations import inputs_of
from amp.pipeline.folders import hub
from amp.pipeline.folders.bundle import Bundle
from amp.pipeline.folders.jobs import Job
from amp.report.report import Report


def convert_bundle(bundle: Bundle, run: Callable[[Job], Report]) -> list[Report]:
    """`run` converts one model, here into a hidden folder. That takes the output's place if no model fails."""
    output = bundle.output
    if output is None:
        return _with_notes(bundle, [run(job) for job in bundle.jobs])
    protected = {*bundle.inputs, *(path for job in bundle.jobs for path in inputs_of(job.settings))}
    _check(bundle, output, protected)
    with _stage_for(output) as stage:
        drafts = [stage / _output_of(job).relative_to(output) for job in bundle.jobs]
        reports = [run(job.with_settings(output=draft)) for job, draft in zip(bundle.jobs, drafts, strict=True)]
        if not all(report.output for report in reports):
            return _with_notes(bundle, [_unwritten(report, output) for report in reports])
        _copy_companions(bundle, stage, drafts)
        _publish(stage, output, drafts, protected)
    placed = [replace(report, output=str(_output_of(job))) for job, report in zip(bundle.jobs, reports, strict=True)]
    return _with_notes(bundle, placed)


def destinations_of(bundle: Bundle) -> list[Path]:
    """The files that the bundle writes, beside its models and their data."""
    return [bundle.output / name for name in bundle.copies] if bundle.output else []


def _output_of(job: Job) -> Path:
    assert job.settings.writing.output is not None
    return job.settings.writing.output


def _with_notes(bundle: Bundle, reports: list[Report]) -> list[Report]:
    """What concerns the whole folder is said once, with the first model."""
    first, *others = reports
    return [replace(first, notes=(*bundle.notes, *first.notes)), *others]


def _unwritten(report: Report, output: Path) -> Report:
    if not report.output:
        return report
    return replace(report, output=None, notes=(f"{output} was not written, as another model failed", *report.notes))


def _check(bundle: Bundle, output: Path, protected: set[Path]) -> None:
    with files.writing(output):
        if output.exists() and not output.is_dir():
            raise InputError(f"{output}: cannot write: it is a file, and a folder is needed")
    reports = {os.path.realpath(path) for job in bundle.jobs for path in job.settings.reporting.report}
    for path in (*map(_output_of, bundle.jobs), *destinations_of(bundle)):
        files.check_replaceable(path, protected)
        if os.path.realpath(path) in reports:
            raise InputError(f"{path}: it would be written twice; give the report another name")
    if _config_to_update(bundle):
        hub.read_config(bundle.copies[Path(hub.CONFIG)])


def _config_to_update(bundle: Bundle) -> bool:
    is_hub = any(job.settings.writing.layout is FileLayout.HUB for job in bundle.jobs)
    return is_hub and Path(hub.CONFIG) in bundle.copies


@contextmanager
def _stage_for(output: Path) -> Iterator[Path]:
    """A hidden folder on the output's file system."""
    stage = (output if output.is_dir() else output.parent) / files.temporary_name()
    try:
        with files.writing(output):
            stage.mkdir(parents=True)
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _copy_companions(bundle: Bundle, stage: Path, models: list[Path]) -> None:
    for name, source in bundle.copies.items():
        try:
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            if (stage / name).exists():
                raise InputError(f"{source}: a converted model's data file has the same name")
            shutil.copyfile(source, stage / name)
        except OSError as error:
            raise InputError(f"{source}: cannot be copied: {error.strerror}") from error
    if _config_to_update(bundle):
        files.write(stage / hub.CONFIG, hub.updated_config(bundle.copies[Path(hub.CONFIG)], models))


def _publish(stage: Path, output: Path, models: list[Path], protected: set[Path]) -> None:
    """A new folder appears in one step. In one that exists, only files of the same names are replaced."""
    with suppress(OSError):  # another run may have made it since
        if not output.exists():
            stage.rename(output)
            return
    others = sorted(path for path in stage.rglob("*") if path.is_file() and path not in models)
    moves = [(draft, output / draft.relative_to(stage)) for draft in (*others, *models)]
    replaced = [path for _, path in moves]
    for path in replaced:
        files.check_replaceable(path, protected)
        check_unshared(path, replaced)
    with files.writing(output), ExitStack() as locks:
        for folder in sorted({path.parent.resolve() for path in replaced}):
            folder.mkdir(parents=True, exist_ok=True)
            locks.enter_context(files.locked(folder))
        files.replace_together(moves)
