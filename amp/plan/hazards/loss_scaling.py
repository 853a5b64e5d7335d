"""The nodes that loss scaling added: they have to see an overflow, and a scale that 16 bits do not hold."""

from __future__ import annotations

from collections.abc import Iterator

from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule
from amp.policy.loss_scaling import PREFIX


def find(facts: Facts) -> Iterator[Finding]:
    if facts.preparation.loss_scaling:
        for key, site in facts.sites.all.items():
            if site.node.proto.name.startswith(PREFIX):
                yield Finding(key, "scales or checks the gradients")


HAZARD = Hazard(Rule.LOSS_SCALING, find, precedence=0)
