"""What a Log reads, such as a power spectrum: quiet input underflows there, however loud the samples were."""

from __future__ import annotations

from collections.abc import Iterator

from amp.graph.ops import SHAPE_READERS
from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule, lower_limit


def find(facts: Facts) -> Iterator[Finding]:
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


HAZARD = Hazard(Rule.UNDERFLOW, find, precedence=75, needs_samples=True, rescalable=True, on_replay=True)
