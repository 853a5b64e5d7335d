"""Arithmetic on lengths, positions, ids and loop counters, up to where it turns into ordinary data."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from amp.graph.masks.reach import MASKING
from amp.graph.ops import BOUNDED, DOT_PRODUCTS, KEEP_WHOLE, MOVES, SHAPE_READERS
from amp.graph.patterns.steps import scalar
from amp.graph.sites import Sites
from amp.graph.view import View
from amp.model.formats import FLOAT_TYPES, FP32_WHOLE, WIDE_INTEGERS
from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule


def find(facts: Facts) -> Iterator[Finding]:
    plain = _from_small_constants(facts.view)
    yield from _carriers(facts, plain)
    yield from _loop_counters(facts.sites, plain)


def _carriers(facts: Facts, plain: set[str]) -> Iterator[Finding]:
    sites, before_softmax = facts.sites, _before_softmax(facts.view)
    whole = dict.fromkeys(_tables(facts, before_softmax), True)  # every carrier, and whether it is a whole number
    for site in sites.all.values():
        node = site.node
        carried = [name for name in site.reads if name in whole]
        if node.op in ("Cast", "CastLike") and sites.view.elem(node.inputs[0]) in WIDE_INTEGERS:
            yield Finding(site.key, f"{node.inputs[0]!r} is an integer that 16 bits may not hold")
            whole.update(dict.fromkeys(site.writes, True))
        elif node.op == "Range":
            whole.update(dict.fromkeys(site.writes, True))
        elif carried and node.op not in SHAPE_READERS:
            unmixed = all(name in whole or name in plain for name in site.reads)
            if unmixed or (any(whole[name] for name in carried) and node.op not in DOT_PRODUCTS):
                yield Finding(site.key, f"reads {carried[0]!r}, which comes from integers such as lengths or positions")
            if site.key in before_softmax and any(_is_masking(facts, name) for name in site.reads):
                continue  # flags have become a mask, whose exact value does not matter
            if node.op in MOVES and not unmixed and any(whole[name] for name in carried):
                whole.update(dict.fromkeys(site.writes, True))  # ids that travel beside other data
            elif unmixed and node.op not in BOUNDED:
                stays_whole = node.op in KEEP_WHOLE and all(whole[name] for name in carried)
                whole.update(dict.fromkeys(site.writes, stays_whole))


def _tables(facts: Facts, before_softmax: set[str]) -> Iterator[str]:
    """Stored positions or ids: whole numbers, some of which the format does not hold."""
    view, fmt = facts.view, facts.fmt
    for name, extent in facts.constants.extents.items():
        if not 1 / fmt.epsilon < extent.largest <= FP32_WHOLE or name in before_softmax:
            continue
        values = view.model.array(view.constants.get(name) or view.defaults.get(name) or facts.sites.sparse[name])
        is_exact = np.array_equal(fmt.round(values).astype(np.float32), values)
        if values.size > 1 and not is_exact and np.array_equal(np.round(values), values):
            yield name


def _before_softmax(view: View) -> set[str]:
    scores = [node.inputs[0] for node in view.nodes if node.op == "Softmax"]
    return view.upstream(scores, lambda step: step.node.op in KEEP_WHOLE)


def _is_masking(facts: Facts, name: str) -> bool:
    return abs(scalar(facts.view, name) or 0.0) >= -MASKING


def _from_small_constants(view: View) -> set[str]:
    """Scalars and vectors that are stored, and floats computed from those alone. Matrices are weights."""
    stored = {**view.constants, **view.defaults}
    plain = {name for name, tensor in stored.items() if math.prod(tensor.dims) <= max(tensor.dims, default=1)}
    for node in view.nodes:
        floats = [name for name in node.inputs if view.elem(name) in FLOAT_TYPES]
        if (floats or node.op == "ConstantOfShape") and not node.bodies and plain.issuperset(floats):
            plain.update(node.outputs)
    return plain


def _loop_counters(sites: Sites, plain: set[str]) -> Iterator[Finding]:
    """A loop state that only ever has a constant added to it stops counting at 2048 in fp16."""
    states = [site for site in sites.all.values() if site.ports and site.exits and site.reads]
    for site in states:
        step, counter = sites.writer.get(site.reads[-1]), site.writes[-1]
        if step and step.node.op in ("Add", "Sub") and set(step.reads) - plain == {counter}:
            yield Finding(site.key, f"{counter!r} counts a loop's steps")
            yield Finding(step.key, f"{counter!r} counts a loop's steps")


HAZARD = Hazard(Rule.INTEGERS, find, precedence=20, exact_weights=True)
