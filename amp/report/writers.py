"""Writing reports in the format that a file's extension names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from amp.errors import InputError
from amp.model.replacing import write_output
from amp.report.json_format import to_json
from amp.report.junit import to_junit
from amp.report.markdown import to_markdown
from amp.report.report import Report


def _to_html(reports: Sequence[Report]) -> str:
    from amp.report.html_page import to_html  # jinja2 is slow to import

    return to_html(reports)


_RENDERERS: dict[str, Callable[[Sequence[Report]], str]] = {
    ".json": to_json,
    ".md": to_markdown,
    ".xml": to_junit,
    ".html": _to_html,
}


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in _RENDERERS:
        raise InputError(f"{path}: the extension picks a report's format; choose from {', '.join(_RENDERERS)}")


def write_reports(reports: Sequence[Report], path: Path) -> None:
    check_report_path(path)
    write_output(path, _RENDERERS[path.suffix.lower()](reports).encode())
