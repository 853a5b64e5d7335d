"""The step between fp16 and fp32: matmuls keep their fp16 operands, and sum in fp32."""

from __future__ import annotations

from collections.abc import Mapping

from amp.graph.ops import DOT_PRODUCTS
from amp.graph.patterns.fp32_sums import can_have_fp32_sums
from amp.graph.sites import Sites
from amp.graph.work.costs import Costs
from amp.plan.plan import Plan

_CAUTION = 0.5  # of the predicted room; a prediction that fails costs a whole attempt


def sums_in_fp16(sites: Sites, plan: Plan) -> list[str]:
    """The matmuls that do so, if the target's own sums are fp16."""
    narrow = plan.low - plan.fp32_sums
    return [key for key, site in sites.all.items() if key in narrow and site.node.op in DOT_PRODUCTS]


def lengths_of_sums(sites: Sites, costs: Costs, plan: Plan) -> dict[str, float]:
    """For each matmul that could get fp32 sums, the number of terms in one of its sums."""
    nodes = {key: sites.all[key].node for key in sums_in_fp16(sites, plan)}
    return {
        key: max(1.0, costs.work(node) / (costs.size(key) or 1))
        for key, node in nodes.items()
        if can_have_fp32_sums(sites.view, node)
    }


def longest_sums(lengths: Mapping[str, float], narrow: float, wide: float, goal: float) -> frozenset[str]:
    """The matmuls that should need fp32 sums for the goal, from the scores when none and when all have them.

    The squared error of a sum grows with its length. Sums of one length go together, so that like layers stay alike.
    """
    room = _CAUTION * (goal**2 - wide**2) / (narrow**2 - wide**2) * sum(lengths.values())
    for length in sorted(set(lengths.values())):
        room -= sum(other for other in lengths.values() if other == length)
        if not room > 0:
            return frozenset(key for key in lengths if lengths[key] >= length)
    return frozenset(lengths)
