"""What the renderings say, as plain text that each of them escapes in its own way."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from amp.choices import Level, OutputKind, Verdict
from amp.model.formats import FORMATS
from amp.report.report import Gate, NodeReason, Report, TensorRange
from amp.verification.findings import MetricCheck, OutputCheck, StateCheck, Verification

WORST_FIRST: tuple[Verdict, ...] = tuple(Verdict)
_CACHE_NAME = re.compile(r"(present|past)\D*\d")
_FOLDED_FROM = 3
_NO_SMALLER = 0.98  # of the original's size
_RULE_NAMES = {"top-1": "top-1 gap"}  # beside it stands the top-1 agreement


class Line(NamedTuple):
    label: str
    text: str


def worst_verdict(reports: Iterable[Report]) -> Verdict:
    return min((report.verdict for report in reports), key=WORST_FIRST.index, default=Verdict.UNVERIFIED)


def worst_reports_first(reports: Iterable[Report]) -> list[Report]:
    return sorted(reports, key=lambda report: WORST_FIRST.index(report.verdict))


def status(report: Report) -> str:
    """The verdict, except that `inspect` judges nothing."""
    return "inspected" if report.command == "inspect" and report.verdict == "unverified" else report.verdict


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}" + "s" * (amount != 1)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.3g}"


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    # Rounding must not turn "nearly all" into "all".
    return f"{min(share, 0.999) if share < 1 else share:.1%}".replace(".0%", "%")


def size(amount: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if amount >= scale:
            return f"{amount / scale:.4g} {unit}"
    return f"{amount:.0f} B"


def more(hidden: int) -> str:
    return f"and {hidden:,} more; --json lists them all"


def first_few(items: Sequence[str], limit: int, separator: str = ", ") -> str:
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return separator.join(items[:limit]) + rest


def capped(lines: Sequence[Line], limit: int) -> list[Line]:
    if len(lines) <= limit + 1:
        return list(lines)
    return [*lines[:limit], Line(lines[limit].label, more(len(lines) - limit))]


def is_smaller(report: Report) -> bool:
    return bool(report.census and report.original_size and report.census.size <= _NO_SMALLER * report.original_size)


def number_format(report: Report) -> str:
    """What the model that the report is about holds."""
    if report.census and (bits := sorted({each.bits for each in report.census.weights if each.bits < 16})):
        arithmetic = f" and {report.dtype}" if report.census.work_share else ""
        return f"{'/'.join(map(str, bits))}-bit weights{arithmetic}"
    if report.command == "inspect" and report.original_traffic:  # only a conversion that was tried out has that
        return "quantised" if report.census and report.census.quantised_share else "fp32"
    return f"{report.dtype} weights" if report.level == Level.WEIGHTS else report.dtype


def conditions(report: Report) -> str:
    """What the verdict holds for: the arithmetic, the target and the inputs tried."""
    target = f"target {report.target}"
    found = report.verification
    if found is None:
        return f"{number_format(report)}; {target}"
    return f"{found.arithmetic}; {target}; {_samples(found)}"


def _samples(found: Verification) -> str:
    samples = count(found.samples, f"{found.data.replace(' ', '-')} sample")
    shapes_by_input: dict[str, dict[str, None]] = defaultdict(dict)
    for shapes in found.input_shapes:
        for name, shape in shapes.items():
            shapes_by_input[name]["x".join(map(str, shape)) or "scalar"] = None
    inputs_by_shapes = defaultdict(list)
    for name, tried in shapes_by_input.items():
        inputs_by_shapes[first_few(list(tried), 3)].append(name)
    inputs = [f"{first_few(names, 3 if len(names) <= 3 else 1)}: {tried}" for tried, names in inputs_by_shapes.items()]
    return f"{samples} ({first_few(inputs, 4, '; ')})" if inputs else samples


def steps_result(state: StateCheck) -> str:
    if not state.steps:
        return "not fed back"
    fewer = f", fewer than the {state.wanted_steps:,} wanted" if state.steps < state.wanted_steps else ""
    return f"fed back for {count(state.steps, 'step')}{fewer}"


def tokens_result(state: StateCheck) -> str:
    text = f"{state.agreeing_tokens:,} of {count(state.tokens, 'generated token')} agree with the original's"
    return f"{text}; the first to differ is at step {state.first_changed_step:,}" if state.first_changed_step else text


def metric_result(metric: MetricCheck) -> str:
    direction = "rise" if metric.lower_is_better else "drop"
    return (
        f"{metric.name} {metric.original:.4g} to {metric.converted:.4g}; "
        f"{'within' if metric.passed else 'beyond'} the allowed {direction} of {metric.max_drop:g}"
    )


def gate_result(gate: Gate) -> str:
    def spell(amount: float) -> str:
        return size(amount) if gate.name == "max-size" else f"{100 * amount:.4g}%"

    value = "nothing to measure" if gate.value is None else spell(gate.value)
    return f"{gate.name} {'met' if gate.passed else 'missed'}: {value}, limit {spell(gate.limit)}"


def worst_outputs_first(report: Report) -> list[OutputCheck]:
    return worst_first(report.verification.outputs if report.verification else ())


def with_caches_folded(report: Report, checks: Iterable[OutputCheck]) -> list[OutputCheck]:
    """The worst first. A decoder has two caches for each layer, so the worst of them stands for all."""
    state = report.verification.state if report.verification else None
    fed_back = {pair.output for pair in state.pairs} if state else set()
    ranked = worst_first(checks)
    caches = [check for check in ranked if check.name in fed_back or _CACHE_NAME.match(check.name)]
    if len(caches) < _FOLDED_FROM:
        return ranked
    differing = sum(not check.passed for check in caches)
    which = f", of which {differing:,} differ" if differing else ""
    folded = replace(caches[0], name=f"{len(caches):,} caches{which}, at worst {caches[0].name}")
    others = [check for check in ranked if check not in caches]
    return sorted([*others, folded], key=lambda check: check.passed)


def worst_first(checks: Iterable[OutputCheck]) -> list[OutputCheck]:
    def rank(check: OutputCheck) -> tuple[bool, bool, float, float]:
        used = [magnitude(figure.value / figure.limit) for figure in check.figures if figure.limit]
        return check.passed, check.tolerance is None, -max(used, default=0), -magnitude(check.error)

    return sorted(checks, key=rank)


def magnitude(value: float) -> float:
    """For ranking: NaN is as bad as inf."""
    return math.inf if math.isnan(value) else abs(value)


def cosine(value: float | None) -> str:
    return "-" if value is None else f"{value:.6f}"


def in_users_units(check: OutputCheck) -> list[str]:
    """What the output's users would measure."""
    parts = []
    if check.top1_agreement is not None:
        parts.append(f"top-1 {percent(check.top1_agreement)}")
    parts += [f"KL {number(figure.value)}" for figure in check.figures if figure.rule == "kl"]
    if check.boxes is not None:
        parts.append(f"{check.matched_boxes or 0:,} of {check.boxes:,} boxes matched")
    if check.decibels is not None:
        parts.append(f"{'PSNR' if check.kind is OutputKind.IMAGE else 'SNR'} {check.decibels:.1f} dB")
    return parts


