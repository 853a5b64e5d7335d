"""The geometry of the HTML page's charts of a quantised model. Positions are percentages of the plot."""

from __future__ import annotations

import math
from typing import NamedTuple

from amp.report import wording
from amp.report.charts import Dot, GridLine
from amp.report.report import Report

_TOP, _BOTTOM, _SIDE = 10.0, 86.0, 8.0


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    style: str
    label: str


class SizeChart(NamedTuple):
    dots: list[Dot]
    errors: list[GridLine]
    sizes: list[GridLine]
    """Each with its place from the left."""


def layer_bars(report: Report) -> list[Bar]:
    """A bar is as wide as its weight has values, and as high as they have bits, so its area is its size."""
    weights = report.census.weights if report.census else ()
    total, most = sum(weight.elements for weight in weights), max((weight.bits for weight in weights), default=0)
    bars, x = [], 0.0
    for weight in weights:
        width = 100 * weight.elements / total
        label = f"{weight.name}: {weight.elements:,} values in {weight.bits} bits"
        style = "wide" if weight.bits > 8 else "mid" if weight.bits == 8 else "low"
        bars.append(Bar(round(x, 3), round(width, 3), 100 * weight.bits / most, style, label))
        x += width
    return bars


def size_chart(report: Report) -> SizeChart | None:
    """The sizes that the search tried, and the result as the verdict saw it."""
    found, census = report.verification, report.census
    if not (found and found.outputs and census and census.weights and report.original_size):
        return None
    points = [(trial.size, trial.error, "wide" if trial.score <= 1 else "bad") for trial in report.size_trials]
    points.append((census.size, max(check.error for check in found.outputs), "low"))
    points = [point for point in points if math.isfinite(point[1])]
    if not points:
        return None
    least, most = 0.9 * min(size for size, _, _ in points), 1.1 * max(size for size, _, _ in points)
    worst, original = max(error for _, error, _ in points) or 1, report.original_size

    def across(size: float) -> float:
        return round(_SIDE + (100 - 2 * _SIDE) * (size - least) / (most - least), 2)

    def down(error: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * error / worst, 2)

    dots = [
        Dot(across(size), down(error), style, f"{wording.size(size)}: an error of {wording.number(error)}")
        for size, error, style in points
    ]
    errors = [GridLine(down(error), f"{error:.2g}") for error in (0, worst / 2, worst)]
    sizes = [GridLine(across(size), f"{size / original:.1%}") for size in (least, (least + most) / 2, most)]
    return SizeChart(dots, errors, sizes)
