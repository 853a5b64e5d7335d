"""Saying so when a right result is of no use."""

from __future__ import annotations

from collections.abc import Iterator

from amp.report.report import Report
from amp.report.wording import is_smaller

_SLOWER = 1.05  # of the original's time; less than that is noise


def why_no_gain(report: Report, *more: str) -> str | None:
    return "; ".join([*_on_time(report), *more, *_on_size(report)]) or None


def _on_time(report: Report) -> Iterator[str]:
    """A measured time beats any count."""
    timed = report.verification.provider if report.verification else None
    if timed:
        if timed.converted_ms > _SLOWER * timed.original_ms:
            yield f"it is slower on {timed.name}: {timed.converted_ms:.3g} ms, from {timed.original_ms:.3g}"
        return
    if not is_smaller(report) and report.census and not report.census.work_share:
        yield "no matmul or convolution is in 16 bits"


def _on_size(report: Report) -> Iterator[str]:
    if report.census and report.original_size and not is_smaller(report):
        yield f"it is no smaller, at {report.census.size / report.original_size:.0%} of the original's size"
