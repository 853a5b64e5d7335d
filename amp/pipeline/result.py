"""What `amp.convert` gives back, and the files that a run writes."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from onnx import ModelProto

from amp.choices import Verdict
from amp.errors import AmpError, InputError
from amp.files import PathLike
from amp.graph.view import View
from amp.model.replacing import write_output
from amp.model.save import save, with_first_names
from amp.pipeline.destinations import but_the_plan, check_plan_file, inputs_of
from amp.pipeline.stages.conversion import Conversion
from amp.plan.planfile import SavedPlan
from amp.report.report import Report
from amp.report.terminal import as_printed
from amp.settings import Settings

_NOT_KEPT = "the models of a folder are not kept in memory; pass output= and save_plan= to amp.convert"


class Result:
    """A converted model with its report. Weights are read from the original's files when needed."""

    def __init__(self, original: View, conversion: Conversion, report: Report, settings: Settings) -> None:
        self.report = report
        self._model, self._plan, self._sites = conversion.view.model, conversion.plan, conversion.facts.sites
        self._original, self._settings = original, settings
        self._writing, self._inputs = settings.writing, inputs_of(settings, [self._model])
        self._inputs_but_the_plan = but_the_plan(self._inputs, settings)

    def __repr__(self) -> str:
        return as_printed(self.reports)

    @property
    def reports(self) -> tuple[Report, ...]:
        """One for each model."""
        return (self.report,)

    @cached_property
    def model(self) -> ModelProto:
        """Built on first use, with all weights in memory."""
        return with_first_names(self._model).to_proto()

    def save(self, path: PathLike) -> None:
        """Write the model as it was verified, streaming the weights. Edits to `model` are not included."""
        data_file, keep_names = self._writing.data_file, self._writing.keep_data_names
        size = save(self._model, Path(path), data_file, keep_data_names=keep_names, protected=self._inputs)
        census = self.report.census and replace(self.report.census, size=size)
        self.report = replace(self.report, output=str(path), census=census)

    def save_plan(self, path: PathLike) -> None:
        check_plan_file(Path(path), self._inputs_but_the_plan)
        saved = SavedPlan.of(self._plan, self._sites, self._original, self._settings)
        write_output(Path(path), saved.to_json().encode(), self._inputs_but_the_plan)


class FolderResult(Result):
    """Of a folder: `reports` has one for each model, and `report` is the one with the gravest verdict."""

    def __init__(self, reports: list[Report]) -> None:
        self.report, self._reports = gravest(reports), tuple(reports)

    @property
    def reports(self) -> tuple[Report, ...]:
        return self._reports

    @cached_property
    def model(self) -> ModelProto:
        raise InputError(_NOT_KEPT)

    def save(self, path: PathLike) -> None:
        raise InputError(_NOT_KEPT)

    def save_plan(self, path: PathLike) -> None:
        raise InputError(_NOT_KEPT)


def gravest(reports: list[Report]) -> Report:
    return min(reports, key=lambda report: list(Verdict).index(report.verdict))


class VerificationError(AmpError):
    """The verdict is "failed", or "inconclusive" under `strict`."""

    def __init__(self, result: Result) -> None:
        report = result.report
        found, causes = report.verification, list(report.problems)
        if found and found.first_bad_tensor:
            causes.append(found.first_bad_tensor)
        if found and not causes:
            causes += found.doubts
        super().__init__(f"{report.model}: {report.verdict}: {'; '.join(causes)}")
        self.result = result
