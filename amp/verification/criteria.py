"""What a converted model is held to."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from amp.choices import OutputKind
from amp.errors import InputError, one_line, unknown
from amp.policy.policy import matches
from amp.settings import Judging

_Value = TypeVar("_Value")
Run = Callable[[Mapping[str, Any]], dict[str, Any]]
Metric = Callable[[Run], float]
"""Takes a function that runs the model on one dict of inputs, and returns a score."""


@dataclass(frozen=True)
class Bound:
    """What one output must meet. With neither part, only a changed shape or a new NaN or inf fails."""

    tolerance: float | None
    elementwise: tuple[float, float] | None = None
    """atol and rtol."""
    inexact: float | None = None
    """The share of a float output's whole numbers, such as ids, that may differ; None for any."""


class Criteria:
    def __init__(self, judging: Judging) -> None:
        self.judging = judging
        self.metric: Metric | None = _imported(judging.metric) if isinstance(judging.metric, str) else judging.metric
        self._tolerances = dict(judging.tolerance)
        self._kinds = dict(judging.judge)

    def check_names(self, outputs: Sequence[str]) -> None:
        for flag, patterns in (("--tolerance", self._tolerances), ("--judge", self._kinds)):
            for pattern in patterns:
                if not any(matches(pattern, [name]) for name in outputs):
                    raise unknown("output", pattern, outputs, where=flag)

    def kind_of(self, name: str) -> OutputKind | None:
        """What the user says that the output is."""
        return _named(self._kinds, name) or self._kinds.get("*")

    def forgives(self, name: str) -> bool:
        """Whether the user accepts differences in this output, should it hold integers."""
        return bool(self.metric or _named(self._tolerances, name))

    def bounds(
        self, is_float: Mapping[str, bool], default: float, *, ignoring_metric: bool, hidden: Collection[str] = ()
    ) -> dict[str, Bound]:
        """What each output must meet. A metric takes the place of the defaults, and `hidden` outputs have none."""
        by_metric = self.metric is not None and not ignoring_metric
        atol, rtol = self.judging.atol, self.judging.rtol
        bounds = {}
        for name in is_float:
            tolerance = named = _named(self._tolerances, name)
            # A bare tolerance is for the float outputs; where there are none, it can only be meant for the others.
            if tolerance is None and (is_float[name] or not any(is_float.values())):
                tolerance = self._tolerances.get("*")
            inexact = named if named is not None or by_metric else 0.0
            if name in hidden and named is None:
                bounds[name] = Bound(None)
            elif is_float[name] and (atol is not None or rtol is not None):
                bounds[name] = Bound(tolerance, (atol or 0.0, rtol or 0.0))
            elif tolerance is not None or by_metric:
                bounds[name] = Bound(tolerance, inexact=inexact)
            else:
                bounds[name] = Bound(default if is_float[name] else 0.0, inexact=inexact)
        return bounds

    def metric_score(self, original: float, converted: float) -> float:
        """How much worse the metric got, in units of what is allowed."""
        drop = converted - original if self.judging.lower_is_better else original - converted
        if math.isnan(drop):
            return math.inf
        if drop <= 0:
            return 0.0
        return round(drop / self.judging.max_drop, 9) if self.judging.max_drop else 2 + drop


def _named(by_pattern: Mapping[str, _Value], name: str) -> _Value | None:
    """The value given for the name itself, or else for the last pattern that matches it; never the bare one."""
    if name in by_pattern:
        return by_pattern[name]
    found = [value for pattern, value in by_pattern.items() if pattern != "*" and matches(pattern, [name])]
    return found[-1] if found else None


def _imported(spelt: str) -> Metric:
    module, _, name = spelt.partition(":")
    try:
        return cast(Metric, getattr(importlib.import_module(module.removesuffix(".py")), name))
    except Exception as error:  # the user's module may raise anything
        raise InputError(f"--metric {spelt}: {type(error).__name__}: {one_line(error)}") from error
