"""Arithmetic on lengths, positions and loop counters, up to where it turns into ordinary data."""

from __future__ import annotations

import math
from collections.abc import Iterator

from amp.graph.ops import BOUNDED, DOT_PRODUCTS, KEEP_WHOLE, SHAPE_READERS
from amp.graph.sites import Sites
from amp.graph.view import View
from amp.model.formats import FLOAT_TYPES, WIDE_INTEGERS
from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule


def find(facts: Facts) -> Iterator[Finding]:
    plain = _from_small_constants(facts.view)
    yield from _carriers(facts.sites, plain)
    yield from _loop_counters(facts.sites, plain)


def _carriers(sites: Sites, plain: set[str]) -> Iterator[Finding]:
    whole: dict[str, bool] = {}  # every carrier, and whether it still is a whole number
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
            if unmixed and node.op not in BOUNDED:
                stays_whole = node.op in KEEP_WHOLE and all(whole[name] for name in carried)
                whole.update(dict.fromkeys(site.writes, stays_whole))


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
