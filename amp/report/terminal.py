"""Progress and summaries for a terminal or a log."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from amp.report import sections, tables, wording
from amp.report.escaping import clipped, log_text
from amp.report.report import Report
from amp.report.summary import as_text, summary
from amp.report.tables import Table
from amp.report.wording import Line

OnProgress = Callable[[str, int, int | None], None]

_MAX_NAMES = 3
_MAX_ROWS = 25
_MAX_REASONS = 8


def print_summary(reports: Sequence[Report], file: TextIO) -> None:
    _print_labelled(summary(reports, file.encoding or "utf-8"), file)


def as_printed(reports: Sequence[Report]) -> str:
    if reports[0].command != "inspect":
        return as_text(summary(reports))
    print_in_full(reports[0], text := io.StringIO())
    return text.getvalue().rstrip()


def print_in_full(report: Report, file: TextIO) -> None:
    """For `--verbose`, and for `amp inspect`."""
    found, is_inspection = report.verification, report.command == "inspect"
    checks = wording.with_caches_folded(report, found.outputs if found else ())
    outputs = [Line("output", f"{check.name}: {wording.output_result(check)}") for check in checks]
    lines = [
        Line("model" if is_inspection else report.verdict, f"{report.model}: {wording.conditions(report)}"),
        *sections.headline(report, _MAX_ROWS),
        *wording.capped(outputs, _MAX_ROWS),
        *([Line("ranges", wording.range_result(report))] if report.census else []),
        *sections.details(report, _MAX_ROWS),
    ]
    _print_labelled([Line(label, _safe(text, file, whole=label == sections.ASSUMES)) for label, text in lines], file)
    for table in (tables.op_types(report), tables.overflows(report)) if is_inspection else ():
        _print_section(table.title, _aligned(table, file), file)
    _print_section(tables.rules(report).title, list(_reasons(report)), file)


@contextmanager
def progress(file: TextIO) -> Iterator[OnProgress]:
    """Yields a callback that takes (stage, done, total); total is None when it is not known."""
    if not file.isatty():
        yield _announcer(file)
        return
    from amp.report import styled

    with styled.progress_bar(file) as show:
        yield show


def _announcer(file: TextIO) -> OnProgress:
    announced = set()

    def announce(stage: str, done: int, total: int | None) -> None:
        if stage not in announced:
            announced.add(stage)
            with suppress(OSError):  # a log that is full is no reason to stop
                print(f"amp: {_safe(stage, file)}", file=file, flush=True)

    return announce


def _reasons(report: Report) -> Iterator[str]:
    for nodes in wording.grouped(report.fp32_nodes, lambda node: node.rule):
        yield f"{nodes[0].rule}: {wording.count(len(nodes), 'node')}"
        groups = wording.grouped(nodes, lambda node: node.reason)
        for alike in groups[:_MAX_REASONS]:
            yield f"  {alike[0].reason}: {wording.first_few([node.name for node in alike], _MAX_NAMES)}"
        if hidden := sum(map(len, groups[_MAX_REASONS:])):
            yield f"  {wording.more(hidden)}"


def _aligned(table: Table, file: TextIO) -> list[str]:
    if not table.rows:
        return []
    rows = [[clipped(_safe(cell, file), 100) for cell in row] for row in (table.columns, *table.rows[:_MAX_ROWS])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if kind == "figure" else str.ljust for kind in table.columns.values()]
    lines = [
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)).rstrip() for row in rows
    ]
    hidden = len(table.rows) - _MAX_ROWS
    return [*lines, wording.more(hidden)] if hidden > 0 else lines


def _print_section(title: str, lines: Sequence[str], file: TextIO) -> None:
    if lines:
        print(f"\n{title}", *(f"  {_safe(line, file)}" for line in lines), sep="\n", file=file)


def _print_labelled(lines: Sequence[Line], file: TextIO) -> None:
    if file.isatty():
        from amp.report import styled

        styled.print_labelled(lines, file)
    else:
        print(as_text(lines), file=file)


def _safe(text: str, file: TextIO, *, whole: bool = False) -> str:
    return log_text(text if whole else clipped(text, 1000), file.encoding or "utf-8")
