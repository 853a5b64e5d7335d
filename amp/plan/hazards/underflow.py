"""Nodes that touch a tensor which the samples leave tiny throughout, or a divisor that gets subnormal."""

from __future__ import annotations

from collections.abc import Iterator

from amp.graph.ops import POLES, SHAPE_READERS
from amp.graph.sites import Site
from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule, lower_limit, number


def find(facts: Facts) -> Iterator[Finding]:
    sites, floor = facts.sites, lower_limit(facts.fmt)
    for key, site in sites.all.items():
        if site.node.op in SHAPE_READERS:
            continue
        for what, name in site.tensors():
            if 0 < facts.largest(name) < facts.bottom:
                yield Finding(key, f"{what} is at most {number(facts.largest(name))}, {floor}")
        for name in _subnormal_divisors(facts, site):
            falls = f"falls to {number(facts.measures.ranges[name].lowest)}, {floor}"
            yield Finding(key, f"input {name!r} {falls}")
            if name in sites.writer:
                yield Finding(sites.writer[name].key, f"output, which {site.node.op} reads, {falls}")


def _subnormal_divisors(facts: Facts, site: Site) -> Iterator[str]:
    if site.node.op in POLES and site.node.op != "Sqrt":
        name = site.node.inputs[POLES[site.node.op]]
        if name in facts.measures.ranges and 0 < facts.measures.ranges[name].lowest < facts.fmt.smallest_normal:
            yield name


HAZARD = Hazard(Rule.UNDERFLOW, find, precedence=60, needs_samples=True, rescalable=True, on_replay=True)