def expectation(check: OutputCheck) -> str:
    """What quantising means for the output's users, in words."""
    if check.top1_agreement is not None and check.kind in (OutputKind.LOGITS, OutputKind.PROBABILITIES):
        changed = 1 - check.top1_agreement
        if not changed:
            return "the same best choice as the original's, on every sample"
        often = f"in {percent(changed)} of cases" if changed > 0.5 else f"once in {round(1 / changed):,} times"
        return f"another best choice than the original's about {often}"
    if check.kind is OutputKind.EMBEDDINGS:
        return f"vectors that are up to {percent(check.error)} off; near ties in a search may swap"
    return f"results that are up to {percent(check.error)} off"


def other_rules(check: OutputCheck) -> list[str]:
    """Each figure beside its limit. The first rule's are the error and the tolerance."""
    return [
        f"{_RULE_NAMES.get(figure.rule, figure.rule)} {number(figure.value)}"
        + ("" if figure.limit is None else f" (limit {number(figure.limit)})")
        for figure in check.figures[1:]
        if figure.value
    ]


def output_result(check: OutputCheck) -> str:
    tolerance = "" if check.tolerance is None else f" (tolerance {number(check.tolerance)})"
    parts = [f"error {number(check.error)}{tolerance}", *other_rules(check), f"max abs {number(check.max_abs_error)}"]
    if check.kind is not OutputKind.TENSOR:
        parts[0] = f"{check.kind}, {parts[0]}"
    if check.cosine is not None and check.kind in (OutputKind.TENSOR, OutputKind.EMBEDDINGS):
        parts.append(f"cosine {cosine(check.cosine)}")
    parts += in_users_units(check)
    if check.new_nonfinite:
        parts.append(f"{check.new_nonfinite:,} new NaN or inf")
    return ", ".join(parts)


def grouped(nodes: Iterable[NodeReason], key: Callable[[NodeReason], Hashable]) -> list[list[NodeReason]]:
    """The largest group first."""
    groups = defaultdict(list)
    for node in nodes:
        groups[key(node)].append(node)
    return sorted(groups.values(), key=len, reverse=True)


def example(nodes: Sequence[NodeReason]) -> str:
    node = nodes[0]
    return "such as " * (len(nodes) > 1) + f"{node.name} ({node.op_type}): {node.reason}"


def overflowing(report: Report) -> list[TensorRange]:
    """The tensors that do not fit the dtype, the largest first."""
    limit = FORMATS[report.dtype].largest
    beyond = [tensor for tensor in report.ranges if magnitude(tensor.largest) > limit]
    return sorted(beyond, key=lambda tensor: -magnitude(tensor.largest))


def range_result(report: Report) -> str:
    if not report.ranges:
        return "not measured" + "; give samples with --data" * (report.command == "inspect")
    beyond = len(overflowing(report))
    peak = max(report.ranges, key=lambda tensor: magnitude(tensor.largest))
    return (
        f"{beyond:,} of {count(len(report.ranges), 'tensor')} beyond {report.dtype}'s limit of "
        f"{number(FORMATS[report.dtype].largest)}; the largest is {peak.name} at {number(peak.largest)}"
    )


def precision(report: Report, low: bool) -> str:
    return report.dtype if low else "fp32"
