"""Advice on what would make a sound result faster. Each needs something that only the user can say or do."""

from __future__ import annotations

from collections.abc import Iterator

from amp.graph.roles import roles_of
from amp.graph.view import View
from amp.pipeline.stages.conversion import Conversion


def speed_advice(original: View, conversion: Conversion) -> Iterator[str]:
    facts, plan = conversion.facts, conversion.plan
    roles = roles_of(original)
    readers = facts.sites.readers
    cast = [name for name in roles.caches if any(site.key in plan.low for site in readers.get(name, ()))]
    if cast := [name for name in cast if name not in plan.low_io]:
        pattern = "past*" if all(name.startswith("past") for name in cast) else "*"
        yield f"for more speed, --io '{pattern}=low' keeps the KV cache in {plan.dtype}; now it is cast at every step"

    if facts.policy.target.name == "cuda" and any(facts.sites.all[key].node.op == "Conv" for key in plan.low):
        yield "for more speed, try the CUDA provider's option prefer_nhwc=1: tensor cores want the channels last"
