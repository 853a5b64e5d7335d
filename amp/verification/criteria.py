"""What a converted model is held to."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from amp.errors import InputError, unknown
from amp.policy.policy import matches

Run = Callable[[Mapping[str, Any]], dict[str, Any]]
Metric = Callable[[Run], float]
"""Takes a function that runs the model on one dict of inputs, and returns a score."""


@dataclass(frozen=True)
class Bound:
    """What one output must meet. With neither part, only a changed shape or a new NaN or inf fails."""

    tolerance: float | None
    elementwise: tuple[float, float] | None = None
    """atol and rtol."""


@dataclass(frozen=True)
class Criteria:
    tolerances: Mapping[str, float] = field(default_factory=dict)
    """By pattern; "*" stands for every float output."""
    atol: float | None = None
    rtol: float | None = None
    metric: Metric | None = None
    max_drop: float | None = None
    lower_is_better: bool = False

    def __post_init__(self) -> None:
        given = [("--tolerance", value) for value in self.tolerances.values()]
        for flag, value in (
            *given,
            ("--atol", self.atol),
            ("--rtol", self.rtol),
            ("--max-drop", self.max_drop),
        ):
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise InputError(f"{flag} must be a finite number, 0 or more, not {value!r}")
        if (self.metric is None) != (self.max_drop is None):
            raise InputError("--metric and --max-drop go together")

    def check_names(self, outputs: Sequence[str]) -> None:
        for pattern in self.tolerances:
            if not any(matches(pattern, [name]) for name in outputs):
                raise unknown("output", pattern, outputs, where="--tolerance")

    def named_tolerance(self, name: str) -> float | None:
        if name in self.tolerances:
            return self.tolerances[name]
        found = [value for pattern, value in self.tolerances.items() if pattern != "*" and matches(pattern, [name])]
        return found[-1] if found else None

    def forgives(self, name: str) -> bool:
        """Whether the user accepts differences in this output, should it hold integers."""
        return bool(self.metric or self.named_tolerance(name))

    def bound(self, name: str, is_float: bool, default: float) -> Bound:
        named = self.named_tolerance(name)
        if not is_float:
            return Bound(0.0 if named is None and not self.metric else named)
        given = self.tolerances.get("*") if named is None else named
        if self.atol is not None or self.rtol is not None:
            return Bound(given, (self.atol or 0.0, self.rtol or 0.0))
        return Bound(default if given is None and not self.metric else given)

    def drop(self, original: float, converted: float) -> float:
        lost = converted - original if self.lower_is_better else original - converted
        return math.inf if math.isnan(lost) else lost
