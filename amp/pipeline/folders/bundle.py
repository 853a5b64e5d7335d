"""Several models that go into one folder: which they are, what each is called, and what goes with them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from amp import files
from amp.choices import FileLayout
from amp.errors import InputError
from amp.model.outline import Outline, outline
from amp.options import INLINE, Use, paths_in
from amp.pipeline.folders import hub
from amp.pipeline.folders.contents import Contents, check_copyable, contents_of, is_earlier_output
from amp.pipeline.folders.jobs import Job, jobs_for
from amp.pipeline.request import Request
from amp.samples.recordings import assign, recordings_in
from amp.settings import Settings

OwnSettings = Callable[[Path, Settings], Settings]
"""Lays what is configured for one model over the settings of its folder."""

_NAMED_AT_MOST = 12


@dataclass(frozen=True)
class Bundle:
    jobs: list[Job]
    output: Path | None
    """The folder that the jobs' outputs lie in, if anything is written."""
    inputs: list[Path]
    copies: dict[Path, Path] = field(default_factory=dict)
    """By the path that each gets in the output folder."""
    notes: tuple[str, ...] = ()


def of_folder(folder: Path, settings: Settings, own: OwnSettings = lambda model, settings: settings) -> Bundle:
    output = settings.writing.output
    if output and files.is_among(output, [folder]):
        raise files.WouldOverwriteInput(output)
    contents = contents_of(folder, _not_part_of_the_models(settings))
    for model in contents.models:
        if model.problem:
            raise InputError(model.problem)
    members = []
    for model in contents.models:
        members.append((model, own(model.path, _with_own_plans(settings, model.path.relative_to(folder)))))
    jobs = jobs_for(members, [variant.path for variant in contents.variants])
    needed = _needed_variants(contents, settings)
    copied = [*contents.companions, *(file for variant in needed for file in variant.files)]
    for path in copied:
        check_copyable(path, folder, contents.models[0].path)
    copies = {path.relative_to(folder): path for path in copied}
    names = [model.path.relative_to(folder) for model in contents.models]
    jobs = _placed(jobs, contents.models, names, output, copies)
    return Bundle(jobs, output, contents.files, copies, _notes(folder, contents, needed))


def of_models(models: Sequence[tuple[Path, Settings]], output: Path) -> Bundle:
    outlines = [outline(path) for path, _ in models]
    names = [Path(path.name) for path, _ in models]
    members = []
    for model, name, (_, settings) in zip(outlines, names, models, strict=True):
        members.append((model, _with_own_plans(settings, name)))
    jobs = _placed(jobs_for(members), outlines, names, output, {})
    return Bundle(jobs, output, [file for model in outlines for file in model.files])


def placed_alone(model: Path, settings: Settings, *, by_default: bool) -> Job:
    """A model that is written on its own. With `by_default`, it is written though no output is named."""
    output, job = settings.writing.output, Job(model, settings)
    if output is None and not by_default:
        return job
    if settings.writing.layout is FileLayout.SAME:
        return job.with_settings(output=output or model.parent / f"{model.stem}.{Request(settings).dtype}.onnx")
    if output is None or output.suffix != ".onnx":
        output = output / hub.hub_path(Path(model.name)) if output else hub.hub_path(model.absolute())
    job = Job(model, hub.with_hub_names(settings, output))
    return job if settings.writing.data_file == INLINE else job.with_note(hub.advice_without_config(output))


def default_output(folder: Path, settings: Settings) -> Path:
    named = folder if folder.name not in ("", "..") else folder.resolve()
    return named.parent / f"{named.name}.{settings.op_lists.dtype or 'fp16'}"


def _not_part_of_the_models(settings: Settings) -> list[Path]:
    """The samples, which hold the user's data and must never be copied, and what an earlier run has written."""
    paths = [*paths_in(settings.running.data), *paths_in(settings.converting.eval_data)]
    paths += paths_in(settings.converting.plan)
    for given in settings.given:
        if given.option.paths is Use.WRITTEN:
            paths += filter(is_earlier_output, paths_in(given.value))
    return paths


def _with_own_plans(settings: Settings, name: Path) -> Settings:
    """For several models, --plan and --save-plan name a folder with a plan for each."""
    own = {}
    for option in ("plan", "save_plan"):
        folder = settings.values.get(option)
        if folder and folder.suffix == ".json":
            raise InputError(f"{folder}: each model has a plan of its own, so name a folder for them")
        if folder:
            own[option] = folder / name.with_suffix(".json")
    return settings.but(**own)


def _needed_variants(contents: Contents, settings: Settings) -> list[Outline]:
    """The variants that the application was recorded running, so that it would not work without them."""
    if settings.writing.layout is FileLayout.HUB:
        return []
    paths = [model.path for model in (*contents.variants, *contents.models)]
    recordings = [recording for source in settings.running.data for recording in recordings_in(source)]
    needed = [variant for variant, own in zip(contents.variants, assign(recordings, paths), strict=False) if own]
    for variant in needed:
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in variant.data_names):
            raise InputError(f"{variant.path}: its external data lies outside the model's folder")
    return needed


def _placed(
    jobs: list[Job], models: Sequence[Outline], names: list[Path], output: Path | None, copies: dict[Path, Path]
) -> list[Job]:
    """The jobs, each with the path of its model and the name of its data file."""
    if output is None:
        return jobs
    placed, taken = [], set(copies)
    for job, model, name in zip(jobs, models, names, strict=True):
        writing = job.settings.writing
        if writing.data_file not in (None, INLINE) and len(jobs) > 1:
            raise InputError(f"--data-file {writing.data_file}: each model needs a data file of its own")
        data_files = {name.parent / data_name for data_name in model.data_names}
        if writing.layout is FileLayout.HUB:
            name = hub.hub_path(name)
            job = Job(job.model, hub.with_hub_names(job.settings, output / name), job.notes, is_one_of_several=True)
            if writing.data_file != INLINE and Path(hub.CONFIG) not in copies:
                job = job.with_note(hub.advice_without_config(name))
        elif data_files & taken and not writing.data_file:
            job = job.with_settings(output=output / name, data_file=f"{name.name}_data")
            job = job.with_note(f"it shared a data file with another model, and now has its own, {name.name}_data")
        else:
            job = job.with_settings(output=output / name, keep_data_names=True)
            taken |= data_files
        if name in taken:
            raise InputError(f"{output / name}: it would be written twice; convert {job.model} on its own")
        taken.add(name)
        placed.append(job)
    return placed


def _notes(folder: Path, contents: Contents, needed: list[Outline]) -> tuple[str, ...]:
    def described(variant: Outline) -> str:
        return f"{os.path.relpath(variant.path, folder)} ({variant.variant or 'not fetched'})"

    groups = {
        "skipped": [described(variant) for variant in contents.variants if variant not in needed],
        "copied as it is, since the application runs it": [described(variant) for variant in needed],
        "left out, as weights for other runtimes": [os.path.relpath(path, folder) for path in contents.other_weights],
    }
    notes = []
    for what, names in groups.items():
        more = f", and {len(names) - _NAMED_AT_MOST} more" if len(names) > _NAMED_AT_MOST else ""
        if names:
            notes.append(f"{what}: {', '.join(names[:_NAMED_AT_MOST])}{more}")
    return tuple(notes)
