"""The geometry of the HTML page's charts: tensors in graph order, on a logarithmic scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from amp.model.formats import FORMATS
from amp.report import wording
from amp.report.report import Report

# Dots of one style within one cell of this grid hide each other, so only the highest is drawn.
_COLUMNS, _ROWS = 160, 40
# Percent from the top. The scale has no place for inf and 0, so each gets a row outside it.
_INF_ROW, _TOP, _BOTTOM, _ZERO_ROW = 3.0, 11.0, 89.0, 97.0
# A limit further than this from every value is left out: bf16's would flatten the rest.
_REACH_DECADES = 12
_MAX_TICKS = 7
# A mask would flatten the rest too, so it shares the row of inf: it is this large, or lies beyond a gap of
# so many decades, which starts above most values and no lower than the decade in which fp16 ends.
_ALWAYS_OFF_THE_SCALE = 1e29
_GAP_DECADES, _GAP_FROM = 4, 1e4


class Dot(NamedTuple):
    x: float
    y: float
    style: str
    label: str


class GridLine(NamedTuple):
    y: float
    label: str


@dataclass(frozen=True)
class Chart:
    """Positions are percentages of the plot's width and height."""

    dots: list[Dot]
    ticks: list[GridLine]
    limits: list[GridLine]
    legend: dict[str, str]
    tensors: int


class _Point(NamedTuple):
    name: str
    op_type: str
    value: float
    style: str


@dataclass(frozen=True)
class _Scale:
    lowest_decade: int
    highest_decade: int
    off_the_scale: float

    def place(self, value: float) -> float:
        if value == 0 or value >= self.off_the_scale:
            return _ZERO_ROW if value == 0 else _INF_ROW
        return self._place_decade(math.log10(value))

    def ticks(self) -> list[GridLine]:
        step = math.ceil((self.highest_decade - self.lowest_decade + 1) / _MAX_TICKS)
        decades = [d for d in range(self.lowest_decade, self.highest_decade + 1) if d % step == 0]
        return [GridLine(self._place_decade(d), f"{10**d:g}" if -3 < d < 4 else f"1e{d}") for d in decades]

    def _place_decade(self, decade: float) -> float:
        share = (decade - self.lowest_decade) / (self.highest_decade - self.lowest_decade)
        return round(_BOTTOM - share * (_BOTTOM - _TOP), 2)


def range_chart(report: Report) -> Chart | None:
    fmt = FORMATS[report.dtype]
    points = []
    for tensor in report.ranges:
        value = wording.magnitude(tensor.largest)
        style = "wide" if not tensor.low else "bad" if value > fmt.largest else "low"
        points.append(_Point(tensor.name, tensor.op_type, value, style))
    limits = {
        f"{fmt.name} ends at {wording.number(fmt.largest)}": fmt.largest,
        f"smallest normal {wording.number(fmt.smallest_normal)}": fmt.smallest_normal,
    }
    held = "would be" if report.command == "inspect" else "held in"
    legend = {"low": f"{held} {fmt.name}", "wide": f"{held} fp32", "bad": f"overflows in {fmt.name}"}
    return _chart(points, limits, legend)


def depth_chart(report: Report) -> Chart | None:
    if report.verification is None:
        return None
    tolerances = [check.tolerance for check in report.verification.outputs if check.tolerance]
    tolerance = min(tolerances, default=FORMATS[report.dtype].tolerance)
    points = []
    for tensor in report.verification.depth:
        error = wording.magnitude(tensor.error)
        points.append(_Point(tensor.name, tensor.op_type, error, "bad" if error > tolerance else "low"))
    label = f"{'output' if tolerances else 'default'} tolerance"
    legend = {"low": f"within the {label}", "bad": "beyond it"}
    return _chart(points, {f"{label} {wording.number(tolerance)}": tolerance}, legend)


def _chart(points: Sequence[_Point], limits: dict[str, float], legend: dict[str, str]) -> Chart | None:
    if not points:
        return None
    off_the_scale = _off_the_scale([point.value for point in points])
    decades = [math.log10(point.value) for point in points if 0 < point.value < off_the_scale] or [0.0]
    lowest, highest = min(decades) - _REACH_DECADES, max(decades) + _REACH_DECADES
    near = {label: limit for label, limit in limits.items() if lowest <= math.log10(limit) <= highest}
    near = {label: limit for label, limit in near.items() if limit < off_the_scale}
    decades += map(math.log10, near.values())
    scale = _Scale(math.floor(min(decades)), math.floor(max(decades)) + 1, off_the_scale)
    dots = _dots(points, scale)
    rows = {dot.y for dot in dots}
    styles = {dot.style for dot in dots}
    has_huge = any(off_the_scale <= point.value < math.inf for point in points)
    outer_rows = (GridLine(_INF_ROW, "huge" if has_huge else "inf"), GridLine(_ZERO_ROW, "0"))
    return Chart(
        dots=dots,
        ticks=scale.ticks() + [row for row in outer_rows if row.y in rows],
        limits=[GridLine(scale.place(limit), label) for label, limit in near.items()],
        legend={style: meaning for style, meaning in legend.items() if style in styles},
        tensors=len(points),
    )


def _off_the_scale(values: Sequence[float]) -> float:
    """The least value that goes in the top row."""
    upper_half = sorted(values)[(len(values) - 1) // 2 :]
    for below, above in pairwise(upper_half):
        if above > max(below, _GAP_FROM) * 10**_GAP_DECADES:
            return min(above, _ALWAYS_OFF_THE_SCALE)
    return _ALWAYS_OFF_THE_SCALE


def _dots(points: Sequence[_Point], scale: _Scale) -> list[Dot]:
    cells = {}
    for index, point in sorted(enumerate(points), key=lambda entry: entry[1].value):
        x, y = round(100 * (index + 0.5) / len(points), 2), scale.place(point.value)
        cells[int(x * _COLUMNS / 100), int(y * _ROWS / 100), point.style] = x, y, point
    dots = [
        Dot(x, y, point.style, f"{point.name} ({point.op_type}): {wording.number(point.value)}")
        for x, y, point in cells.values()
    ]
    # The rare styles go on top.
    return sorted(dots, key=lambda dot: ("low", "wide", "bad").index(dot.style))
