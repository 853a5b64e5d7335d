"""Taking a mask apart into what fused ops know by name: a causal order, a window, and padding."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import permutations
from typing import NamedTuple

import numpy as np

from amp.graph.masks.cases import Cases, Element, NotNegative, combined
from amp.graph.ops import MOVES
from amp.graph.shapes.dims import Dim, alternatives, is_never_negative, origins
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.prepare.fusions.attention.matching import Attention
from amp.prepare.fusions.masking import BATCH, HEAD, KEY, QUERY

_HANDS_ON = (MOVES - {"Concat", "Pad", "If", "Loop", "Scan"}) | {"Cast", "Resize", "Not", "Equal", "Greater"}


class PaddingFlags(NamedTuple):
    """A tensor of two values, one of which marks the tokens that are kept."""

    element: Element
    keeps_higher: bool

    @property
    def is_of_keys(self) -> bool:
        return [place for place in self.element.index or () if place != 0] in ([KEY], [BATCH, KEY])

    @property
    def middle(self) -> float:
        return (max(self.element.levels[0], -3e38) + self.element.levels[1]) / 2


@dataclass(frozen=True)
class MaskParts:
    """A query sees a key only if every part lets it."""

    causal: bool = False
    window: int = 0
    """How many keys a query sees, its own among them; 0 for no limit."""
    padding: tuple[PaddingFlags, ...] = ()

    @property
    def only_padding(self) -> PaddingFlags | None:
        """The padding of the keys, if that is the whole mask."""
        is_alone = not self.causal and not self.window and len(self.padding) == 1
        return self.padding[0] if is_alone and self.padding[0].is_of_keys else None


def mask_parts(attention: Attention) -> MaskParts | None:
    """None if the mask is anything more than those parts."""
    mask, parts = attention.mask, MaskParts()
    if not mask.steps or (mask.cases and not mask.cases.facts and not mask.may_mask):
        return parts
    kept = combined(lambda values: values == 0, [_possible(mask.cases)]) if mask.masking_levels else None
    if kept is None or np.count_nonzero(kept.values) != 1:
        return None
    # How far the key lies behind the query. The queries are the last of the keys.
    behind = QUERY + attention.keys.sizes["S"] - attention.queries.sizes["S"] - KEY
    for fact, place in zip(kept.facts, np.argwhere(kept.values)[0], strict=True):
        if isinstance(fact, NotNegative):
            margin: Dim = fact.amount if place else -fact.amount - 1
            furthest = margin + behind
            if margin == behind:
                parts = replace(parts, causal=True)
            elif isinstance(furthest, int) and furthest >= 0 and not parts.window:
                parts = replace(parts, window=furthest + 1)
            else:
                return None
        elif _is_by_token(fact):
            parts = replace(parts, padding=(*parts.padding, PaddingFlags(fact, keeps_higher=bool(place))))
        else:
            return None
    return parts


def is_as_large(view: View, attention: Attention, flags: PaddingFlags) -> bool:
    """Whether the flags can stand in for the mask. They cannot if the graph reads only a part of them."""
    wanted = {0: 1, BATCH: attention.queries.sizes["B"], KEY: attention.keys.sizes["S"]}
    sizes = zip(flags.element.index or (), symbolic(view).shapes[flags.element.tensor], strict=True)
    return all(size == 1 or alternatives(size) <= alternatives(wanted[place]) for place, size in sizes)


def given_as(view: View, flags: PaddingFlags) -> str:
    """The model's input that the flags are read from; empty for computed ones, of which --padding says nothing."""
    name = flags.element.tensor
    while name in view.producer and view.producer[name].op in _HANDS_ON:
        name = view.producer[name].inputs[0]
    return name if any(value.name == name for value in view.root.graph.input) else ""


def _possible(cases: Cases | None) -> Cases | None:
    """Where one comparison implies another, as with two triangles, the case that cannot occur makes no difference."""
    if cases is None:
        return None
    values = cases.values.copy()
    amounts = {axis: fact.amount for axis, fact in enumerate(cases.facts) if isinstance(fact, NotNegative)}
    for strict, lenient in permutations(amounts, 2):
        if is_never_negative(amounts[lenient] - amounts[strict]):
            pair = np.moveaxis(values, (strict, lenient), (0, 1))
            pair[1, 0] = pair[1, 1]
    return Cases(cases.facts, values)


def _is_by_token(fact: Element) -> bool:
    """Whether it varies along the keys or along the queries, but not along both. The heads may be part of the batch."""
    places = [place for place in fact.index or () if origins(place) - origins(BATCH, HEAD)]
    return len(fact.levels) == 2 and places in ([KEY], [QUERY])
