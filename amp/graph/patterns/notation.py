"""A notation in which a pattern of nodes reads as its formula.

    x, slope = value("x"), value("slope", where=is_scalar)
    SILU = x * op("Sigmoid", x * slope | x)

`+`, `-`, `*`, `/` and `**` stand for their ops, and a plain number for a constant with that value. Add and Mul
match their operands in either order. `a | b` is either, `a` first. A name stands for one value wherever it occurs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from amp.graph.nodes import Node
from amp.graph.patterns.steps import made_by, scalar
from amp.graph.view import View

_COMMUTATIVE = ("Add", "Mul")


class Binding(NamedTuple):
    """One way in which a pattern fits."""

    values: Mapping[str, str]
    """The graph's values, by the pattern's names."""
    nodes: tuple[Node, ...]
    """Each comes after those that it reads, so the last one gives the result."""


@dataclass(frozen=True)
class Pattern:
    extend: Callable[[View, str, Binding], Iterator[Binding]]
    """Given a value and what is bound so far, yields each binding under which the pattern makes that value."""

    def bindings(self, view: View, result: str) -> Iterator[Binding]:
        return self.extend(view, result, Binding({}, ()))

    def __or__(self, other: Pattern) -> Pattern:
        def either(view: View, name: str, so_far: Binding) -> Iterator[Binding]:
            yield from self.extend(view, name, so_far)
            yield from other.extend(view, name, so_far)

        return Pattern(either)

    def __add__(self, other: Pattern | float) -> Pattern:
        return op("Add", self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return op("Sub", self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return op("Mul", self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return op("Div", self, other)

    def __pow__(self, other: Pattern | float) -> Pattern:
        return op("Pow", self, other)

    def __radd__(self, number: float) -> Pattern:
        return op("Add", number, self)

    def __rsub__(self, number: float) -> Pattern:
        return op("Sub", number, self)

    def __rmul__(self, number: float) -> Pattern:
        return op("Mul", number, self)

    def __rtruediv__(self, number: float) -> Pattern:
        return op("Div", number, self)

    def __neg__(self) -> Pattern:
        return op("Neg", self)


def value(label: str, made: Pattern | None = None, where: Callable[[View, str], bool] | None = None) -> Pattern:
    """Names a value: any, or one that `made` makes, if `where` holds for it."""

    def extend(view: View, name: str, so_far: Binding) -> Iterator[Binding]:
        if label in so_far.values:
            if so_far.values[label] == name:
                yield so_far
        elif where is None or where(view, name):
            bound = Binding({**so_far.values, label: name}, so_far.nodes)
            yield from made.extend(view, name, bound) if made else [bound]

    return Pattern(extend)


def op(ops: str, *operands: Pattern | float) -> Pattern:
    """A node of this op, or of one of "Slice Split", whose first inputs are these. It may have more."""
    patterns = [operand if isinstance(operand, Pattern) else _number(operand) for operand in operands]
    names = ops.split()

    def extend(view: View, name: str, so_far: Binding) -> Iterator[Binding]:
        node = made_by(view, name, *names)
        if node is None or len(node.inputs) < len(patterns):
            return
        for inputs in (node.inputs, node.inputs[::-1]) if node.op in _COMMUTATIVE else (node.inputs,):
            for values, nodes in _each(view, patterns, inputs, so_far):
                yield Binding(values, nodes if node in nodes else (*nodes, node))

    return Pattern(extend)


def is_scalar(view: View, name: str) -> bool:
    return scalar(view, name) is not None


def _number(number: float) -> Pattern:
    return Pattern(lambda view, name, so_far: iter([so_far] if scalar(view, name) == number else []))


def _each(view: View, patterns: Sequence[Pattern], names: Sequence[str], so_far: Binding) -> Iterator[Binding]:
    if not patterns:
        yield so_far
        return
    for binding in patterns[0].extend(view, names[0], so_far):
        yield from _each(view, patterns[1:], names[1:], binding)
