"""Values that get too small: throughout a tensor, in a divisor or an epsilon, or on their way into a Log."""

from __future__ import annotations

from collections.abc import Iterator

from amp.graph.ops import POLES, SHAPE_READERS
from amp.graph.sites import Site
from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule, lower_limit, number
from amp.plan.tiny import TinyValues


def find(facts: Facts) -> Iterator[Finding]:
    yield from _tiny_tensors(facts)
    yield from _computed_epsilons(facts)
    yield from _before_logarithms(facts)


def _tiny_tensors(facts: Facts) -> Iterator[Finding]:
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


def _computed_epsilons(facts: Facts) -> Iterator[Finding]:
    """The division that an epsilon guards, where only samples show the epsilon to be tiny."""
    sites, tiny = facts.sites, TinyValues(facts.sites)
    for key in sites.all:
        if 0 < facts.largest(key) < facts.bottom:
            guards = [site for site in sites.readers.get(key, []) if site.node.op in ("Add", "Max", "Clip")]
            reason = f"output is at most {number(facts.largest(key))}, {lower_limit(facts.fmt)}"
            yield from (Finding(site.key, reason, measurable=False) for site in tiny.follow(key, guards))


def _before_logarithms(facts: Facts) -> Iterator[Finding]:
    """Quiet input underflows in a power spectrum, however loud the samples were."""
    sites = facts.sites
    for name, floor in facts.floors.items():
        if floor.reader.op != "Log" or floor.least >= facts.bottom:
            continue
        reason = f"small values of {name!r} count for Log {floor.reader.label!r}, and {lower_limit(facts.fmt)}"
        if name in sites.writer:
            yield Finding(sites.writer[name].key, reason)
        for site in sites.readers.get(name, []):
            if site.node is floor.reader or (site.key in facts.floors and site.node.op not in SHAPE_READERS):
                yield Finding(site.key, reason)


HAZARD = Hazard(Rule.UNDERFLOW, find, precedence=60, needs_samples=True, rescalable=True, on_replay=True)
