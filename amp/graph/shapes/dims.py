"""Sizes that are not known until the model runs, as polynomials in symbols.

Two sizes that compare equal are equal for every input, which is what a fusion has to know.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import TypeAlias

from amp.model.formats import ENDLESS


@dataclass(frozen=True, order=True)
class Symbol:
    name: str
    origins: frozenset[str] = field(default=frozenset(), compare=False)
    """The names of the inputs' axes that it depends on."""
    at_most: Dim | None = field(default=None, compare=False)
    either: frozenset[Dim] = field(default=frozenset(), compare=False)
    """For the result of broadcasting: the sizes, one of which it is."""
    recipe: Callable[..., Dim] | None = field(default=None, compare=False)
    operands: Dims = field(default=(), compare=False)
    """What the recipe made it from. Once more is known of these, it may give something simpler."""
    may_be_negative: bool = field(default=False, compare=False)
    depth: int = field(default=0, compare=False)
    """How many recipes lie behind it, one inside the other."""


_Monomial = tuple[Symbol, ...]


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[_Monomial, int], ...]

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        return _collected([*self.terms, *terms_of(other)])

    def __mul__(self, other: Dim) -> Dim:
        products = []
        for first, factor in self.terms:
            products += [(tuple(sorted(first + second)), factor * by) for second, by in terms_of(other)]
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


def symbol(name: str, depends_on: Iterable[Dim] | None = None) -> Dim:
    """A size of its own. Without `depends_on`, it is an axis of an input."""
    return alone(Symbol(name, frozenset([name]) if depends_on is None else origins(*depends_on)))


def origins(*dims: Dim) -> frozenset[str]:
    symbols = [member for dim in dims for monomial, _ in terms_of(dim) for member in monomial]
    return frozenset[str]().union(*(member.origins for member in symbols))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def is_never_negative(dim: Dim) -> bool:
    return all(factor >= 0 and not any(s.may_be_negative for s in symbols) for symbols, factor in terms_of(dim))


def is_never_one(dim: Dim) -> bool:
    return math.gcd(*(factor for _, factor in terms_of(dim))) != 1


def are_equal(first: Dim, second: Dim) -> bool:
    """A size is never -1, which is what exporters ask."""
    gap = first - second
    if isinstance(gap, int) or is_never_negative(gap - 1) or is_never_negative(-gap - 1):
        return gap == 0
    raise ValueError("it depends on the input")


def smaller(first: Dim, second: Dim) -> Dim:
    if isinstance(first, int) and isinstance(second, int):
        return min(first, second)
    if not (is_never_negative(first) and is_never_negative(second)):
        raise ValueError("it may be negative")
    return sliced(first, 0, second) if isinstance(first, int) else sliced(second, 0, first)


def larger(first: Dim, second: Dim) -> Dim:
    if not (is_never_negative(first - second) or is_never_negative(second - first)):
        raise ValueError("it depends on the input")
    return first if is_never_negative(first - second) else second


