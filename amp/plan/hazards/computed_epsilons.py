"""The division that an epsilon guards, where the epsilon is computed and so only samples show it to be tiny."""

from __future__ import annotations

from collections.abc import Iterator

from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule, lower_limit, number
from amp.plan.tiny import TinyValues


def find(facts: Facts) -> Iterator[Finding]:
    sites = facts.sites
    tiny = TinyValues(sites)
    for key in sites.all:
        if 0 < facts.largest(key) < facts.bottom:
            guards = [site for site in sites.readers.get(key, []) if site.node.op in ("Add", "Max", "Clip")]
            reason = f"output is at most {number(facts.largest(key))}, {lower_limit(facts.fmt)}"
            for site in tiny.follow(key, guards):
                yield Finding(site.key, reason)


HAZARD = Hazard(Rule.UNDERFLOW, find, precedence=70, needs_samples=True, on_replay=True)
