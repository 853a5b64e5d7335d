"""Running a command over one model or several, and writing out what came of it."""

from __future__ import annotations

import gc
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from amp import files
from amp.choices import Dtype, Verdict
from amp.cli.config import Config, Values, overlay, read_config
from amp.cli.exits import BAD_INPUT, DONE, FAILED, INCONCLUSIVE, INTERNAL, printing, report_bug, say
from amp.cli.work import conversions
from amp.errors import AmpError, one_line
from amp.pipeline.folders.examining import examinations, examine
from amp.pipeline.folders.fetching import fetched
from amp.pipeline.folders.jobs import Job, leaving_no_stale_report, run_job, unusable
from amp.pipeline.folders.staging import convert_bundle
from amp.policy.printing import lists_as_toml
from amp.report import terminal
from amp.report.json_format import to_json
from amp.report.report import Report
from amp.report.summary import short_name
from amp.report.writers import write_reports
from amp.settings import Command, ModelCommand, Progress, Settings, options_for

_WORST_FIRST = (INTERNAL, BAD_INPUT, FAILED, INCONCLUSIVE, DONE)


class _Run:
    """The reports of one command, and the exit code that they add up to."""

    def __init__(self, command: ModelCommand, *, as_json: bool, verbose: bool) -> None:
        self._command, self._as_json, self._in_full = command, as_json, verbose or command == "inspect"
        self._reports: list[tuple[Report, Settings]] = []
        self._codes = [DONE]

    def attempt(self, model: Path, settings: Settings, work: Callable[[Progress], Report]) -> Report:
        """An error becomes a report, so that the other models still get their turn."""
        if (settings.judging.provider or "").lower().removesuffix("executionprovider") == "cpu":
            say("warning: the CPU provider computes most 16-bit nodes in fp32, which hides their error")
        try:
            # A metric's own prints must not end up in the results.
            with terminal.progress(sys.stderr) as progress, redirect_stdout(sys.stderr), _log(settings.reporting.debug):
                return work(progress)
        except files.WouldOverwriteInput:
            raise  # and write no report either, since that may be the file in question
        except (AmpError, OSError) as error:
            problem = str(files.explained(error) if isinstance(error, OSError) else error)
            say(f"error: {problem}")
            return self._unusable(model, settings, problem, BAD_INPUT)
        except MemoryError:
            problem = f"{model}: there is not enough memory; try smaller samples, or --no-verify"
            say(f"error: {problem}")
            return self._unusable(model, settings, problem, BAD_INPUT)
        except Exception as error:
            report_bug()
            return self._unusable(model, settings, f"internal error: {one_line(error)}", INTERNAL)

    def convert(self, job: Job) -> Report:
        if job.is_one_of_several:
            say(f"converting {short_name(str(job.model))}")
            gc.collect()  # the last model's weights
        return self.attempt(job.model, job.settings, lambda progress: run_job(job, progress))

    def examine(self, job: Job) -> Report:
        if job.is_one_of_several:
            say(f"{'verifying' if job.converted else 'inspecting'} {job.model}")
        return self.attempt(job.model, job.settings, lambda progress: examine(job, progress))

    def add(self, report: Report, settings: Settings) -> None:
        self._reports.append((report, settings))
        if report.verdict is Verdict.FAILED:
            self._codes.append(FAILED)
        elif report.verdict is Verdict.INCONCLUSIVE and settings.gates.strict:
            self._codes.append(INCONCLUSIVE)

    def finish(self) -> int:
        reports = [report for report, _ in self._reports]
        by_path: dict[Path, list[Report]] = {}  # each file covers all the models that name it
        for report, settings in self._reports:
            for path in dict.fromkeys(path.resolve() for path in settings.reporting.report):
                by_path.setdefault(path, []).append(report)
        for path, covered in by_path.items():
            write_reports(covered, path)
        with printing():
            if self._as_json:
                sys.stdout.write(to_json(reports))
            elif self._in_full:
                for index, report in enumerate(report for report in reports if report.census or report.notes):
                    print(end="\n" if index else "")
                    terminal.print_in_full(report, sys.stdout)
            elif any(report.census for report in reports):  # or else stderr has said it all
                terminal.print_summary(reports, sys.stdout)
        return min(self._codes, key=_WORST_FIRST.index)

    def _unusable(self, model: Path, settings: Settings, problem: str, code: int) -> Report:
        self._codes.append(code)
        return unusable(self._command, model, settings, problem)


def run(command: Command, models: list[str], flags: Values, config_path: str | None) -> int:
    if command == "lists":
        chosen = Settings.of(_taken_by(command, overlay(read_config(config_path).shared, flags))).op_lists
        text = lists_as_toml(chosen.dtype or Dtype.FP16, chosen)
        with printing():
            sys.stdout.write(text)
        return DONE
    paths, subject = [Path(model) for model in models], next(iter(models), config_path or "the configuration")
    with leaving_no_stale_report(command, subject, flags.get("report", ())):
        config = read_config(config_path)
        if any("metric" in values for values in (flags, config.shared, *(entry.values for entry in config.models))):
            sys.path[:0] = dict.fromkeys([str(Path.cwd()), str((config.path or Path()).parent.resolve())])
        if command != "convert":
            return _examine(command, paths, flags, config)
        reports = [path for entry in config.entries(paths, flags) for path in entry.values.get("report", ())]
        with leaving_no_stale_report(command, subject, reports):
            return _convert(paths, flags, config)


def _convert(models: list[Path], flags: Values, config: Config) -> int:
    work = conversions(models, flags, config)
    printed = {
        name: any(each.values.get(name) for each in config.entries(models, flags)) for name in ("json", "verbose")
    }
    run = _Run("convert", as_json=printed["json"], verbose=printed["verbose"])
    for item in work:
        if isinstance(item, Job):
            run.add(run.convert(item), item.settings)
            continue
        for job, report in zip(item.jobs, convert_bundle(item, run.convert), strict=True):
            run.add(report, job.settings)
    return run.finish()


def _examine(command: ModelCommand, models: list[Path], flags: Values, config: Config) -> int:
    """`amp verify` and `amp inspect`. The configuration's reports are those of the conversion, and are not written."""
    values = config.entries(models[:1], flags)[0].values | {"report": flags.get("report", ())}
    settings = Settings.of(_taken_by(command, values)).but(also_read=(config.path,))

    def own(model: Path, settings: Settings) -> Settings:
        listed = _taken_by(command, config.own_options(model, flags))
        return Settings.of(overlay(settings.values, listed) | {"report": settings.reporting.report})

    run = _Run(command, as_json=settings.reporting.json, verbose=settings.reporting.verbose)
    for job in examinations([fetched(models[0]), *models[1:]], settings, own):
        run.add(run.examine(job), job.settings)
    return run.finish()


def _taken_by(command: Command, values: Values) -> Values:
    taken = options_for(command)
    return {name: value for name, value in values.items() if name in taken}


class _Sayer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def _log(debug: bool) -> Iterator[None]:
    """Each decision with --debug. Otherwise the tuner's progress, where no progress bar shows it."""
    logger, handler = logging.getLogger("amp" if debug else "amp.tuning"), _Sayer()
    level = logger.level
    if debug or not sys.stderr.isatty():
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG if debug else logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