def divided(dividend: Dim, divisor: Dim) -> Dim:
    """The quotient, rounded towards zero as ONNX has it. Where that cannot be worked out, a symbol."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if dividend * divisor >= 0 else -(-dividend // divisor)
    quotient: Dim = 0
    rest = dividend
    while rest != 0 and divisor != 0:
        (symbols, factor), (by_symbols, by) = terms_of(rest)[-1], terms_of(divisor)[-1]
        if factor % by or Counter(by_symbols) - Counter(symbols):
            break
        step = _collected([(tuple(sorted((Counter(symbols) - Counter(by_symbols)).elements())), factor // by)])
        quotient, rest = quotient + step, rest - step * divisor
    if rest == 0:
        return quotient
    signed = not (is_never_negative(dividend) and is_never_negative(divisor))
    opaque = Symbol(f"({dividend})/({divisor})", origins(dividend), may_be_negative=signed)
    return _made(opaque, divided, dividend, divisor)


def sliced(size: Dim, start: Dim, end: Dim) -> Dim:
    """The length of `[start:end]`, where neither is negative."""
    to_the_end = is_never_negative(end - size) or (isinstance(end, int) and end >= ENDLESS)
    length = (size if to_the_end else end) - start
    if to_the_end or is_never_negative(size - end):
        if isinstance(length, int):
            return max(length, 0)
        if is_never_negative(length):
            return length
    return _made(Symbol(f"({size})[{start}:{end}]", origins(size, start, end), length), sliced, size, start, end)


def last(size: Dim, count: Dim) -> Dim:
    """The length of `[-count:]`."""
    if size == count or (isinstance(count, int) and is_never_negative(size - count)):
        return count
    return _made(Symbol(f"({size})[-({count}):]", origins(size, count), at_most=count), last, size, count)


def windows(span: Dim, stride: Dim) -> Dim:
    """How many places a window takes, where it can move on by `span` from the first."""
    count = divided(span, stride) + 1
    if stride == 1 or isinstance(count, int):
        return count
    return _made(Symbol(f"windows({span},{stride})", origins(span)), windows, span, stride)


def broadcast(first: Dim, second: Dim) -> Dim:
    """The size that an elementwise op gives, for every input on which it runs."""
    if first == second or second == 1:
        return first
    if first == 1 or isinstance(second, int):
        return second
    if is_never_one(first) or is_never_one(second):
        return first if is_never_one(first) else second
    members = alternatives(first) | alternatives(second)
    members = frozenset(member for member in members if as_symbol(member).at_most not in members)
    if len(members) == 1:
        return next(iter(members))
    name = f"either({','.join(sorted(map(str, members)))})"
    return _made(Symbol(name, origins(*members), either=members), _broadcast_all, *sorted(members, key=str))


def _broadcast_all(*dims: Dim) -> Dim:
    return reduce(broadcast, dims)


def is_never_stretched(size: Dim, result: Dim) -> bool:
    """Whether broadcasting an axis of this size to `result` leaves each element in its place, or it is always 1."""
    part = as_symbol(size)
    if part.at_most == result:  # a part of something, which is cut short only where that has run out
        whole = part.operands[0]
        return whole > 1 if isinstance(whole, int) else part.recipe is last and is_never_negative(whole - result)
    return size == result or size == 1 or is_never_one(size)


def follows_from_inputs(dim: Dim) -> bool:
    return all(member.origins == {member.name} for symbols, _ in terms_of(dim) for member in symbols)


def evaluated(dim: Dim, sizes: Mapping[str, int]) -> int | None:
    """The size, if it follows from these sizes of the inputs' axes."""
    return estimated(dim, sizes, 0) if follows_from_inputs(dim) and origins(dim) <= sizes.keys() else None


def estimated(dim: Dim, sizes: Mapping[str, int], guess: int) -> int:
    """The size, with the guess for each symbol that these sizes of the inputs' axes do not settle."""

    def size_of(member: Symbol) -> int:
        if member.recipe in (divided, windows):
            dividend, divisor = (estimated(operand, sizes, guess) for operand in member.operands)
            return dividend // max(divisor, 1) + (member.recipe is windows)
        bounds = [*member.either, member.at_most] if member.at_most is not None else member.either
        return sizes.get(member.name, max((estimated(bound, sizes, guess) for bound in bounds), default=guess))

    return max(0, sum(factor * math.prod(map(size_of, symbols)) for symbols, factor in terms_of(dim)))


def terms_of(dim: Dim) -> tuple[tuple[_Monomial, int], ...]:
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


def _made(member: Symbol, recipe: Callable[..., Dim], *operands: Dim) -> Dim:
    """A name is made of other names, and would double in length with each layer, so a long one is hashed.

    Recipes are followed by recursion, so a size at the end of a very long chain forgets how it was made.
    """
    name = member.name if len(member.name) < 100 else hashlib.sha256(member.name.encode(errors="replace")).hexdigest()
    depth = 1 + max((s.depth for dim in operands for symbols, _ in terms_of(dim) for s in symbols), default=0)
    if depth > 40:
        return alone(Symbol(name, member.origins, may_be_negative=member.may_be_negative))
    return alone(replace(member, name=name, recipe=recipe, operands=operands, depth=depth))


def alone(member: Symbol) -> Dim:
    return Polynomial((((member,), 1),))


def as_symbol(dim: Dim) -> Symbol:
    """The symbol that the size is; one without a name if it is anything more."""
    (symbols, factor), *others = terms_of(dim)
    return symbols[0] if len(symbols) == 1 and factor == 1 and not others else Symbol("")


def alternatives(dim: Dim) -> frozenset[Dim]:
    """The sizes that were broadcast to give this one, or else itself."""
    return as_symbol(dim).either or frozenset([dim])
