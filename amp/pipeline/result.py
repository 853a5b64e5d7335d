"""What `amp.convert` gives back, and the files that a run writes."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from onnx import ModelProto

from amp import files
from amp.errors import AmpError
from amp.files import PathLike
from amp.model.save import save, with_first_names
from amp.pipeline.conversion import Conversion
from amp.plan.planfile import SavedPlan
from amp.report.report import Report


class Result:
    """A converted model with its report. Weights are read from the original's files when needed."""

    def __init__(self, conversion: Conversion, report: Report) -> None:
        self.report = report
        self._model, self._plan, self._sites = conversion.view.model, conversion.plan, conversion.facts.sites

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
        found, causes = report.verification, list(report.problems)
        if found and found.first_bad_tensor:
            causes.append(found.first_bad_tensor)
        if found and not causes:
            causes += found.doubts
        super().__init__(f"{report.model}: {report.verdict}: {'; '.join(causes)}")
        self.result = result
