"""Several models that go into one folder: which they are, what each is called, and what goes with them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from amp import files
from amp.choices import FileLayout
from amp.errors import InputError
from amp.model.outline import Outline, outline
from amp.model.replacing import NotOurs, is_converted_model, is_plan
from amp.options import INLINE, paths_in
from amp.pipeline.folders import hub
from amp.pipeline.folders.contents import Contents, check_copyable, contents_of, is_earlier_output
from amp.pipeline.folders.jobs import JUDGED_ALONE, Job, OwnSettings, jobs_for
from amp.pipeline.request import Request
from amp.samples.files import samples_in
from amp.samples.recordings import recordings_in, recordings_of
from amp.settings import Settings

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
    contents = contents_of(folder, _written_earlier(settings))
    if settings.writing.layout is FileLayout.HUB and not settings.converting.bits:
        contents.models += filter(hub.is_q4, contents.variants)
        contents.variants = [variant for variant in contents.variants if variant not in contents.models]
    if not contents.models:
        only = f", only {len(contents.variants)} that are 16-bit or quantised" if contents.variants else ""
        raise InputError(f"{folder}: there is no fp32 .onnx model in this folder{only}")
    names = [model.path.relative_to(folder) for model in contents.models]
    own_settings = [own(folder / name, _with_own_plans(settings, name)) for name in names]
    jobs = jobs_for(list(zip(contents.models, own_settings, strict=True)))
    _set_samples_aside(contents, [*own_settings, *(job.settings for job in jobs)], folder)
    needed = _needed_variants(contents, settings)
    copied = [*contents.companions, *(file for variant in needed for file in variant.files)]
    for path in copied:
        check_copyable(path, folder, contents.models[0].path)
    copies = {path.relative_to(folder): path for path in copied}
    advice = JUDGED_ALONE if len(jobs) > 1 else ()
    jobs = [replace(job, advice=advice) for job in _placed(jobs, contents.models, names, output, copies)]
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
    is_hub = settings.writing.layout is FileLayout.HUB
    if output is None or (is_hub and output.suffix != ".onnx"):
        beside = Path(model.name) if output or _cached_repository(model) else model
        if is_hub:
            dtype = hub.dtype_of(settings)
            output = output / hub.hub_path(beside, dtype) if output else hub.hub_path(beside.absolute(), dtype)
        else:
            output = beside.parent / f"{model.stem}.{Request(settings).variant}.onnx"
        if os.path.isfile(output) and not is_converted_model(output):  # noqa: PTH113, which never raises
            raise NotOurs(output, "not a model that amp has written")  # amp chose this name, and not the user
    if not is_hub:
        return job.with_settings(output=output)
    job = Job(model, hub.with_hub_names(settings, output))
    return job if settings.writing.data_file == INLINE else job.with_note(hub.advice_without_config(output))


def default_output(folder: Path, settings: Settings) -> Path:
    named = folder if folder.name not in ("", "..") else folder.resolve()
    if repository := _cached_repository(folder):
        named = Path(repository)
    bits = settings.converting.bits
    return named.parent / f"{named.name}.{f'q{bits}' if bits else settings.op_lists.dtype or 'fp16'}"


def _cached_repository(path: Path) -> str | None:
    """The repository's name, if `path` lies in the Hub's cache. A result there would pass for a part of a revision."""
    for parent in Path(os.path.realpath(path if files.is_folder(path) else path.parent)).parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            return parent.parent.name.rpartition("--")[2]
    return None


def _written_earlier(settings: Settings) -> list[Path]:
    """The result and the plans of an earlier run, which may lie in the folder and are no part of it."""
    output, plans = settings.writing.output, (settings.converting.plan, settings.writing.save_plan)
    paths = [output] if output and is_earlier_output(output) else []
    return paths + [path for folder in filter(None, plans) for path in folder.rglob("*.json") if is_plan(path)]


def _set_samples_aside(contents: Contents, runs: Sequence[Settings], folder: Path) -> None:
    """Samples hold the user's data, and must never be copied. A folder of them may hold their labels too."""
    named = {path for run in runs for data in (run.running.data, run.converting.eval_data) for path in paths_in(data)}
    models = [Path(os.path.realpath(path)) for path in (folder, *(model.path.parent for model in contents.models))]
    private = set()
    for path in (Path(os.path.realpath(path)) for path in named):
        if not any(model.is_relative_to(path) for model in models):
            private.add(path)
        else:
            private.update(Path(os.path.realpath(sample)) for sample in samples_in(path))

    def is_private(path: Path) -> bool:
        return any(map(Path(os.path.realpath(path)).is_relative_to, private))

    contents.samples += filter(is_private, contents.companions)
    contents.companions = [path for path in contents.companions if not is_private(path)]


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
    recordings = [recording for source in settings.running.data for recording in recordings_in(source)]
    needed = [variant for variant in contents.variants if recordings_of(variant.path, recordings)]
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
    in_use = {name.parent / data for model, name in zip(models, names, strict=True) for data in model.data_names}
    for job, model, name in zip(jobs, models, names, strict=True):
        writing = job.settings.writing
        if writing.data_file not in (None, INLINE) and len(jobs) > 1:
            raise InputError(f"--data-file {writing.data_file}: each model needs a data file of its own")
        data_files = {name.parent / data_name for data_name in model.data_names}
        if writing.layout is FileLayout.HUB:
            name = hub.hub_path(name, hub.dtype_of(job.settings))
            job = replace(job, settings=hub.with_hub_names(job.settings, output / name))
            if writing.data_file != INLINE and Path(hub.CONFIG) not in copies:
                job = job.with_note(hub.advice_without_config(name))
        elif data_files & taken and not writing.data_file:
            numbered = (name.with_name(f"{name.name}_data_{number}") for number in itertools.count(1))
            candidates = itertools.chain([name.with_name(f"{name.name}_data")], numbered)
            own = next(path for path in candidates if path not in taken | in_use)
            job = job.with_settings(output=output / name, data_file=own.name)
            job = job.with_note(f"it shared a data file with another model, and now has its own, {own.name}")
            taken.add(own)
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
        "left out, as samples": [os.path.relpath(path, folder) for path in contents.samples],
    }
    notes = []
    for what, names in groups.items():
        more = f", and {len(names) - _NAMED_AT_MOST} more" if len(names) > _NAMED_AT_MOST else ""
        if names:
            notes.append(f"{what}: {', '.join(names[:_NAMED_AT_MOST])}{more}")
    return tuple(notes)
