"""What `amp convert` has to do, from its arguments and the configuration."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from amp import files
from amp.cli.config import USUAL_FILES, Config, Listed, Values, overlay
from amp.errors import InputError
from amp.model.outline import outline
from amp.pipeline.destinations import check_together
from amp.pipeline.folders.bundle import Bundle, default_output, of_folder, of_models, placed_alone
from amp.pipeline.folders.fetching import fetched
from amp.pipeline.folders.jobs import Job, jobs_for
from amp.settings import Settings


def conversions(models: list[Path], flags: Values, config: Config) -> list[Job | Bundle]:
    """Everything that the command reads and writes is known here, and checked before anything is written."""
    entries = [Listed(fetched(model), values) for model, values in config.entries(models, flags)]
    if not entries:
        raise InputError("name a MODEL, or list models in amp.toml; see `amp convert --help`")
    folders = [entry for entry in entries if files.is_folder(entry.model)]
    if folders and len(models) > 1:
        raise InputError(f"{folders[0].model}: a folder is converted on its own; list several in the configuration")
    singles = [entry for entry in entries if not any(_is_within(entry, folder) for folder in folders)]

    bundles, jobs = [_of_folder(entry, flags, config) for entry in folders], list[Job]()
    read = [path for path in (config.path, *USUAL_FILES) if path and path.is_file()]
    if len(models) > 1 and "output" in flags and flags["output"].suffix != ".onnx":
        bundles.append(of_models([(model, Settings.of(values)) for model, values in singles], flags["output"]))
    elif len(entries) == 1:  # its data files are checked when it is loaded, which saves reading it twice
        jobs = [Job(model, Settings.of(values)) for model, values in singles]
        read += [job.model for job in jobs]
    else:
        members = [(outline(model), Settings.of(values)) for model, values in singles]
        jobs = jobs_for(members)
        read += [file for model, _ in members for file in model.files]
    jobs = [_placed(job) for job in jobs]

    every_job = [*jobs, *(job for bundle in bundles for job in bundle.jobs)]
    read += [file for bundle in bundles for file in bundle.inputs]
    also_read = tuple(read)
    protected = check_together([job.settings for job in every_job], also_read)
    bundles = [replace(bundle, inputs=list(protected)) for bundle in bundles]
    return [*bundles, *(job.with_settings(also_read=also_read) for job in jobs)]


def _is_within(entry: Listed, folder: Listed) -> bool:
    return entry.model.absolute().is_relative_to(folder.model.absolute())


def _placed(job: Job) -> Job:
    placed = placed_alone(job.model, job.settings, by_default=True)
    return replace(job, settings=placed.settings, notes=(*job.notes, *placed.notes))


def _of_folder(entry: Listed, flags: Values, config: Config) -> Bundle:
    def own(model: Path, settings: Settings) -> Settings:
        return Settings.of(overlay(settings.values, config.own_options(model, flags)))

    settings = Settings.of(entry.values)
    return of_folder(
        entry.model, settings.but(output=settings.writing.output or default_output(entry.model, settings)), own
    )
