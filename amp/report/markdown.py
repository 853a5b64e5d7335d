"""Reports as GitHub Markdown, for a job summary or a pull request."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from amp.report import sections, tables, wording
from amp.report.escaping import markdown_code, markdown_text
from amp.report.report import Report
from amp.report.tables import Table
from amp.report.wording import Line

_MAX_BYTES = 50_000  # GitHub refuses a comment of more than 65,536 characters.
_MAX_LINES = 8
_MAX_ROWS = 15
_MAX_MODELS = 50


def to_markdown(reports: Sequence[Report]) -> str:
    reports = wording.worst_reports_first(reports)
    kept = list(filter(None, _opening(reports)))
    room = _MAX_BYTES - len("\n\n".join(kept).encode())
    for block in filter(None, _rest(reports)):
        room -= len(block.encode()) + 2
        if room < 0:
            kept.append("Cut short to fit a comment. The JSON and HTML reports hold the rest.")
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _opening(reports: Sequence[Report]) -> Iterator[str]:
    """The part that is never cut: the verdict, and all that is assumed."""
    if len(reports) == 1:
        yield from _head(reports[0])
        return
    yield f"# {wording.worst_verdict(reports)}: {wording.count(len(reports), 'model')}"
    yield _table(tables.models(reports), _MAX_MODELS)
    models = defaultdict(list)
    for report in reports:
        for assumption in report.assumes:
            models[assumption].append(report.model)
    yield _bullets(Line(sections.ASSUMES, f"{text} ({wording.first_few(names, 8)})") for text, names in models.items())


def _rest(reports: Sequence[Report]) -> Iterator[str]:
    """The most important first, since the end may be cut."""
    for report in reports:
        if len(reports) > 1:
            yield from _head(report)
        yield _table(tables.outputs(report), _MAX_ROWS)
        yield _bullets(sections.details(report, _MAX_LINES))
        for make in (tables.drift, tables.unfused, tables.rules, tables.overflows, tables.op_types):
            yield _folded(make(report))


def _head(report: Report) -> Iterator[str]:
    yield f"## {wording.status(report)}: {markdown_code(report.model)}"
    yield markdown_text(wording.conditions(report))
    yield _bullets(sections.headline(report, _MAX_LINES))


def _bullets(lines: Iterable[Line]) -> str:
    return "\n".join(f"- **{label}**: {markdown_text(text, whole=label == sections.ASSUMES)}" for label, text in lines)


def _folded(table: Table) -> str:
    if not table.rows:
        return ""
    return f"<details><summary>{table.title}</summary>\n\n{_table(table, _MAX_ROWS)}\n\n</details>"


def _table(table: Table, limit: int) -> str:
    if not table.rows:
        return ""
    kinds = table.columns.values()
    rows = [list(table.columns), ["---:" if kind == "figure" else "---" for kind in kinds]]
    rows += [[_cell(*cell) for cell in zip(row, kinds, strict=True)] for row in table.rows[:limit]]
    text = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    hidden = len(table.rows) - limit
    return f"{text}\n\n{markdown_text(wording.more(hidden))}" if hidden > 0 else text


def _cell(text: str, kind: tables.Kind) -> str:
    if kind == "figure":
        return text
    # A pipe ends a cell even inside a code span.
    return (markdown_code(text) if kind == "name" else markdown_text(text)).replace("|", "\\|")
