"""Refusing, before any long work, to write where nothing can be, or over what the run reads."""

from __future__ import annotations

from collections.abc import Iterable

from amp import files
from amp.errors import InputError
from amp.model.model import Model
from amp.options import Use, paths_in
from amp.report.writers import check_report_path
from amp.settings import Settings


def check_destinations(settings: Settings, models: Iterable[Model]) -> None:
    output, plan = settings.writing.output, settings.writing.save_plan
    written = [path for path in (output, plan, *settings.reporting.report) if path]
    if len({path.resolve() for path in written}) < len(written):
        raise InputError("the model, the plan and each report need a file of their own")
    protected = {path for model in models for path in model.files}
    for given in settings.given:
        for path in paths_in(given.value) if given.option.paths is Use.READ else ():
            protected.add(path)
            if path.is_dir():
                protected.update(sample for sample in path.rglob("*") if sample.suffix in (".npz", ".npy", ".pb"))
    for path in settings.reporting.report:
        check_report_path(path)
    for path in written:
        # A replay may bring its own plan up to date.
        files.check_writable(path, frozenset(protected - {settings.converting.plan if path is plan else None}))
