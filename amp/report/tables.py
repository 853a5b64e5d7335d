"""The tables that the renderings share, as plain text with the rows that matter most first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from amp.report import wording
from amp.report.report import Report, TensorRange
from amp.report.wording import number, percent
from amp.verification.findings import OutputCheck

Kind = Literal["name", "text", "figure"]
_OUTPUT_COLUMNS: dict[str, Kind] = {
    "output": "name",
    "kind": "text",
    "result": "text",
    "error": "figure",
    "tolerance": "figure",
    "other rules": "text",
    "max abs": "figure",
    "cosine": "figure",
    "in its own units": "text",
    "worst part": "text",
}


@dataclass(frozen=True)
class Table:
    title: str
    columns: dict[str, Kind]
    rows: Sequence[tuple[str, ...]]


def models(reports: Iterable[Report]) -> Table:
    rows = [
        (
            report.model,
            wording.status(report),
            number(checks[0].error if (checks := wording.worst_outputs_first(report)) else None),
            percent(report.census.work_share if report.census else None),
            wording.size(report.census.size) if report.census else "-",
        )
        for report in reports
    ]
    columns: dict[str, Kind] = {
        "model": "name",
        "verdict": "text",
        "worst error": "figure",
        "work in 16 bits": "figure",
        "size": "figure",
    }
    return Table("Models", columns, rows)


def outputs(report: Report) -> Table:
    checks = wording.with_caches_folded(report, report.verification.outputs if report.verification else ())
    rows = [_output_row(check) for check in checks]
    return Table("Outputs", _OUTPUT_COLUMNS, rows)


def drift(report: Report) -> Table:
    state = report.verification.state if report.verification else None
    checks = wording.with_caches_folded(report, state.outputs if state else ())
    rows = [(*_output_row(check), f"{check.worst_sample:,}") for check in checks]
    return Table("Outputs with the state fed back", _OUTPUT_COLUMNS | {"worst step": "figure"}, rows)


def _output_row(check: OutputCheck) -> tuple[str, ...]:
    return (
        check.name,
        str(check.kind),
        "agrees" if check.passed else "differs",
        number(check.error),
        number(check.tolerance),
        ", ".join(wording.other_rules(check)) or "-",
        number(check.max_abs_error),
        wording.cosine(check.cosine),
        ", ".join(wording.in_users_units(check)) or "-",
        check.worst_part or "-",
    )


def unfused(report: Report) -> Table:
    rows = [(each.name, each.kind, each.reason) for each in report.unfused]
    return Table("Not fused", {"node": "name", "kind": "text", "reason": "text"}, rows)


def op_types(report: Report) -> Table:
    ops = report.census.ops if report.census else ()
    rows = [(op.op_type, f"{op.low:,}", f"{op.fp32:,}") for op in ops]
    return Table("Precision by op type", {"op type": "name", "16-bit": "figure", "fp32": "figure"}, rows)


def rules(report: Report) -> Table:
    rows = [
        (nodes[0].rule, f"{len(nodes):,}", nodes[0].name, nodes[0].reason)
        for nodes in wording.grouped(report.fp32_nodes, lambda node: node.rule)
    ]
    columns: dict[str, Kind] = {"rule": "text", "nodes": "figure", "example": "name", "reason": "text"}
    return Table("Why nodes stay in fp32", columns, rows)


def rescaled(report: Report) -> Table:
    rows = [(node.name, node.op_type, node.reason) for node in report.rescaled_nodes]
    return Table("Rescaled nodes", {"node": "name", "op type": "text", "reason": "text"}, rows)


def overflows(report: Report) -> Table:
    return _ranges(f"Tensors beyond {report.dtype}'s limit", report, wording.overflowing(report))


def largest_tensors(report: Report) -> Table:
    tensors = sorted(report.ranges, key=lambda tensor: -wording.magnitude(tensor.largest))
    return _ranges("Largest tensors", report, tensors)


def _ranges(title: str, report: Report, tensors: Iterable[TensorRange]) -> Table:
    rows = [(t.name, t.op_type, number(t.largest), wording.precision(report, t.low)) for t in tensors]
    held = "would be" if report.command == "inspect" else "held in"
    return Table(title, {"tensor": "name", "op type": "text", "largest": "figure", held: "text"}, rows)
