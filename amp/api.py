"""The public functions. Their keywords mirror the options of `amp.settings`, and None stands for the default."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Never, TypeVar

import numpy as np
from onnx import ModelProto

from amp import files
from amp.choices import Verdict
from amp.errors import InputError
from amp.files import PathLike
from amp.model.formats import Array
from amp.model.load import ModelSource
from amp.pipeline.convert import convert as run_convert
from amp.pipeline.destinations import check_together
from amp.pipeline.folders.bundle import of_folder, placed_alone
from amp.pipeline.folders.examining import examinations, examine
from amp.pipeline.folders.fetching import fetched
from amp.pipeline.folders.jobs import Job, leaving_no_stale_report, run_job, unusable
from amp.pipeline.folders.staging import convert_bundle
from amp.pipeline.inspect import inspect as run_inspect
from amp.pipeline.request import Request
from amp.pipeline.result import FolderResult, Result, VerificationError, gravest
from amp.pipeline.verify import verify as run_verify
from amp.policy.targets import load_target
from amp.prepare.inlining import open_model
from amp.report.report import Report
from amp.report.writers import write_reports
from amp.rewrite.stamp import stated_target
from amp.runtime.adapters import with_captured_casts_shielded
from amp.runtime.twin import make_twin
from amp.settings import OPTIONS, ModelCommand, Progress, Settings

_Value = TypeVar("_Value")
Names = str | Iterable[str]
Paths = PathLike | Iterable[PathLike]
ByName = Names | Mapping[str, _Value]
"""Values by the name of an input or an output, or "NAME=VALUE" texts as the flag takes them."""
Data = Paths | Mapping[str, Any] | Iterable[Mapping[str, Any]] | Iterable[Array]
DtypeName = Literal["fp16", "bf16", "float16", "bfloat16"] | type[np.generic] | np.dtype[Any]


def convert(
    model: ModelSource,
    *,
    data: Data | None = None,
    output: PathLike | None = None,
    target: PathLike | None = None,
    dtype: DtypeName | None = None,
    bits: Literal[4, 8] | None = None,
    layout: Literal["same", "hub"] | None = None,
    tolerance: float | ByName[float] | None = None,
    strict: bool | None = None,
    report: Paths | None = None,
    allow: Names | None = None,
    deny: Names | None = None,
    fallback: Names | None = None,
    lists: PathLike | None = None,
    level: Literal["conservative", "balanced", "aggressive", "weights"] | None = None,
    keep_fp32: Names | None = None,
    force_low: Names | None = None,
    io: ByName[str] | None = None,
    low_weights: bool | None = None,
    fuse: bool | None = None,
    opset: int | None = None,
    padding: Literal["any", "right", "none"] | None = None,
    fuse_norms: bool | None = None,
    freeze_initializers: bool | None = None,
    custom_ops: Paths | None = None,
    progress: Progress | None = None,
    shape: ByName[Sequence[int]] | None = None,
    judge: ByName[str] | None = None,
    max_shape: ByName[Sequence[int]] | None = None,
    state: ByName[str] | None = None,
    steps: int | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    metric: Callable[..., float] | str | None = None,
    max_drop: float | None = None,
    lower_is_better: bool | None = None,
    provider: str | None = None,
    provider_option: ByName[str] | None = None,
    trace: bool | None = None,
    min_top1: float | str | None = None,
    min_work: float | str | None = None,
    max_size: float | str | None = None,
    verify: bool | None = None,
    eval_data: Data | None = None,
    tune: bool | None = None,
    max_trials: int | None = None,
    max_time: float | None = None,
    plan: PathLike | None = None,
    data_file: str | None = None,
    keep_failed: bool | None = None,
    save_plan: PathLike | None = None,
    loss_seed: str | None = None,
    gradients: Names | None = None,
    loss_scale: float | None = None,
    scale_growth: float | None = None,
    growth_interval: int | None = None,
    scale_backoff: float | None = None,
    backoff_interval: int | None = None,
    fixed_scale: bool | None = None,
    **misspelt: Never,
) -> Result:
    """Convert a model, a folder of them, or a repository on Hugging Face, and verify it.

    The keywords mirror the flags of `amp convert`. Raises `VerificationError`, with the result attached, if
    the verdict is "failed".
    """
    with _running("convert", model, locals()) as settings:
        model = _at_hand(model)
        if _is_folder(model):
            bundle = of_folder(_as_path(model), _for_several(settings))
            check_together([job.settings for job in bundle.jobs], bundle.inputs)
            attempts = _Attempts("convert", run_job, settings)
            result: Result = FolderResult(attempts.reported(convert_bundle(bundle, attempts.attempt)))
        else:
            job = placed_alone(_as_path(model), settings, by_default=False)
            result = run_convert(model, Request(job.settings))
            result.report = _written([job.completed(result.report)], settings)[0]
    verdict = result.report.verdict
    if verdict is Verdict.FAILED or (verdict is Verdict.INCONCLUSIVE and settings.gates.strict):
        raise VerificationError(result)
    return result


def verify(
    original: ModelSource,
    converted: ModelSource,
    *,
    data: Data | None = None,
    target: PathLike | None = None,
    tolerance: float | ByName[float] | None = None,
    report: Paths | None = None,
    custom_ops: Paths | None = None,
    progress: Progress | None = None,
    shape: ByName[Sequence[int]] | None = None,
    judge: ByName[str] | None = None,
    max_shape: ByName[Sequence[int]] | None = None,
    state: ByName[str] | None = None,
    steps: int | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    metric: Callable[..., float] | str | None = None,
    max_drop: float | None = None,
    lower_is_better: bool | None = None,
    provider: str | None = None,
    provider_option: ByName[str] | None = None,
    trace: bool | None = None,
    min_top1: float | str | None = None,
    min_work: float | str | None = None,
    max_size: float | str | None = None,
    **misspelt: Never,
) -> Report:
    """Judge any tool's conversion. The keywords mirror the flags of `amp verify`; see `report.verdict`.

    Of two folders, the report with the gravest verdict is returned, and a `report` file covers all the models.
    """
    with _running("verify", original, locals()) as settings:
        original = _at_hand(original)
        if _is_folder(original) or _is_folder(converted):
            return _examined_folder("verify", [original, converted], settings)
        found = Job(_as_path(original), settings).completed(run_verify(original, converted, Request(settings)))
        return _written([found], settings)[0]


def inspect(
    model: ModelSource,
    *,
    data: Data | None = None,
    target: PathLike | None = None,
    dtype: DtypeName | None = None,
    report: Paths | None = None,
    allow: Names | None = None,
    deny: Names | None = None,
    fallback: Names | None = None,
    lists: PathLike | None = None,
    level: Literal["conservative", "balanced", "aggressive", "weights"] | None = None,
    keep_fp32: Names | None = None,
    force_low: Names | None = None,
    io: ByName[str] | None = None,
    low_weights: bool | None = None,
    fuse: bool | None = None,
    opset: int | None = None,
    padding: Literal["any", "right", "none"] | None = None,
    fuse_norms: bool | None = None,
    freeze_initializers: bool | None = None,
    custom_ops: Paths | None = None,
    progress: Progress | None = None,
    **misspelt: Never,
) -> Report:
    """Precision by op type, Casts, bytes, and why each fp32 node is, or would stay, fp32.

    Of a folder, the first model's report is returned, and a `report` file covers all the models.
    """
    with _running("inspect", model, locals()) as settings:
        model = _at_hand(model)
        if _is_folder(model):
            return _examined_folder("inspect", [model], settings)
        return _written([run_inspect(model, Request(settings))], settings)[0]


def twin(model: ModelSource, *, target: PathLike | None = None) -> ModelProto:
    """An fp32 model that computes what `model` does in 16 bits. Run it with optimisation off.

    The arithmetic is that of `target`, or else of the target that the model was converted for.
    """
    view = open_model(model)
    arithmetic = load_target(stated_target(view.model) if target is None else target).arithmetic
    return with_captured_casts_shielded(make_twin(view, arithmetic)).to_proto()


class _Attempts:
    """Among a folder's models, one that cannot be used is a failed entry in the reports, and only then an error."""

    def __init__(self, command: ModelCommand, work: Callable[[Job, Progress], Report], settings: Settings) -> None:
        self._command, self._work, self._settings = command, work, settings
        self._errors: list[InputError] = []

    def attempt(self, job: Job) -> Report:
        try:
            return self._work(job, self._settings.running.progress)
        except files.WouldOverwriteInput:
            raise  # and write no report, since that may be the file in question
        except InputError as error:
            self._errors.append(error)
            return unusable(self._command, job.model, job.settings, str(error))

    def reported(self, reports: list[Report]) -> list[Report]:
        _written(reports, self._settings)
        if self._errors:
            raise self._errors[0]
        return reports


