"""The labelled lines that the renderings share, grouped by the question that they answer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from amp.graph.work.bits import elements_by_bits
from amp.graph.work.census import Census
from amp.report import wording
from amp.report.report import Report
from amp.report.wording import Line, count, first_few, number, percent, size
from amp.verification.findings import ProviderRun, StateCheck, Tuning

ASSUMES = "assumes"
"""The label of the lines that no rendering may shorten or leave out."""


def headline(report: Report, limit: int) -> list[Line]:
    """Whether the result can be shipped. Of most kinds of line there are about `limit` at most."""
    return [*findings(report, limit), *_gain(report), *assumptions(report), *_lines("next", report.advice, limit)]


def findings(report: Report, limit: int) -> list[Line]:
    """Why the verdict is not "passed"."""
    lines = _lines("problem", report.problems, limit)
    if found := report.verification:
        if found.first_bad_tensor:
            lines.append(Line("first bad", found.first_bad_tensor))
        lines += _lines("caveat", found.doubts, limit)
    return lines


def assumptions(report: Report) -> list[Line]:
    return [Line(ASSUMES, assumption) for assumption in report.assumes]


def details(report: Report, limit: int) -> list[Line]:
    """All that follows the headline in a full report."""
    lines = [*written(report), *fusions(report), *_state(report), *measurements(report)]
    if report.census:
        lines.append(Line("Casts", f"{report.census.casts:,}"))
    if report.traffic and (before := report.original_traffic):
        lines.append(Line("nodes", f"{report.traffic.kernels:,} compute or move data, from {before.kernels:,}"))
    if rescaled := report.rescaled_nodes:
        lines.append(Line("rescaled", f"{count(len(rescaled), 'node')}, {wording.example(rescaled)}"))
    blind_spots = report.verification.blind_spots if report.verification else ()
    return [*lines, *_lines("note", report.notes, limit), *_lines("blind spot", blind_spots, limit)]


def written(report: Report) -> list[Line]:
    if not report.output:
        return []
    needs = f"; it needs onnxruntime {report.oldest_onnxruntime} or later" if report.oldest_onnxruntime else ""
    return [Line("converted" if report.command == "verify" else "written", f"{report.output}{needs}")]


def fusions(report: Report) -> list[Line]:
    lines = []
    if report.fused:
        forms = [f"{fused.count:,} {fused.form.removeprefix('com.microsoft.')}" for fused in report.fused]
        lines.append(Line("fused", ", ".join(forms)))
    lines += [Line("attention", kernel) for kernel in report.kernels]
    names_by_cause = defaultdict(list)
    for unfused in report.unfused:
        names_by_cause[unfused.kind, unfused.reason].append(unfused.name)
    causes = [
        f"{count(len(names), kind)} ({first_few(names, 1)}): {reason}"
        for (kind, reason), names in names_by_cause.items()
    ]
    lines += _lines("not fused", causes, 3)
    if report.oldest_onnxruntime and not report.output:
        lines.append(Line("needs", f"onnxruntime {report.oldest_onnxruntime} or later"))
    return lines


def measurements(report: Report) -> list[Line]:
    lines = []
    if report.verification and report.verification.metric:
        lines.append(Line("metric", wording.metric_result(report.verification.metric)))
    lines += [Line("gate", wording.gate_result(gate)) for gate in report.gates]
    if report.tuning:
        lines.append(Line("tuning", _tuning(report.tuning)))
    return lines


def _lines(label: str, texts: Iterable[str], limit: int) -> list[Line]:
    return wording.capped([Line(label, text) for text in texts], limit)


def gain_label(report: Report) -> str:
    """For `report.no_gain`. A file that is smaller has gained something, however fast it is."""
    return "no faster" if wording.is_smaller(report) else "no gain"


def size_and_work(report: Report) -> str:
    assert report.census is not None
    parts = [size_change(report.census.size, report.original_size)]
    if counts := elements_by_bits(report.census.weights):
        by_bits = {bits: percent(counts[bits] / counts.total()) for bits in sorted(counts)}
        shares = (f"{share} in {bits}" for bits, share in by_bits.items() if share != "0%")
        parts.append(f"weights {', '.join(shares)} bits")
    if report.census.work_share or report.census.quantised_share or not counts:
        parts.append(_work(report.census))
    return "; ".join(parts)


def _gain(report: Report) -> list[Line]:
    lines = [Line(gain_label(report), report.no_gain)] if report.no_gain else []
    if report.census:
        lines.append(Line("size", size_and_work(report)))
    if report.engine:
        lines.append(Line("engine", report.engine.describe()))
    if report.verification and report.verification.provider:
        lines.append(Line("provider", _provider(report.verification.provider)))
    return lines


def size_change(now: int, before: int | None) -> str:
    if not before or before == now:
        return size(now)
    return f"{size(now)}, {percent(now / before)} of {size(before)}"


def _work(census: Census) -> str:
    if census.work_share is None:
        return "no multiply-adds"
    estimated = "" if census.work_measured else " (estimated)"
    types = " and ".join(census.quantised_to)
    quantised = f", {percent(census.quantised_share)} quantised to {types}" if census.quantised_share else ""
    return f"{percent(census.work_share)} of multiply-adds in 16 bits{quantised}{estimated}"


def _provider(run: ProviderRun) -> str:
    text = f"{run.name}: {number(run.original_ms)} ms before, {number(run.converted_ms)} ms after"
    if run.cpu_nodes:
        text += f"; {count(len(run.cpu_nodes), 'node')} on the CPU ({first_few(run.cpu_nodes, 3)})"
    return text


def _tuning(tuning: Tuning) -> str:
    text = f"{count(tuning.trials, 'trial')} moved {count(tuning.nodes_moved, 'node')} to fp32"
    if tuning.fp32_sums:
        text += f", and gave {count(tuning.fp32_sums, 'matmul')} fp32 accumulation"
    if tuning.work_share_before is not None:
        text += f"; work in 16 bits was {percent(tuning.work_share_before)} before"
    return text


def _state(report: Report) -> list[Line]:
    state = report.verification.state if report.verification else None
    if state is None:
        return []
    lines = [Line("state", f"{_pairs(state)}: {wording.steps_result(state)}")]
    for check in wording.worst_first(state.outputs)[:1]:
        lines.append(Line("drift", f"{check.name}, at step {check.worst_sample:,}: {wording.output_result(check)}"))
    if state.tokens:
        lines.append(Line("tokens", wording.tokens_result(state)))
    return lines


def _pairs(state: StateCheck) -> str:
    pairs = [f"{pair.output} to {pair.input}" for pair in state.pairs]
    found = sum(pair.found for pair in state.pairs)
    source = "" if not found else " (found by amp)" if found == len(pairs) else f" ({found:,} found by amp)"
    return f"{first_few(pairs, 2 if len(pairs) == 2 else 1)}{source}"
