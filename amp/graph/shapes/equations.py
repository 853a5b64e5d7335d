"""What is known to be equal among symbolic sizes."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import and_

from amp.graph.shapes.dims import (
    Dim,
    Dims,
    Symbol,
    alone,
    alternatives,
    divided,
    is_never_negative,
    origins,
    product,
    symbol,
    terms_of,
)

_MOST_UNSOLVED = 16  # what settles an equation follows within a few nodes
_MOST_CHOICES = 64


class Equations:
    """Each equation is solved for one symbol, which `resolved` then replaces."""

    def __init__(self, axes: Sequence[str], outer: Equations | None = None) -> None:
        """`axes` names the inputs' axes. Of two that are equal, the earlier one stands for both."""
        self._ranks = {axis: rank for rank, axis in enumerate(axes)}
        self.solved: dict[str, Dim] = dict(outer.solved) if outer else {}
        self._unsolved: list[Dim] = []
        self._seen: set[tuple[Dims, Dims]] = set()
        self._resolved: dict[Dim, Dim] = {}

    def resolved(self, dim: Dim) -> Dim:
        if isinstance(dim, int) or not self.solved:
            return dim
        if dim not in self._resolved:
            terms = (factor * product(map(self._symbol, symbols)) for symbols, factor in dim.terms)
            self._resolved[dim] = sum(terms)
        return self._resolved[dim]

    def equate(self, first: Dims, second: Dims, *, solve_for: str = "") -> None:
        """Learn that the two have one product. What cannot be solved yet is tried again when more is known."""
        if first == second or (first, second) in self._seen:
            return
        self._seen.add((first, second))
        waiting = [product(first) - product(second), *self._not_broadcast(first, second)]
        while waiting:
            gap = self.resolved(waiting.pop())
            if isinstance(gap, int):
                continue
            if self._solve(_without_common_factors(gap), solve_for):
                waiting, self._unsolved = waiting + self._unsolved, []
            else:
                self._unsolved = [*self._unsolved[-_MOST_UNSOLVED:], gap]

    def _not_broadcast(self, first: Dims, second: Dims) -> list[Dim]:
        """Broadcasting only makes sizes larger, so if the product is that of some of its operands, none has grown."""
        sizes, wanted = [self.resolved(size) for size in first], self.resolved(product(second))
        choices = itertools.product(*(sorted(alternatives(size), key=str) for size in sizes))
        for chosen in itertools.islice(choices, _MOST_CHOICES):
            if product(chosen) == wanted:
                return [size - own for size, own in zip(sizes, chosen, strict=True) if size != own]
        return []

    def _solve(self, gap: Dim, wanted: str) -> bool:
        """Sizes that the graph computes give way before the inputs' axes."""
        linear = [(symbols[0], factor) for symbols, factor in terms_of(gap) if len(symbols) == 1 and abs(factor) == 1]
        linear.sort(key=lambda term: (term[0].name != wanted, -self._ranks.get(term[0].name, len(self._ranks))))
        for unknown, factor in linear:
            value = alone(unknown) - gap * factor
            is_axis = unknown.name in self._ranks
            if is_axis and not all(s.name in self._ranks for symbols, _ in terms_of(value) for s in symbols):
                continue
            if is_never_negative(value) and not _mentions(value, unknown, set()):
                self.solved[unknown.name] = value
                self._resolved.clear()
                return True
        return False

    def _symbol(self, member: Symbol) -> Dim:
        if member.name in self.solved:
            return self.resolved(self.solved[member.name])
        if member.name in self._ranks:
            return alone(member)
        if member.recipe is None:
            return alone(replace(member, origins=origins(*(self.resolved(symbol(axis)) for axis in member.origins))))
        operands = tuple(map(self.resolved, member.operands))
        return alone(member) if operands == member.operands else self.resolved(member.recipe(*operands))


def _without_common_factors(gap: Dim) -> Dim:
    """A size that both sides have cancels out. Were it 0, the tensors would be empty, with nothing to get wrong."""
    terms = terms_of(gap)
    if len(terms) < 2:
        return 1
    shared = reduce(and_, (Counter(symbols) for symbols, _ in terms))
    return divided(gap, product(map(alone, shared.elements())) * math.gcd(*(factor for _, factor in terms)))


def _mentions(dim: Dim, wanted: Symbol, seen: set[Symbol]) -> bool:
    members = {member for symbols, _ in terms_of(dim) for member in symbols} - seen
    seen |= members
    return wanted in members or any(_mentions(part, wanted, seen) for member in members for part in member.operands)
