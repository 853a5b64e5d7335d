"""From a model, a policy and what was measured, to a Plan.

1. The hazards pin sites to fp32, or cure them by rescaling.
2. The user's patterns, the tuner and the lists pin more, to either side.
3. A minimum cut places the rest.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from amp.graph.nodes import Node
from amp.graph.ops import DOT_PRODUCTS
from amp.graph.patterns.activations import find_activations
from amp.graph.patterns.guarded import guarded_ifs
from amp.graph.patterns.norms import find_norms
from amp.graph.work.costs import Costs
from amp.plan.cut import Placement
from amp.plan.hazard import Facts
from amp.plan.hazards import all_hazards
from amp.plan.pins import pin
from amp.plan.plan import Plan
from amp.plan.reasons import Rule, Why
from amp.plan.survey import survey

_SMALLEST_STORED_WEIGHT = 256  # below this, a Cast node takes about the bytes that it saves


class Planner:
    """Finds the hazards once; `plan` may then be called with more and more pins from the tuner."""

    def __init__(self, facts: Facts) -> None:
        self.facts, self.sites = facts, facts.sites
        self.costs = Costs(facts.view, facts.measures)
        norms = self._as_units(norm.nodes for norm in find_norms(facts.view))
        activations = self._as_units(activation.nodes for activation in find_activations(facts.view))
        self._in_activations = {key for unit in activations for key in unit}
        self.units = norms + activations
        """Spelled-out norms and activations, as their sites. A Cast inside one would break its fusion."""
        self._hazards = survey(facts, all_hazards())

    def plan(self, pinned: Mapping[str, Why], fp32_sums: Collection[str] = ()) -> Plan:
        """`pinned` are the tuner's and the repair's pins. Low matmuls in `fp32_sums` accumulate in fp32."""
        sites, policy = self.sites, self.facts.policy
        pins = pin(sites, policy, self._in_both_ways({**pinned, **self._hazards.pins}), self._in_activations)
        rescales = {key: rescale for key, rescale in self._hazards.rescales.items() if key not in pins.fp32}
        Placement(sites, self.costs, pins, rescales, self.facts.low_io).run(self.units)
        low = frozenset(key for key in sites.all if key not in pins.fp32)
        return Plan(
            dtype=policy.fmt.name,
            level=policy.level,
            target=policy.target.name,
            preparation=self.facts.preparation,
            low=low,
            fp32={key: pins.fp32[key] for key in sites.all if key in pins.fp32},
            rescales={key: rescale for key, rescale in rescales.items() if key in low},
            low_io=self.facts.low_io,
            stored_weights=frozenset(),
            forced=low & pins.forced,
            fp32_sums=low.intersection(fp32_sums),
        )

    def _in_both_ways(self, pins: Mapping[str, Why]) -> Mapping[str, Why]:
        """The branches of a guarded If share their weights, and the samples may show the error of only one."""
        mirrored = dict(pins)
        for node in self.sites.view.once(guarded_ifs):
            keys = [each.outputs[0] for body in node.bodies for each in body.nodes if each.op in DOT_PRODUCTS]
            if why := next((pins[key] for key in keys if key in pins), None):
                mirrored = dict.fromkeys(keys, why) | mirrored
        return mirrored

    def _as_units(self, groups: Iterable[Iterable[Node]]) -> list[list[str]]:
        units = []
        for nodes in groups:
            units.append([node.outputs[0] for node in nodes if node.outputs[0] in self.sites.all])
        return [unit for unit in units if unit]

    def storable(self, fp32: Mapping[str, Why], exact: Collection[str]) -> frozenset[str]:
        """The weights of these fp32 sites that may be stored in 16 bits, except those of the sites in `exact`."""

        def may_round(key: str) -> bool:
            return fp32[key].rule not in (Rule.KEEP_FP32, Rule.REPAIR) and key not in needs_exact

        # What goes with a pinned site, as a part of one unit, has its rule without being found itself.
        rules = {hazard.rule for hazard in all_hazards() if hazard.exact_weights}
        needs_exact = {
            *exact,
            *self._hazards.exact_weights,
            *(key for key in fp32 if fp32[key].rule in rules),
        }
        view, constants, stored = self.sites.view, self.facts.constants, set()
        for name in constants.extents:
            readers = [site.key for site in self.sites.readers[name] if site.key in fp32]
            plain = name in view.constants and name not in self.sites.fixed_reads and name not in view.outputs
            large = self.costs.size(name) >= _SMALLEST_STORED_WEIGHT
            if plain and large and readers and constants.fits(name) and all(map(may_round, readers)):
                stored.add(name)
        return frozenset(stored)
