"""What a converted model is held to."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from amp.choices import OutputKind
from amp.errors import InputError, one_line, unknown
from amp.model.formats import Format
from amp.policy.policy import matches
from amp.settings import Judging

_TOLERANCES_BY_BITS: dict[int | None, float] = {8: 0.05, 4: 0.25}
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
    margin: float | None = None
    """For choices: how clear a lead of the original's may be overturned. It takes the place of the tolerance."""
    on_average: bool = False
    """Whether scores over classes are also judged over all their vectors, as is usual for quantised weights."""


class Criteria:
    def __init__(self, judging: Judging, bits: int | None = None) -> None:
        """`bits` is the fewest that a weight has, if any is quantised."""
        self.judging, self.bits = judging, bits
        self.metric: Metric | None = _imported(judging.metric) if isinstance(judging.metric, str) else judging.metric
        self._tolerances = dict(judging.tolerance)
        self._kinds = dict(judging.judge)

    def default_tolerance(self, fmt: Format) -> float:
        return max(fmt.tolerance, _TOLERANCES_BY_BITS.get(self.bits, 0.0))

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
            elif is_float[name]:
                bounds[name] = Bound(default, inexact=inexact)
            else:
                bounds[name] = Bound(0.0, margin=self._tolerances.get("*", default))
        return {name: replace(bound, on_average=self.bits is not None) for name, bound in bounds.items()}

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
