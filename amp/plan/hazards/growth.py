"""Tensors that fit in the samples but grow with a dynamic axis, such as a sum over tokens."""

from __future__ import annotations

from collections.abc import Iterator

from amp.graph.ops import SHAPE_READERS
from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule, inner_value, limit, number


def find(facts: Facts) -> Iterator[Finding]:
    growth = facts.growth
    for key, site in facts.sites.all.items():
        if site.node.op in SHAPE_READERS or key in facts.backward:
            continue
        sizes = [(what, facts.largest(name), growth.factor(name)) for what, name in site.tensors()]
        inner = facts.measures.inside.get(key, 0.0)
        sizes.append((f"{inner_value(site.node.op)} inside it", inner, growth.factor_inside(key)))
        for what, largest, factor in sizes:
            if factor > 1 and largest * factor > facts.top:
                reason = f"{what} may reach {number(largest * factor)} on longer inputs, {limit(facts.fmt)}"
                yield Finding(key, reason)


HAZARD = Hazard(Rule.GROWTH, find, precedence=55, needs_samples=True, rescalable=True, on_replay=True)
