"""Giving each of several models its own samples and options, and converting one of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from amp.choices import Dtype, Verdict
from amp.errors import AmpError, one_line
from amp.model.outline import Outline
from amp.model.replacing import is_report
from amp.options import paths_in
from amp.pipeline.convert import convert
from amp.pipeline.folders.hub import is_q4
from amp.pipeline.folders.shared_cache import followers
from amp.pipeline.request import Request
from amp.policy.policy import matches
from amp.report.report import Report
from amp.report.wording import first_few
from amp.report.writers import write_reports
from amp.samples.axes import CannotMakeUp
from amp.samples.recordings import caveats_on_recordings, samples_for
from amp.settings import ModelCommand, Progress, Settings

OwnSettings = Callable[[Path, Settings], Settings]
"""Lays what is configured for one model over the settings of its folder."""

JUDGED_ALONE = ("each model was judged alone; `amp emulate SCRIPT` runs your whole application in 16 bits",)


@dataclass(frozen=True)
class Job:
    model: Path
    settings: Settings
    notes: tuple[str, ...] = ()
    is_one_of_several: bool = False
    advice: tuple[str, ...] = ()
    converted: Path | None = None
    """For `amp verify`: the model that is held against this one."""

    def with_settings(self, **values: Any) -> Job:
        return replace(self, settings=self.settings.but(**values))

    def with_note(self, note: str) -> Job:
        return replace(self, notes=(*self.notes, note))

    def completed(self, report: Report) -> Report:
        """With what only the job knows."""
        sources = (*paths_in(self.settings.running.data), *paths_in(self.settings.converting.eval_data))
        caveats = [caveat for source in sources for caveat in caveats_on_recordings(source, self.model)]
        return replace(report, notes=(*self.notes, *caveats, *report.notes), advice=(*report.advice, *self.advice))


def jobs_for(models: Sequence[tuple[Outline, Settings]]) -> list[Job]:
    jobs = []
    for model, settings in models:
        job = _with_shared_cache(Job(model.path, settings, is_one_of_several=True), model, models)
        job = job.with_settings(**_own_names(model, job.settings, models))
        for option in ("data", "eval_data"):
            given = settings.values.get(option, ())
            own = _samples_of(model.path, given)
            if not own and is_q4(model):  # it is the same network, with the same inputs
                own = _samples_of(model.path.with_stem(model.path.stem.removesuffix("_q4")), given)
            if given:
                job = job.with_settings(**{option: own})
            if given and not own:
                job = job.with_note(f"{', '.join(map(str, given))} has no samples for {model.path}")
        jobs.append(job)
    return jobs


def run_job(job: Job, progress: Progress) -> Report:
    """Among several models, one that nobody has inputs for does not stop the others."""
    try:
        report = convert(job.model, Request(job.settings.but(progress=progress))).report
    except CannotMakeUp as error:
        if not job.is_one_of_several:
            raise
        report = _unverified(job, progress)
        job = job.with_note(f"it was not verified: {error}")
    return job.completed(report)


def unusable(command: ModelCommand, model: object, settings: Settings, problem: str) -> Report:
    """The entry of a model for which the command came to no result."""
    dtype, target = settings.op_lists.dtype or Dtype.FP16, settings.running.target or "onnx"
    return Report(command, str(model), dtype.value, str(target), Verdict.FAILED, (problem,))


@contextmanager
def leaving_no_stale_report(command: ModelCommand, model: object, reports: Iterable[Path]) -> Iterator[None]:
    """If the block is cut short, each earlier report that it has not replaced says so, and no longer "passed"."""
    earlier = {path: path.stat() for path in reports if is_report(path)}
    try:
        yield
    except BaseException as error:
        problem = "interrupted" if isinstance(error, KeyboardInterrupt) else one_line(error)
        for path, status in earlier.items():
            with suppress(AmpError, OSError):  # the first error is the one to show
                if os.path.samestat(status, path.stat()):
                    write_reports([unusable(command, model, Settings.of({}), problem)], path)
        raise


def _samples_of(model: Path, given: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(found for source in given for found in samples_for(source, model))


def _unverified(job: Job, progress: Progress) -> Report:
    kept = {given.name: given.value for given in job.settings.given if not given.option.needs_verifying}
    report = convert(job.model, Request(Settings.of(kept | {"verify": False, "progress": progress}))).report
    return report if report.verdict is Verdict.FAILED else replace(report, verdict=Verdict.INCONCLUSIVE)


def _with_shared_cache(job: Job, model: Outline, models: Sequence[tuple[Outline, Settings]]) -> Job:
    rules, following = [], []
    for pattern, mode in job.settings.precision.io:
        sharing = [other for other, theirs in models if (pattern, mode) in theirs.precision.io]
        names = followers(model, pattern, sharing)
        rules += [(name, mode) for name in (pattern, *names)]
        following += names
    if not following:
        return job
    note = f"--io names one end of a cache in another model, so this end follows it: {first_few(following, 3)}"
    return job.with_settings(io=tuple(rules)).with_note(note)


def _own_names(model: Outline, settings: Settings, models: Sequence[tuple[Outline, Settings]]) -> dict[str, Any]:
    """An option that names a tensor or a node is for the models that have it.

    A name that none of them has stays, so that it is refused as it would be for one model.
    """
    own = {}
    for option, entries in settings.values.items():
        if option not in _NAMED_IN:
            continue
        kept = []
        for entry in entries:
            sharing = [other for other, theirs in models if entry in theirs.values.get(option, ())]
            if _has(model, option, entry) or not any(_has(other, option, entry) for other in sharing):
                kept.append(entry)
        own[option] = tuple(kept)
    return own


_NAMED_IN = {
    **dict.fromkeys(("shape", "max_shape", "state"), ("inputs",)),
    **dict.fromkeys(("tolerance", "judge"), ("outputs",)),
    **dict.fromkeys(("keep_fp32", "force_low"), ("nodes",)),
    "io": ("inputs", "outputs"),
}


def _has(model: Outline, option: str, entry: str | tuple[str, object]) -> bool:
    pattern = entry if isinstance(entry, str) else entry[0]
    groups: list[Collection[str]] = [getattr(model, group) for group in _NAMED_IN[option]]
    return any(matches(pattern, names) for names in groups)
