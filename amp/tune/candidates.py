"""What the tuner may move to fp32, and at what cost."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from amp.graph.ops import DOT_PRODUCTS, LOOKUPS, MOVES, SHAPE_READERS
from amp.graph.sites import Site
from amp.graph.view import Step, View
from amp.plan.plan import Plan
from amp.plan.planner import Planner
from amp.plan.reasons import Rule, Why
from amp.prepare.fusions.attention.matching import core_nodes
from amp.prepare.fusions.scores import all_scores

Candidate = tuple[str, ...]
"""The keys of sites that move together."""

_TRAFFIC_WEIGHT = 0.15  # what doubling a run's bytes and launches costs, beside all its multiply-adds
_LOST_ATTENTION = 1.0  # as dear as all multiply-adds together, so that any other choice comes first


class Candidates:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._sites, self._costs = planner, planner.sites, planner.costs
        view, sites = self._sites.view, self._sites.all
        self.total_work = sum(self._costs.work(node) for node in view.nodes) or 1
        self._total_traffic = sum(self._costs.fp32_extra(site) + self._costs.launch for site in sites.values()) or 1
        self._attentions: list[list[str]] = []
        """Those that the runtime fuses by itself, which it does only in 16 bits."""
        if planner.facts.policy.target.fusion.own_attention:
            cores = filter(None, (core_nodes(view, scores) for scores in all_scores(view)))
            self._attentions = [[node.outputs[0] for node in nodes if node.outputs[0] in sites] for nodes in cores]

    def among(self, plan: Plan) -> list[Candidate]:
        units = {key: unit for unit in (*self._planner.units, *self._attentions) for key in unit}
        free = [key for key in self.rounding(plan) if key not in plan.forced]
        return list(dict.fromkeys(tuple(k for k in units.get(key, [key]) if k not in plan.forced) for key in free))

    def rounding(self, plan: Plan) -> list[str]:
        """The low sites that round anything themselves, in graph order."""
        return [key for key, site in self._sites.all.items() if key in plan.low and rounds(self._sites.view, site)]

    def has_matmul(self, keys: Iterable[str]) -> bool:
        return any(self._sites.all[key].node.op in DOT_PRODUCTS for key in keys)

    def cost(self, keys: Collection[str]) -> float:
        """The share of the multiply-adds, and of the bytes and kernel launches that fp32 and its Casts add."""
        costs, sites = self._costs, [self._sites.all[key] for key in keys]
        work = sum(costs.work(site.node) for site in sites) / self.total_work
        traffic = (sum(map(costs.fp32_extra, sites)) + costs.fence(sites)) / self._total_traffic
        lost = sum(attention[0] in keys for attention in self._attentions)
        return work + _TRAFFIC_WEIGHT * traffic + _LOST_ATTENTION * lost + 1e-9

    def with_moves_between(self, plan: Plan, pins: Mapping[str, Why]) -> dict[str, Why]:
        """A 16-bit Reshape between two fp32 nodes would round what the trial did not."""
        sites, view = self._sites, self._sites.view
        passing = {key for key in plan.low if not rounds(view, sites.all[key])}

        def exact(name: str, reached: Collection[str]) -> bool:
            writer = sites.writer.get(name)
            return writer is None or writer.key not in plan.low or writer.key in pins or writer.key in reached

        from_exact: set[str] = set()
        for key, site in sites.all.items():
            if key in passing and any(exact(name, from_exact) for name in site.reads if name not in view.constants):
                from_exact.add(key)

        def from_exact_value(step: Step) -> bool:
            writer = sites.writer.get(step.source)
            return writer is not None and writer.key in from_exact and step.source in sites.writer[step.result].reads

        pinned_results = {name for key in pins for name in sites.all[key].writes}
        between = view.upstream(pinned_results, lambda step: step.result in sites.writer and from_exact_value(step))
        why = Why(Rule.TUNER, "passes a value between nodes that need fp32")
        return {**{sites.writer[name].key: why for name in between}, **pins}


def rounds(view: View, site: Site) -> bool:
    """Whether the site computes, or narrows a table of weights, as opposed to moving 16-bit data."""
    op = site.node.op
    if op in LOOKUPS and site.node.inputs[0] in view.constants:
        return True
    return (
        op not in MOVES
        and op not in SHAPE_READERS
        and not any(view.types[n].container for n in (*site.reads, *site.writes))
    )
