"""Converting a bundle so that its folder appears whole, or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from amp import files
from amp.choices import FileLayout
from amp.errors import InputError
from amp.model.replacing import NotOurs, contains, is_converted_model, replacing
from amp.model.save import is_data_of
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
    models = [_output_of(job) for job in bundle.jobs]
    for path in (*models, *destinations_of(bundle)):
        files.check_replaceable(path, protected)
        if os.path.realpath(path) in reports:
            raise InputError(f"{path}: it would be written twice; give the report another name")
    sources = {output / name: source for name, source in bundle.copies.items()}
    if _config_to_update(bundle):
        hub.read_config(sources.pop(output / hub.CONFIG))
    if output.is_dir():
        with files.writing(output), files.locked(output):  # another run may be half way through replacing them
            _check_none_is_the_users(models, sources)


def _check_none_is_the_users(models: list[Path], others: Mapping[Path, Path]) -> None:
    """The user has named the folder, and not these files. `others` has the file that would replace each.

    A model's metadata has the digests of the files that were copied with it, so an edit to one of those shows.
    """
    earlier = [model for model in models if model.exists()]
    for model in earlier:
        if not is_converted_model(model):
            raise NotOurs(model, "not a model that amp has written")
    for path, new in others.items():
        if not path.exists() or any(is_data_of(model, path) for model in models):
            continue
        digest = files.digest(path)
        if digest != files.digest(new) and not any(contains(model, digest.encode()) for model in earlier):
            raise NotOurs(path, "not as amp has written it")


def _config_to_update(bundle: Bundle) -> bool:
    is_hub = any(job.settings.writing.layout is FileLayout.HUB for job in bundle.jobs)
    return is_hub and Path(hub.CONFIG) in bundle.copies


@contextmanager
def _stage_for(output: Path) -> Iterator[Path]:
    """A folder on the output's file system, whose path is the output's but for one hidden part."""
    exists = output.is_dir()
    hidden = (output if exists else output.parent) / files.temporary_name()
    stage = hidden if exists else hidden / output.name
    try:
        with files.writing(output):
            stage.mkdir(parents=True)
        yield stage
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _copy_companions(bundle: Bundle, stage: Path, models: list[Path]) -> None:
    for name, source in bundle.copies.items():
        if (stage / name).exists():
            raise InputError(f"{source}: a converted model's data file has the same name")
        with files.reading(source), source.open("rb"), files.writing(stage / name):  # each error names its own file
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, stage / name)
    if _config_to_update(bundle):
        files.write(stage / hub.CONFIG, hub.updated_config(bundle.copies[Path(hub.CONFIG)], models))
    if digests := " ".join(files.digest(stage / name) for name in bundle.copies):
        entry = ModelProto(metadata_props=[{"key": "amp.copies", "value": digests}]).SerializeToString()
        for model in models:
            with files.writing(model), model.open("ab") as file:
                file.write(entry)  # protobuf merges messages that follow each other


def _publish(stage: Path, output: Path, models: list[Path], protected: set[Path]) -> None:
    """A new folder appears in one step. In one that exists, only the files of an earlier result are replaced."""
    others = sorted(path for path in stage.rglob("*") if path.is_file() and path not in models)
    moves = [(draft, output / draft.relative_to(stage)) for draft in (*others, *models)]
    with suppress(OSError):  # another run may have made it since
        if not output.exists():
            stage.rename(output)
            return
    replaced = [path for _, path in moves]
    with files.writing(output), replacing(replaced, protected, data_files=replaced[: len(others)]):
        _check_none_is_the_users(replaced[len(others) :], {path: draft for draft, path in moves[: len(others)]})
        files.replace_together(moves)
