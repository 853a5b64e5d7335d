"""Progress and summaries for a terminal or a log."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from amp.report import tables, wording
from amp.report.escaping import clipped, log_text
from amp.report.report import Report
from amp.report.tables import Table
from amp.report.wording import Line

OnProgress = Callable[[str, int, int | None], None]

_MAX_LINES = 3
_MAX_ROWS = 25
_MAX_REASONS = 8


def print_summary(report: Report, file: TextIO) -> None:
    if report.command == "inspect":
        _print_inspection(report, file)
    else:
        _print_labelled(_summary(report), file)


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
            print(f"amp: {_safe(stage, file)}", file=file, flush=True)

    return announce


def _summary(report: Report) -> list[Line]:
    outputs = [
        Line("output", f"{check.name}: {wording.output_result(check)}") for check in wording.worst_outputs_first(report)
    ]
    reasons = [
        Line("fp32", f"{nodes[0].rule}: {wording.count(len(nodes), 'node')}, {wording.example(nodes)}")
        for nodes in wording.grouped(report.fp32_nodes, lambda node: node.rule)
    ]
    if len(reasons) > _MAX_LINES + 1:
        others = [f"{rule} ({nodes})" for rule, nodes, *_ in tables.rules(report).rows[_MAX_LINES:]]
        reasons[_MAX_LINES:] = [Line("fp32", f"also {wording.first_few(others, _MAX_REASONS)}")]
    return [
        Line(report.verdict, f"{report.model}: {wording.conditions(report)}"),
        *wording.findings(report, _MAX_LINES),
        *wording.figures(report),
        *wording.capped(outputs, _MAX_LINES),
        *wording.measurements(report),
        *reasons,
        *wording.remarks(report, _MAX_REASONS),
    ]


def _print_inspection(report: Report, file: TextIO) -> None:
    lines = [Line("model", f"{report.model}: {wording.conditions(report)}")]
    lines += [*wording.findings(report, _MAX_ROWS), *wording.figures(report)]
    if report.census:
        lines.append(Line("ranges", wording.range_result(report)))
    _print_labelled([*lines, *wording.measurements(report), *wording.remarks(report, _MAX_ROWS)], file)
    for table in (tables.op_types(report), tables.overflows(report)):
        _print_section(table.title, _aligned(table, file), file)
    _print_section(tables.rules(report).title, list(_reasons(report)), file)


def _reasons(report: Report) -> Iterator[str]:
    for nodes in wording.grouped(report.fp32_nodes, lambda node: node.rule):
        yield f"{nodes[0].rule}: {wording.count(len(nodes), 'node')}"
        groups = wording.grouped(nodes, lambda node: node.reason)
        for alike in groups[:_MAX_REASONS]:
            yield f"  {alike[0].reason}: {wording.first_few([node.name for node in alike], _MAX_LINES)}"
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
    width = max(len(label) for label, _ in lines)
    if not file.isatty():
        print(*(f"{label:{width}}  {_safe(text, file)}" for label, text in lines), sep="\n", file=file)
        return
    from amp.report import styled

    styled.print_labelled([Line(label, _safe(text, file)) for label, text in lines], file)


def _safe(text: str, file: TextIO) -> str:
    return log_text(clipped(text, 1000), file.encoding or "utf-8")
