"""Saying so when a right result is of no use."""

from __future__ import annotations

from collections.abc import Iterator

from amp.report.report import Report

_NO_SMALLER = 0.98  # of the original's size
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
    # Products in 16 bits are faster whatever the bytes, so only a model with none can be no cheaper.
    before, after = report.original_traffic, report.traffic
    if report.census and not report.census.work_share and before and after and after.bytes_moved >= before.bytes_moved:
        yield "it is no cheaper to run: no product is in 16 bits, and it moves no fewer bytes"


def _on_size(report: Report) -> Iterator[str]:
    if report.census and report.original_size and report.census.size > _NO_SMALLER * report.original_size:
        yield f"it is no smaller, at {report.census.size / report.original_size:.0%} of the original's size"
