"""Nodes that touch a tensor which the samples drive near the end of the range, inside fused ops too."""

from __future__ import annotations

from collections.abc import Iterator

from amp.graph.ops import SHAPE_READERS
from amp.plan.hazard import HEADROOM, Facts, Finding, Hazard
from amp.plan.reasons import Rule, limit, number


def find(facts: Facts) -> Iterator[Finding]:
    form = facts.form
    for key, site in facts.sites.all.items():
        if site.node.op in SHAPE_READERS:
            continue
        sizes = [(what, facts.largest(name)) for what, name in site.tensors() if name not in facts.backward]
        if key not in facts.backward:
            sizes.append(("a product inside it", facts.measures.inside.get(key, 0.0)))
        for what, largest in sizes:
            if largest > facts.top:
                close = f", and unseen inputs need {HEADROOM}x headroom" if largest <= form.largest else ""
                yield Finding(key, f"{what} reaches {number(largest)}, {limit(form)}{close}")


HAZARD = Hazard(Rule.OVERFLOW, find, precedence=50, needs_samples=True, rescalable=True)
