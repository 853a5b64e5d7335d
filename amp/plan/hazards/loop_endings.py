"""A Loop that runs until floats pass a test, such as an error below 1e-4: in 16 bits they may never pass it."""

from __future__ import annotations

from collections.abc import Iterator

from amp.graph.loops import has_count, is_open_loop
from amp.graph.nodes import Node
from amp.graph.ops import DOT_PRODUCTS
from amp.graph.view import Step, View
from amp.model import walk
from amp.model.formats import FLOAT_TYPES
from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule


def find(facts: Facts) -> Iterator[Finding]:
    view, sites = facts.view, facts.sites
    for loop in view.nodes:
        if not is_open_loop(loop.proto):
            continue
        feeders = _feeders_of_condition(view, loop)
        pinned = [sites.writer[name] for name in sorted(feeders) if name in sites.writer]
        # A loop with a count ends anyway. If its test reads a network, as a decoder's does, that work may be 16-bit.
        if has_count(view, loop) and any(site.node.op in DOT_PRODUCTS for site in pinned):
            continue
        pinned += [sites.all[name] for name in sorted(feeders) if name in sites.all]  # the comparisons
        for site in pinned:
            yield Finding(site.key, f"decides when Loop {loop.label!r} ends")


def _feeders_of_condition(view: View, loop: Node) -> set[str]:
    """The values of the loop that its condition comes from. A choice, as of the likeliest token, hides its scores."""
    body = loop.bodies[0]
    own = walk.value_names(body.graph)

    def is_tested(step: Step) -> bool:
        is_choice = step.node.op in ("ArgMax", "ArgMin", "Multinomial", "TopK")
        return step.source in own and not (is_choice and view.elem(step.result) not in FLOAT_TYPES)

    return view.upstream([body.graph.output[0].name], is_tested) & own


HAZARD = Hazard(Rule.LOOP_ENDING, find, precedence=22, exact_weights=True, exact_inputs=True)
