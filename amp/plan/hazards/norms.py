"""Layer and RMS norms that are decomposed: their squares and means need fp32."""

from __future__ import annotations

from collections.abc import Iterator

from amp.choices import Level
from amp.graph.patterns.norms import Norm, find_norms
from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule


def find(facts: Facts) -> Iterator[Finding]:
    for norm in find_norms(facts.view):
        measured = norm.nodes[0].outputs[0] in facts.measures.ranges
        if (facts.policy.level is Level.AGGRESSIVE and measured) or _moved_by_user(facts, norm):
            continue
        for node in norm.nodes:
            yield Finding(node.outputs[0], "part of a norm whose squares and mean need fp32")


def _moved_by_user(facts: Facts, norm: Norm) -> bool:
    entries = [facts.policy.lists.find(node.op, node.proto) for node in norm.nodes if node.op == "ReduceMean"]
    return all(entry and entry.by_user for entry in entries)


# The epsilon is a part of being a norm. Any other hazard says more, and may guard a weight.
HAZARD = Hazard(Rule.NORM, find, precedence=80, covers=Rule.TOO_SMALL)
