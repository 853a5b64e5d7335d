"""What a mask holds, worked out from the graph alone, so that it is true of every input.

An element of a mask depends on a few facts, such as "this key is padding" or "this key comes after this
query". `Cases` is the table of the element's value for each combination of those facts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from amp.graph.shapes.dims import Dim, Dims, is_never_negative
from amp.model.formats import Array

_MOST_CASES = 256


@dataclass(frozen=True)
class Element:
    """An element of a tensor of which only the possible values are known."""

    tensor: str
    index: Dims | None
    levels: tuple[float, ...]


@dataclass(frozen=True)
class NotNegative:
    """Whether a sum of positions and sizes is at least 0."""

    amount: Dim
    levels: ClassVar[tuple[float, ...]] = (0.0, 1.0)


Fact = Element | NotNegative


@dataclass(frozen=True, eq=False)
class Cases:
    facts: tuple[Fact, ...]
    values: Array
    """With an axis for each fact, along which its levels lie."""

    @classmethod
    def always(cls, value: float) -> Cases:
        with np.errstate(over="ignore"):
            return cls((), np.array(value, np.float32))

    @classmethod
    def of(cls, fact: Fact) -> Cases:
        if isinstance(fact, NotNegative) and is_never_negative(fact.amount):
            return cls.always(1)
        if len(fact.levels) == 1:
            return cls.always(fact.levels[0])
        return cls((fact,), np.array(fact.levels, np.float32))

    @property
    def levels(self) -> tuple[float, ...]:
        return tuple(np.unique(self.values).tolist())


def combined(function: Callable[..., Any], operands: Sequence[Cases | None]) -> Cases | None:
    """The table of an elementwise function, without the facts that make no difference to it."""
    known = [operand for operand in operands if operand is not None]
    facts = list(dict.fromkeys(fact for operand in known for fact in operand.facts))
    if len(known) < len(operands) or math.prod(len(fact.levels) for fact in facts) > _MOST_CASES:
        return None
    with np.errstate(all="ignore"):
        values = np.asarray(function(*(_over(operand, facts) for operand in known)), np.float32)
    if np.isnan(values).any():
        return None
    for axis in reversed(range(len(facts))):
        if (values == values.take([0], axis)).all():
            values = np.asarray(values.take(0, axis))
            del facts[axis]
    return Cases(tuple(facts), values)


def _over(cases: Cases, facts: list[Fact]) -> Array:
    """Its values, with an axis for each of these facts."""
    order = sorted(range(len(cases.facts)), key=lambda axis: facts.index(cases.facts[axis]))
    return cases.values.transpose(order).reshape([len(fact.levels) if fact in cases.facts else 1 for fact in facts])
