"""Gates: limits beside the tolerance that a result has to meet."""

from __future__ import annotations

from amp.graph.work.census import Census
from amp.report.report import Gate
from amp.settings import Gates
from amp.verification.findings import Verification


def judge_gates(
    limits: Gates, census: Census, original_size: int, verification: Verification | None
) -> tuple[Gate, ...]:
    gates = []
    if limits.min_top1 is not None:
        checks = verification.outputs if verification else ()
        top1 = min((check.top1_agreement for check in checks if check.top1_agreement is not None), default=None)
        gates.append(Gate("min-top1", limits.min_top1, top1, top1 is not None and top1 >= limits.min_top1))
    if limits.min_work is not None:
        work = census.work_share
        gates.append(Gate("min-work", limits.min_work, work, work is not None and work >= limits.min_work))
    if (limit := limits.most_bytes(original_size)) is not None:
        gates.append(Gate("max-size", limit, census.size, census.size <= limit))
    return tuple(gates)
