"""What `amp.convert` gives back, and the files that a run writes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from onnx import ModelProto

from amp import files
from amp.errors import AmpError, InputError
from amp.files import PathLike
from amp.model.model import Model
from amp.model.save import save, with_first_names
from amp.pipeline.conversion import Conversion
from amp.pipeline.options import Options, paths
from amp.plan.planfile import SavedPlan
from amp.report.report import Report
from amp.report.writers import check_report_path, write_reports

_READ = ("data", "eval_data", "lists", "target", "plan")


class Result:
    """A converted model with its report. Weights are read from the original's files when needed."""

    def __init__(self, conversion: Conversion, report: Report) -> None:
        self.report = report
        self._model, self._plan, self._sites = (
            conversion.view.model,
            conversion.plan,
            conversion.prepared.sites,
        )

    @cached_property
    def model(self) -> ModelProto:
        """Built on first use, with all weights in memory."""
        return with_first_names(self._model).to_proto()

    def save(self, path: PathLike) -> None:
        """Write the model as it was verified, streaming the weights. Edits to `model` are not included."""
        size = save(self._model, Path(path))
        census = self.report.census and replace(self.report.census, size=size)
        self.report = replace(self.report, output=str(path), census=census)

    def save_plan(self, path: PathLike) -> None:
        files.check_writable(Path(path), self._model.files)
        files.write(Path(path), SavedPlan.of(self._plan, self._sites).to_json().encode())


class VerificationError(AmpError):
    """The verdict is "failed", or "inconclusive" under `strict`."""

    def __init__(self, result: Result) -> None:
        report = result.report
        found = report.verification
        causes = [*report.problems, *filter(None, [found and found.first_bad_tensor])] or (
            found.doubts if found else ()
        )
        super().__init__(f"{report.model}: {report.verdict}: {'; '.join(map(str, causes))}")
        self.result = result


def check_destinations(options: Options, models: Iterable[Model]) -> None:
    """Refuse, before any long work, to write where nothing can be, or over what the run reads."""
    read = {key: Path(options[key]) for key in _READ if isinstance(options.get(key), str | os.PathLike)}
    written = [(key, path) for key in ("output", "save_plan", "report") for path in paths(options.get(key, ()))]
    if len({path.resolve() for _, path in written}) < len(written):
        raise InputError("the model, the plan and each report need a file of their own")
    protected = frozenset(path for model in models for path in model.files)
    protected |= {
        sample
        for key in ("data", "eval_data")
        if key in read and read[key].is_dir()
        for sample in read[key].rglob("*")
        if sample.suffix in (".npz", ".npy", ".pb")
    }
    for key, path in written:
        if key == "report":
            check_report_path(path)
        inputs = {source for name, source in read.items() if (name, key) != ("plan", "save_plan")}
        files.check_writable(path, protected | inputs)


def write_requested_reports(report: Report, options: Options) -> None:
    for path in paths(options.get("report", ())):
        write_reports([report], path)