@contextmanager
def _running(command: ModelCommand, model: ModelSource, arguments: dict[str, Any]) -> Iterator[Settings]:
    keywords = {name: value for name, value in arguments.items() if name in OPTIONS}
    settings = Settings.from_keywords(command, keywords | arguments["misspelt"])
    with leaving_no_stale_report(command, _as_path(model), settings.reporting.report), files.blaming_the_surroundings():
        yield settings


def _examined_folder(command: ModelCommand, folders: list[ModelSource], settings: Settings) -> Report:
    jobs = examinations([_as_path(folder) for folder in folders], _for_several(settings))
    attempts = _Attempts(command, examine, settings)
    return gravest(attempts.reported([attempts.attempt(job) for job in jobs]))


def _at_hand(model: ModelSource) -> ModelSource:
    return fetched(Path(model)) if isinstance(model, str) else model


def _is_folder(model: ModelSource) -> bool:
    return isinstance(model, str | os.PathLike) and files.is_folder(model)


def _as_path(model: ModelSource) -> Path:
    return Path(model if isinstance(model, str | os.PathLike) else "model.onnx")


def _for_several(settings: Settings) -> Settings:
    if any(isinstance(source, Iterator) for source in (*settings.running.data, *settings.converting.eval_data)):
        raise InputError("each model of a folder reads the samples, so pass a path or a list, and not an iterator")
    return settings


def _written(reports: list[Report], settings: Settings) -> list[Report]:
    for path in settings.reporting.report:
        write_reports(reports, path)
    return reports
