"""Refusing, before any long work, to write where nothing can be, or over what the run reads."""

from __future__ import annotations

import importlib.util
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from amp import files
from amp.errors import InputError
from amp.model.model import Model
from amp.model.replacing import NotOurs, check_outputs, is_plan
from amp.model.save import check_data_file
from amp.options import INLINE, Use, paths_in
from amp.report.writers import check_report_path
from amp.samples.files import files_of_samples
from amp.settings import Settings


def inputs_of(settings: Settings, models: Iterable[Model] = ()) -> set[Path]:
    """Every file that a run reads. The paths are absolute, since a `Result` may be saved from another folder."""
    read = {path for model in models for path in model.files}
    for given in settings.given:
        if given.option.paths is Use.READ:
            for path in paths_in(given.value):
                read.update(files_of_samples(path))
    read.update(_sources_of(settings.judging.metric))
    return {path.absolute() for path in read}


def outputs_of(settings: Settings) -> list[Path]:
    """The files of one model that a run writes, and whose names are known beforehand."""
    writing = settings.writing
    written = [writing.output, writing.save_plan]
    if writing.output and writing.data_file not in (None, INLINE):
        written.append(writing.output.parent / str(writing.data_file))
    return [path for path in written if path]


def check_destinations(settings: Settings, models: Iterable[Model]) -> None:
    writing, protected = settings.writing, inputs_of(settings, models)
    written = [*outputs_of(settings), *settings.reporting.report]
    if len(set(map(os.path.realpath, written))) < len(written):
        raise InputError("the model, its data, the plan and each report need a file of their own")
    for path in settings.reporting.report:
        check_report_path(path)
    for path in written:
        files.check_writable(path, but_the_plan(protected, settings) if path is writing.save_plan else protected)
    check_outputs(written, but_the_plan(protected, settings))
    if writing.save_plan:
        check_plan_file(writing.save_plan, but_the_plan(protected, settings))
    if writing.output and writing.data_file and writing.data_file != INLINE:
        check_data_file(writing.output, writing.data_file, protected)


def check_together(runs: Sequence[Settings], read: Iterable[Path]) -> set[Path]:
    """Refuse a command in which one model's run would write over what any of them reads or writes.

    `read` holds the files of its models, and its configuration. Returns all that the command reads.
    """
    protected = {path.absolute() for path in read}.union(*map(inputs_of, runs))
    reports = dict.fromkeys(path for settings in runs for path in settings.reporting.report)
    for path in reports:
        check_report_path(path)
    check_outputs(reports, protected)
    written = set(map(os.path.realpath, reports))
    for settings in runs:
        for path in outputs_of(settings):
            is_its_plan = path is settings.writing.save_plan
            if files.is_among(path, but_the_plan(protected, settings) if is_its_plan else protected):
                raise files.WouldOverwriteInput(path)
            if is_its_plan:
                check_plan_file(path, ())
            if os.path.realpath(path) in written:
                raise InputError(f"{path}: it would be written twice; give each model its own output and plan")
            written.add(os.path.realpath(path))
    for path in reports:
        files.check_writable(path)
    return protected


def check_plan_file(path: Path, protected: Collection[Path]) -> None:
    """A plan is JSON, and so is much else that lies beside a model."""
    files.check_replaceable(path, protected)
    if path.exists() and path.stat().st_size and not is_plan(path):
        raise NotOurs(path, "not a plan")


def but_the_plan(protected: Collection[Path], settings: Settings) -> set[Path]:
    """What a saved plan may not replace. A replay may bring its own plan up to date."""
    plan = settings.converting.plan
    return {path for path in protected if plan is None or path != plan.absolute()}


def _sources_of(metric: Callable[..., float] | str | None) -> list[Path]:
    """The file that defines a metric."""
    source = None
    with suppress(Exception):  # a package may raise anything on import, which is reported when the metric is needed
        if isinstance(metric, str):
            found = importlib.util.find_spec(metric.partition(":")[0].removesuffix(".py"))
            source = found.origin if found else None
        elif metric is not None:
            source = inspect.getfile(inspect.unwrap(getattr(metric, "func", metric)))
    return [Path(source)] if source else []
