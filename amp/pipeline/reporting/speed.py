"""Advice on what would make a sound result faster. Each needs something that only the user can say or do."""

from __future__ import annotations

from collections.abc import Iterator

from amp.choices import Origin, Padding
from amp.graph.roles import roles_of
from amp.graph.view import View
from amp.pipeline.stages.conversion import Conversion
from amp.prepare.prepared import Prepared
from amp.samples.padding import contradiction
from amp.samples.samples import Samples

_IF_PADDED = {Padding.NONE: "are never padded", Padding.RIGHT: "are only ever padded on the right"}


def speed_advice(original: View, prepared: Prepared, conversion: Conversion, samples: Samples | None) -> Iterator[str]:
    facts, plan = conversion.facts, conversion.plan
    roles = roles_of(original)
    if samples and samples.origin is not Origin.MADE_UP:
        # Without a cache, lengths are as fast as no mask at all, and ask less of the user.
        for padding in (Padding.NONE, Padding.RIGHT) if roles.caches else (Padding.RIGHT, Padding.NONE):
            contradictions = (contradiction(roles, samples[index], padding) for index in range(len(samples)))
            if padding in prepared.faster_with and not any(contradictions):
                yield f"if your inputs, like all the samples, {_IF_PADDED[padding]}, --padding {padding} is faster"
                break

    readers = facts.sites.readers
    cast = [name for name in roles.caches if any(site.key in plan.low for site in readers.get(name, ()))]
    if cast := [name for name in cast if name not in plan.low_io]:
        pattern = "past*" if all(name.startswith("past") for name in cast) else "*"
        yield f"the cache is cast at every step; --io '{pattern}=low' keeps it in {plan.dtype}"

    if facts.policy.target.name == "cuda" and any(facts.sites.all[key].node.op == "Conv" for key in plan.low):
        yield "tensor cores convolve with the channels last: try the CUDA provider's option prefer_nhwc=1"
