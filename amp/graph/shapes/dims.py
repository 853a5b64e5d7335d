"""Sizes that are not known until the model runs, as polynomials in symbols.

Two sizes that compare equal are equal for every input, which is what a fusion has to know.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TypeAlias


@dataclass(frozen=True, order=True)
class Symbol:
    name: str
    origins: frozenset[str] = field(default=frozenset(), compare=False)
    """The names of the inputs' axes that it depends on."""
    at_most: Dim | None = field(default=None, compare=False)
    either: frozenset[Dim] = field(default=frozenset(), compare=False)
    """For the result of broadcasting: the sizes, one of which it is."""


_Monomial = tuple[Symbol, ...]


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[_Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _collected([*self.terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        products = []
        for first, factor in self.terms:
            products += [(tuple(sorted(first + second)), factor * by) for second, by in _terms(other)]
        return _collected(products)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __str__(self) -> str:
        return "+".join("*".join([str(factor), *(s.name for s in symbols)]) for symbols, factor in self.terms)


Dim: TypeAlias = int | Polynomial
Dims = tuple[Dim, ...]


def symbol(name: str, depends_on: Iterable[Dim] | None = None, *, at_most: Dim | None = None) -> Dim:
    """A size of its own. Without `depends_on`, it is an axis of an input."""
    if depends_on is None:
        return _alone(Symbol(name, frozenset([name])))
    return _alone(Symbol(_short(name), origins(*depends_on), at_most))


def origins(*dims: Dim) -> frozenset[str]:
    symbols = [member for dim in dims for monomial, _ in _terms(dim) for member in monomial]
    return frozenset[str]().union(*(member.origins for member in symbols))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def is_never_negative(dim: Dim) -> bool:
    return all(factor >= 0 for _, factor in _terms(dim))


def divided(dividend: Dim, divisor: Dim) -> Dim:
    """The quotient, rounded towards zero as ONNX has it. Where that cannot be worked out, a symbol."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return math.trunc(dividend / divisor) if dividend % divisor else dividend // divisor
    quotient: Dim = 0
    rest = dividend
    while rest != 0 and divisor != 0:
        (symbols, factor), (by_symbols, by) = _terms(rest)[-1], _terms(divisor)[-1]
        if factor % by or Counter(by_symbols) - Counter(symbols):
            break
        step = _collected([(tuple(sorted((Counter(symbols) - Counter(by_symbols)).elements())), factor // by)])
        quotient, rest = quotient + step, rest - step * divisor
    return quotient if rest == 0 else symbol(f"({dividend})/({divisor})", [dividend])


def broadcast(first: Dim, second: Dim) -> Dim:
    """The size that an elementwise op gives, for every input on which it runs."""
    if first == second or second == 1:
        return first
    if first == 1 or isinstance(second, int):
        return second
    if isinstance(first, int):
        return first
    members = alternatives(first) | alternatives(second)
    members = frozenset(member for member in members if _as_symbol(member).at_most not in members)
    if len(members) == 1:
        return next(iter(members))
    name = f"either({','.join(sorted(map(str, members)))})"
    return _alone(Symbol(_short(name), origins(*members), either=members))


def broadcast_shapes(first: Dims, second: Dims) -> Dims:
    if first == second:
        return first
    pairs = zip_longest(reversed(first), reversed(second), fillvalue=1)
    return tuple(reversed([broadcast(*pair) for pair in pairs]))


def follows_from_inputs(dim: Dim) -> bool:
    return all(member.origins == {member.name} for symbols, _ in _terms(dim) for member in symbols)


def evaluated(dim: Dim, sizes: Mapping[str, int]) -> int | None:
    """The size, if it follows from these sizes of the inputs' axes."""
    return estimated(dim, sizes, 0) if follows_from_inputs(dim) and origins(dim) <= sizes.keys() else None


def estimated(dim: Dim, sizes: Mapping[str, int], guess: int) -> int:
    """The size, with the guess for each symbol that these sizes of the inputs' axes do not settle."""

    def size_of(member: Symbol) -> int:
        bounds = [*member.either, member.at_most] if member.at_most is not None else member.either
        return sizes.get(member.name, max((estimated(bound, sizes, guess) for bound in bounds), default=guess))

    return max(0, sum(factor * math.prod(map(size_of, symbols)) for symbols, factor in _terms(dim)))


def _terms(dim: Dim) -> tuple[tuple[_Monomial, int], ...]:
    if isinstance(dim, Polynomial):
        return dim.terms
    return (((), int(dim)),)


def _collected(terms: Iterable[tuple[_Monomial, int]]) -> Dim:
    """Terms are ordered by degree, so that the last one leads a division."""
    factors: dict[_Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = sorted((term for term in factors.items() if term[1]), key=lambda term: (len(term[0]), term[0]))
    if not kept or not kept[-1][0]:
        return factors.get((), 0)
    return Polynomial(tuple(kept))


def _short(name: str) -> str:
    """A name is made of other names, and would double in length with each layer."""
    return name if len(name) < 100 else hashlib.sha256(name.encode(errors="replace")).hexdigest()


def _alone(member: Symbol) -> Dim:
    return Polynomial((((member,), 1),))


def _as_symbol(dim: Dim) -> Symbol:
    (symbols, factor), *others = _terms(dim)
    return symbols[0] if len(symbols) == 1 and factor == 1 and not others else Symbol("")


def alternatives(dim: Dim) -> frozenset[Dim]:
    """The sizes that were broadcast to give this one, or else itself."""
    return _as_symbol(dim).either or frozenset([dim])
