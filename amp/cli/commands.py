"""Running a command over one model or several, and writing out what came of it."""

from __future__ import annotations

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

from amp.choices import Dtype, Verdict
from amp.cli.config import Config, Values, overlay, read_config
from amp.cli.exits import BAD_INPUT, DONE, FAILED, INCONCLUSIVE, INTERNAL, report_bug, say
from amp.errors import AmpError, InputError, one_line
from amp.files import WouldOverwriteInput
from amp.pipeline.convert import convert
from amp.pipeline.destinations import check_destinations
from amp.pipeline.inspect import inspect
from amp.pipeline.request import Request
from amp.pipeline.verify import verify
from amp.policy.lists import load_lists
from amp.report import terminal
from amp.report.json_format import to_json
from amp.report.report import Report
from amp.report.writers import write_reports
from amp.settings import Command, Settings, options_for

_WORST_FIRST = (INTERNAL, BAD_INPUT, FAILED, INCONCLUSIVE, DONE)


@dataclass(frozen=True)
class _Job:
    command: Command
    models: list[Path]
    request: Request


def run(command: Command, models: list[str], flags: Values, config_path: str | None) -> int:
    config = read_config(config_path)
    if command == "lists":
        chosen = Settings.of(_taken_by(command, overlay(config.shared, flags))).op_lists
        sys.stdout.write(load_lists(chosen.dtype or Dtype.FP16, chosen).to_toml())
        return DONE
    jobs = _jobs(command, [Path(model) for model in models], flags, config)
    _check_destinations(jobs)
    if any(job.request.settings.judging.metric for job in jobs):
        sys.path[:0] = dict.fromkeys([str(Path.cwd()), str((config.path or Path()).parent.resolve())])

    as_json = any(job.request.settings.reporting.json for job in jobs)
    reports, codes = list[Report](), list[int]()
    for job in jobs:
        if reports:
            gc.collect()  # the last model's weights
        report, code = _run_one(job)
        if report.census and not as_json:
            print(end="\n" if reports else "")
            terminal.print_summary(report, sys.stdout)
        reports.append(report)
        codes.append(code)
    _write_reports(jobs, reports)
    if as_json:
        sys.stdout.write(to_json(reports))
    return min(codes, key=_WORST_FIRST.index)


def _taken_by(command: Command, values: Values) -> Values:
    taken = options_for(command)
    return {name: value for name, value in values.items() if name in taken}


def _jobs(command: Command, models: list[Path], flags: Values, config: Config) -> list[_Job]:
    if command != "convert":
        # The configuration's reports are those of the conversion.
        values = config.entries(models[:1], flags)[0].values | {"report": flags.get("report", ())}
        return [_Job(command, models, Request(Settings.of(_taken_by(command, values))))]
    entries = config.entries(models, flags)
    if not entries:
        raise InputError("name a MODEL, or list models under [tool.amp] in pyproject.toml; see `amp convert --help`")
    return [_Job(command, [model], Request(Settings.of(values)).with_output_beside(model)) for model, values in entries]


def _check_destinations(jobs: list[_Job]) -> None:
    """Reports are written even when a model cannot be read, so their paths are checked first."""
    written, reports = list[Path](), set[Path]()
    for job in jobs:
        settings = job.request.settings
        check_destinations(replace(settings, writing=replace(settings.writing, output=None)), [])
        written += [path.resolve() for path in (settings.writing.output, settings.writing.save_plan) if path]
        reports.update(path.resolve() for path in settings.reporting.report)
    models = {model.resolve() for job in jobs for model in job.models}
    written += reports
    for path in written:
        if path in models:
            raise WouldOverwriteInput(path)
        if written.count(path) > 1:
            raise InputError(f"{path}: it would be written twice; give each model its own output and plan")


def _run_one(job: _Job) -> tuple[Report, int]:
    settings = job.request.settings
    if (settings.judging.provider or "").lower().removesuffix("executionprovider") == "cpu":
        say("warning: the CPU provider computes most 16-bit nodes in fp32, which hides their error")
    try:
        # A metric's own prints must not end up in the results.
        with terminal.progress(sys.stderr) as progress, redirect_stdout(sys.stderr), _log(settings.reporting.debug):
            job.request.progress = progress
            report = _report_of(job)
    except WouldOverwriteInput:
        raise  # and write no report either, since that may be the file in question
    except AmpError as error:
        say(f"error: {error}")
        return _unusable(job, str(error)), BAD_INPUT
    except Exception as error:  # the other models still get their turn
        report_bug()
        return _unusable(job, f"internal error: {one_line(error)}"), INTERNAL
    if report.verdict is Verdict.INCONCLUSIVE and settings.gates.strict:
        return report, INCONCLUSIVE
    return report, FAILED if report.verdict is Verdict.FAILED else DONE


def _report_of(job: _Job) -> Report:
    if job.command == "convert":
        return convert(job.models[0], job.request).report
    if job.command == "verify":
        return verify(job.models[0], job.models[1], job.request)
    return inspect(job.models[0], job.request)


def _unusable(job: _Job, problem: str) -> Report:
    assert job.command != "lists"
    settings = job.request.settings
    dtype, target = settings.op_lists.dtype or Dtype.FP16, settings.running.target or "onnx"
    return Report(job.command, str(job.models[0]), dtype.value, str(target), Verdict.FAILED, (problem,))


def _write_reports(jobs: list[_Job], reports: list[Report]) -> None:
    """Each file covers all the models that name it."""
    by_path: dict[Path, list[Report]] = {}
    for job, report in zip(jobs, reports, strict=True):
        for path in job.request.settings.reporting.report:
            by_path.setdefault(path, []).append(report)
    for path, covered in by_path.items():
        write_reports(covered, path)


class _Sayer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def _log(wanted: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("amp"), _Sayer()
    level = logger.level
    if wanted:
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
