"""Gates: limits beside the tolerance that a result has to meet."""

from __future__ import annotations

import re
from dataclasses import dataclass

from amp.errors import InputError
from amp.graph.census import Census
from amp.pipeline.options import Options
from amp.report.report import Gate
from amp.verification.findings import Verification

_UNITS = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_AMOUNT = re.compile(r"\s*(\d*\.?\d+(?:e[+-]?\d+)?)\s*(%|[a-z]*)\s*")


@dataclass(frozen=True)
class Gates:
    min_top1: float | None
    min_work: float | None
    max_size: float | None
    """Up to 1, a share of the original's size; above, bytes."""

    @classmethod
    def of(cls, options: Options) -> Gates:
        if "min_top1" in options and not options.get("verify", True):
            raise InputError("--min-top1 needs verification; drop --no-verify")
        return cls(
            *(_amount(key, options[key]) if key in options else None for key in ("min_top1", "min_work", "max_size"))
        )

    def judge(self, census: Census, original_size: int, verification: Verification | None) -> tuple[Gate, ...]:
        gates = []
        if self.min_top1 is not None:
            checks = verification.outputs if verification else ()
            top1 = min((c.top1_agreement for c in checks if c.top1_agreement is not None), default=None)
            gates.append(Gate("min-top1", self.min_top1, top1, top1 is not None and top1 >= self.min_top1))
        if self.min_work is not None:
            work = census.work_share
            gates.append(Gate("min-work", self.min_work, work, work is not None and work >= self.min_work))
        if self.max_size is not None:
            limit = self.max_size * original_size if self.max_size <= 1 else self.max_size
            gates.append(Gate("max-size", limit, census.size, census.size <= limit))
        return tuple(gates)


def _amount(key: str, value: object) -> float:
    match = _AMOUNT.fullmatch(str(value).lower())
    units = {"": 1, "%": 0.01, **(_UNITS if key == "max_size" else {})}
    if match and match[2] in units:
        amount = float(match[1]) * units[match[2]]
        if amount <= 1 or (key == "max_size" and match[2] != "%"):
            return amount
    example = "0.52, 52% or 300MB" if key == "max_size" else "0.99 or 99%"
    raise InputError(f"--{key.replace('_', '-')}: {value!r} is not a limit such as {example}")
