"""The fused ops that an attention can become, each with the operands and the mask that suit it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from amp.graph.assumptions import Assumed, Assumption
from amp.graph.nodes import Node
from amp.graph.shapes.layouts import Layout
from amp.graph.view import View
from amp.policy.targets import Fusion
from amp.prepare.editing import Emitter
from amp.prepare.fusions import rotary
from amp.prepare.fusions.attention import projections
from amp.prepare.fusions.attention.arranging import SPLIT, rearranged
from amp.prepare.fusions.attention.heads import Heads, Operand, flat, split
from amp.prepare.fusions.attention.mask_inputs import MaskInputs, Queries, filter_value, ways_to_mask
from amp.prepare.fusions.attention.matching import Attention, core_nodes, match
from amp.prepare.fusions.masking import SWALLOWING
from amp.prepare.fusions.scores import all_scores
from amp.prepare.match import Form, Kind, Match, Obstacle
from amp.prepare.record import FormId

STANDARD, JOINED, MULTI_HEAD = "Attention", "com.microsoft.Attention", "com.microsoft.MultiHeadAttention"


@dataclass(frozen=True)
class Wiring:
    """One op, and how it gets the queries, keys and values."""

    op: str
    operands: tuple[Operand, Operand, Operand]
    caches: tuple[Node, ...] = ()
    """The Concats of the keys and of the values, whose work the op takes over."""
    parts: tuple[projections.Projection, ...] = ()
    """If the op adds the biases."""
    products: tuple[Node, ...] = ()
    """If the op makes the operands itself."""
    plain: bool = False
    """Whether it is for the targets that want four axes, no cache and no groups."""

    @property
    def rotary_op(self) -> str:
        if not any(operand.turn for operand in self.operands):
            return ""
        return rotary.STANDARD if self.op == STANDARD else rotary.CONTRIB

    @property
    def absorbs(self) -> list[Node]:
        nodes = [*self.caches, *self.products]
        for operand in self.operands:
            nodes += operand.turn.nodes if operand.turn else ()
        for part in self.parts:
            nodes += part.nodes
        return nodes


def find(view: View) -> Iterator[Match]:
    for scores in view.once(all_scores):
        nodes = core_nodes(view, scores)
        if not nodes:
            continue
        named = (scores.softmax, *(node for node in nodes if node is not scores.softmax))
        try:
            attention = match(view, scores, nodes)
            yield Match(Kind.ATTENTION, attention.result.name, named, _forms(view, attention))
        except Obstacle as obstacle:
            yield Match(Kind.ATTENTION, nodes[-1].outputs[0], named, obstacle=str(obstacle))


def _forms(view: View, attention: Attention) -> list[Form]:
    forms: dict[FormId, Form] = {}

    @cache
    def maskings(*, standard: bool, with_past: bool) -> list[MaskInputs]:
        return list(ways_to_mask(attention, standard=standard, with_past=with_past))

    for wiring in _wirings(view, attention):
        for masking in maskings(standard=wiring.op == STANDARD, with_past=bool(wiring.caches)):
            if not (masking.for_exact_rows and wiring.parts):  # the queries must be whole, to be set to 0
                form = _form(attention, wiring, masking)
                forms.setdefault(form.id, form)
    if not forms:
        raise Obstacle("its mask does not vary along the keys")
    return list(forms.values())


def _wirings(view: View, attention: Attention) -> Iterator[Wiring]:
    """For each op, the one that takes most in comes first."""
    queries, keys, values = attention.queries, attention.keys, attention.values
    yield Wiring(STANDARD, (split(queries), split(keys), split(values)), plain=True)
    ungrouped = keys, values
    if keys.grouped and values.grouped and keys.grouped.sizes["H"] == values.grouped.sizes["H"]:
        ungrouped = keys.grouped, values.grouped
    for op, pair in ((STANDARD, ungrouped), (MULTI_HEAD, (keys, values))):
        for caches, new in _with_and_without_cache(view, attention, *pair):
            for turning in (True, False):
                wiring = Wiring(op, _operands(op, queries, new, turning=turning, must_be_flat=bool(caches)), caches)
                parts = projections.projections(view, wiring.operands) if op == MULTI_HEAD else []
                products = projections.shared_input_products(view, parts) if parts and not caches else []
                if products and products[0].scope is attention.node.scope:
                    yield replace(wiring, op=JOINED, parts=tuple(parts), products=tuple(products))
                if any(part.bias for part in parts):
                    yield replace(wiring, parts=tuple(parts))
                yield wiring


def _with_and_without_cache(
    view: View, attention: Attention, keys: Heads, values: Heads
) -> Iterator[tuple[tuple[Node, ...], tuple[Heads, Heads]]]:
    if keys.cache and values.cache and keys.inner and values.inner and keys.cache is not values.cache:
        caches = keys.cache, values.cache
        is_self_attention = keys.inner.sizes["S"] == attention.queries.sizes["S"]
        needs = [*attention.mask.terms, attention.queries.stops[0].name, *keys.cache.inputs, *values.cache.inputs]
        if is_self_attention and _can_take_over(view, attention, caches, needs):
            yield caches, (keys.inner, values.inner)
    yield (), (keys, values)


def _can_take_over(view: View, attention: Attention, caches: tuple[Node, ...], needs: list[str]) -> bool:
    """The op cannot make a tensor that its own inputs are made from, even by its shape alone."""
    order = view.once(_order)
    first = min(order[node] for node in caches)
    if any(node.scope is not attention.node.scope for node in caches):
        return False
    dependent = {node.outputs[0] for node in caches}
    for node in view.nodes[first : order[attention.node]]:
        if node.bodies or not dependent.isdisjoint(node.inputs):
            dependent.update(node.outputs)
    return dependent.isdisjoint(needs)


def _order(view: View) -> dict[Node, int]:
    return {node: place for place, node in enumerate(view.nodes)}


def _operands(
    op: str, queries: Heads, pair: tuple[Heads, Heads], *, turning: bool, must_be_flat: bool
) -> tuple[Operand, Operand, Operand]:
    """With three axes or with four, whichever needs fewer Transposes."""
    keys, values = pair
    as_flat = flat(queries, turning=turning), flat(keys, turning=turning), flat(values, turning=False)
    as_split = split(queries) if op == STANDARD else as_flat[0], split(keys), split(values)
    if must_be_flat and op != STANDARD:
        return as_flat
    return min(as_flat, as_split, key=lambda operands: sum(operand.transposes for operand in operands))


def _form(attention: Attention, wiring: Wiring, masking: MaskInputs) -> Form:
    features = {
        "four_axes": wiring.plain,
        "biases": wiring.op == MULTI_HEAD and wiring.parts,
        "rotary": wiring.rotary_op,
        "cache": wiring.caches,
    }
    taken = [name for name, is_taken in features.items() if is_taken]

    def suits(target: Fusion) -> bool:
        return masking.suits(target) and (wiring.op != STANDARD or wiring.plain == target.split_heads)

    return Form(
        FormId(wiring.op, (*taken, *masking.features)),
        lambda out: _build(out, attention, wiring, masking),
        (wiring.op, wiring.rotary_op) if wiring.rotary_op else (wiring.op,),
        wiring.absorbs,
        suits,
        assumes=(Assumption(Assumed.MASKED_ROWS),) if masking.inexact_rows else (),
    )


def _build(out: Emitter, attention: Attention, wiring: Wiring, masking: MaskInputs) -> None:
    mask, spelt = attention.mask, wiring.operands[0].spelt
    if wiring.products:
        data = [wiring.products[0].inputs[0], projections.joined_weight(out, wiring.products)]
    elif wiring.parts:
        data = [part.unbiased for part in wiring.parts]
    else:
        data = [operand.emit(out, wiring.rotary_op) for operand in wiring.operands]
    queries = Queries(data[0], axis=2 if spelt == SPLIT else 1)
    integers = masking.integers(out, queries) if masking.integers else ""
    bias = masking.bias(out, queries) if masking.bias else ""
    if masking.for_exact_rows and mask.may_swallow:
        data[0] = out.op("Mul", data[0], _rows_above(out, attention, SWALLOWING, spelt))

    biases = projections.joined_bias(out, wiring.parts) if wiring.parts else ""
    past = [node.inputs[0] for node in wiring.caches]
    inputs = {
        STANDARD: [*data, bias, *past],
        JOINED: [*data, biases, integers, "", bias],
        MULTI_HEAD: [*data, biases, integers, bias, *past],
    }[wiring.op]
    result = out.op(wiring.op, *inputs, **_attributes(attention, wiring, masking))
    fused = out.graph.node[-1]
    fused.output.extend(node.outputs[0] for node in wiring.caches)

    if masking.for_exact_rows and attention.zeroes_infinite_rows and mask.may_be_infinite:
        result = out.op("Mul", result, _rows_above(out, attention, -math.inf, spelt))
    target = attention.result
    rearranged(out, result, Layout.of(spelt, target.layout.sizes), target.layout)
    out.name_last(target.name, after=out.view.producer[target.name])
    out.annotate(target.name, *fused.output[1:])


def _attributes(attention: Attention, wiring: Wiring, masking: MaskInputs) -> dict[str, Any]:
    queries, keys, _ = wiring.operands
    heads = attention.queries.sizes["H"]
    attributes: dict[str, Any] = {"scale": attention.scale * queries.stop.scale * keys.stop.scale}
    if wiring.op != STANDARD:
        attributes["num_heads"] = heads
    elif queries.spelt != SPLIT:
        attributes.update(q_num_heads=heads, kv_num_heads=keys.stop.layout.sizes["H"] * keys.repeats)
    if masking.causal:
        attributes["is_causal" if wiring.op == STANDARD else "unidirectional"] = 1
    if masking.integers:
        attributes["mask_filter_value"] = filter_value(attention)
    return attributes


def _rows_above(out: Emitter, attention: Attention, level: float, spelt: str) -> str:
    """1 for each query whose mask has a value above the level, shaped to multiply a tensor of that layout."""
    mask = attention.mask
    rows = mask.rows_above(out, level)
    if spelt == SPLIT or mask.rank < 3:
        return rows
    heads = [mask.rank - 3]
    return mask.shared(out, ("by token", level), lambda: out.reduce("ReduceMax", rows, heads))
