"""Running a command over one model or several, and writing out what came of it."""

from __future__ import annotations

import gc
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from amp import api
from amp.cli.config import Values, overlay, read_config
from amp.cli.entry import BAD_INPUT, DONE, FAILED, INCONCLUSIVE, INTERNAL, report_bug, say
from amp.cli.flags import Parser
from amp.errors import AmpError, InputError, one_line
from amp.files import WouldOverwriteInput
from amp.pipeline.options import make_policy
from amp.pipeline.result import VerificationError, check_destinations
from amp.plan.planfile import read_plan
from amp.report import terminal
from amp.report.json_format import to_json
from amp.report.report import Report
from amp.report.writers import write_reports

_WORST_FIRST = (INTERNAL, BAD_INPUT, FAILED, INCONCLUSIVE, DONE)
_OWN_FLAGS = ("model", "converted", "json", "strict")


def run(command: str, flags: Values, parsers: dict[str, Parser]) -> int:
    config = read_config(flags.pop("config", None), parsers["convert"])
    taken = {action.dest for action in parsers[command].flags().values()} | {"model", "converted"}
    if command == "lists":
        options = {key: value for key, value in overlay(config.shared, flags).items() if key in taken}
        sys.stdout.write(make_policy(options).lists.to_toml())
        return DONE
    jobs = [{key: value for key, value in job.items() if key in taken} for job in config.jobs(flags)]
    if not jobs:
        raise InputError("name a MODEL, or list models under [tool.amp] in pyproject.toml; see `amp convert --help`")
    if command != "convert":  # the configuration's reports are those of the conversion
        jobs = [{**jobs[0], "report": flags.get("report", [])}]
    _check_destinations(command, jobs)
    if any("metric" in job for job in jobs):
        sys.path[:0] = dict.fromkeys([str(Path.cwd()), str(config.folder.resolve())])

    as_json = any(job.get("json") for job in jobs)
    reports, codes = list[Report](), list[int]()
    for job in jobs:
        if reports:
            gc.collect()  # the last model's weights
        report, code = _run_one(command, job)
        if report.census and not as_json:
            print(end="\n" if reports else "")
            terminal.print_summary(report, sys.stdout)
        reports.append(report)
        codes.append(code)
    for path in dict.fromkeys(path for job in jobs for path in job.get("report", ())):
        shared = [report for report, job in zip(reports, jobs, strict=True) if path in job.get("report", ())]
        if len(shared) > 1 or shared[0].census is None:  # otherwise the API has written it
            write_reports(shared, Path(path))
    if as_json:
        sys.stdout.write(to_json(reports))
    return min(codes, key=_WORST_FIRST.index)


def _check_destinations(command: str, jobs: list[Values]) -> None:
    """Reports are written even when a model cannot be read, so their paths are checked first."""
    for job in jobs:
        check_destinations({key: value for key, value in job.items() if key != "output"}, [])
        if command == "convert" and "output" not in job:
            dtype = job.get("dtype") or (read_plan(Path(job["plan"])).plan.dtype if "plan" in job else "fp16")
            source = Path(job["model"])
            job["output"] = str(source.parent / f"{source.stem}.{dtype}.onnx")
    models = {Path(job[key]).resolve() for job in jobs for key in ("model", "converted") if key in job}
    written = [Path(job[key]).resolve() for job in jobs for key in ("output", "save_plan") if key in job]
    written += {Path(path).resolve() for job in jobs for path in job.get("report", ())}
    for path in written:
        if path in models:
            raise WouldOverwriteInput(path)
        if written.count(path) > 1:
            raise InputError(f"{path}: it would be written twice; give each model its own output and plan")


def _run_one(command: str, job: Values) -> tuple[Report, int]:
    options: Any = {key: value for key, value in job.items() if key not in _OWN_FLAGS}
    if job.get("provider", "").lower().removesuffix("executionprovider") == "cpu":
        say("warning: the CPU provider computes most 16-bit nodes in fp32, which hides their error")
    try:
        # A metric's own prints must not end up in the results.
        with terminal.progress(sys.stderr) as options["progress"], redirect_stdout(sys.stderr):
            if command == "convert":
                report = api.convert(job["model"], strict=job.get("strict", False), **options).report
            elif command == "verify":
                report = api.verify(job["model"], job["converted"], **options)
            else:
                report = api.inspect(job["model"], **options)
    except VerificationError as error:
        report = error.result.report
    except WouldOverwriteInput:
        raise  # and write no report either, since that may be the file in question
    except AmpError as error:
        say(f"error: {error}")
        return _unusable(command, job, str(error)), BAD_INPUT
    except Exception as error:  # the other models still get their turn
        report_bug()
        return _unusable(command, job, f"internal error: {one_line(error)}"), INTERNAL
    if report.verdict == "inconclusive" and job.get("strict"):
        return report, INCONCLUSIVE
    return report, FAILED if report.verdict == "failed" else DONE


def _unusable(command: Any, job: Values, problem: str) -> Report:
    return Report(command, job["model"], job.get("dtype", "fp16"), job.get("target", "onnx"), "failed", (problem,))
