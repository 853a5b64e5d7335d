"""Progress and summaries for a terminal or a log."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import TextIO

from amp.report import sections, tables, wording
from amp.report.escaping import clipped, log_text
from amp.report.report import Report
from amp.report.tables import Table
from amp.report.wording import Line
from amp.verification.findings import StateCheck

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
            with suppress(OSError):  # a log that is full is no reason to stop
                print(f"amp: {_safe(stage, file)}", file=file, flush=True)

    return announce


def _summary(report: Report) -> list[Line]:
    """Whether the result can be shipped, and then the evidence. The full reports hold the rest."""
    found = report.verification
    checks = wording.with_caches_folded(report, found.outputs if found else ())
    outputs = [Line("output", f"{check.name}: {wording.output_result(check)}") for check in checks]
    notes = [Line("note", note) for note in report.notes if note not in report.minor_notes]
    return [
        Line(report.verdict, f"{report.model}: {wording.conditions(report)}"),
        *sections.headline(report, _MAX_LINES),
        *sections.written(report),
        *wording.capped(outputs, _MAX_LINES),
        *([_state(found.state)] if found and found.state else []),
        *sections.measurements(report),
        *_one_line_for_each_label(sections.fusions(report)),
        *([_fp32(report)] if report.fp32_nodes else []),
        *wording.capped(notes, _MAX_REASONS),
        *_one_line_for_each_label(Line("blind spot", text) for text in (found.blind_spots if found else ())),
    ]


def _one_line_for_each_label(lines: Iterable[Line]) -> list[Line]:
    groups = groupby(lines, key=lambda line: line.label)
    return [Line(label, "; ".join(line.text for line in group)) for label, group in groups]


def _state(state: StateCheck) -> Line:
    parts = [wording.steps_result(state)]
    for check in wording.worst_first(state.outputs)[:1]:
        parts.append(f"worst error {wording.number(check.error)}, in {check.name} at step {check.worst_sample:,}")
    if state.tokens:
        parts.append(wording.tokens_result(state))
    return Line("state", "; ".join(parts))


def _fp32(report: Report) -> Line:
    rules = [f"{rule} ({nodes})" for rule, nodes, *_ in tables.rules(report).rows]
    return Line("fp32", f"{wording.count(len(report.fp32_nodes), 'node')}: {wording.first_few(rules, _MAX_REASONS)}")


def _print_inspection(report: Report, file: TextIO) -> None:
    lines = [Line("model", f"{report.model}: {wording.conditions(report)}"), *sections.headline(report, _MAX_ROWS)]
    if report.census:
        lines.append(Line("ranges", wording.range_result(report)))
    _print_labelled([*lines, *sections.details(report, _MAX_ROWS)], file)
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
    lines = [Line(label, _safe(text, file, whole=label == sections.ASSUMES)) for label, text in lines]
    if file.isatty():
        from amp.report import styled

        styled.print_labelled(lines, file)
    else:
        width = max(len(label) for label, _ in lines)
        print(*(f"{label:{width}}  {text}" for label, text in lines), sep="\n", file=file)


def _safe(text: str, file: TextIO, *, whole: bool = False) -> str:
    return log_text(text if whole else clipped(text, 1000), file.encoding or "utf-8")
