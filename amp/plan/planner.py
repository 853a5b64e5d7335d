"""From a model, a policy and what was measured, to a Plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property

from amp.errors import InputError
from amp.graph.activations import find_activations
from amp.graph.costs import Costs, Measures
from amp.graph.nodes import Node
from amp.graph.norms import find_norms
from amp.graph.ops import SCALABLE
from amp.graph.sites import Sites
from amp.graph.types import FP32
from amp.plan.constants import Constants
from amp.plan.cut import Placement
from amp.plan.discrete import decision_feeders, integer_carriers
from amp.plan.pins import pin
from amp.plan.plan import Plan, Preparation, Rescale, Why, limit, number
from amp.plan.ranges import Ranges
from amp.policy.loss_scaling import FOUND_INF, NEXT_STATE, PREFIX, SCALED_SEED, STATE
from amp.policy.policy import Policy, matches

_SMALLEST_STORED_WEIGHT = 256  # below this, a Cast node takes about the bytes that it saves
_EXACT_RULES = (
    "--keep-fp32",
    "feeds a decision",
    "carries integers",
    "constant too large",
    "constant too small",
)


class Planner:
    """Finds the hazards once; `plan` may then be called with more and more pins from the tuner."""

    def __init__(
        self,
        sites: Sites,
        policy: Policy,
        preparation: Preparation,
        measures: Measures,
        tolerated: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.sites, self.policy, self.preparation = sites, policy, preparation
        self.costs = Costs(sites.view, measures)
        self.constants = Constants(sites)
        self._measures = measures
        self._norms = self._as_units(norm.nodes for norm in find_norms(sites.view))
        activations = self._as_units(activation.nodes for activation in find_activations(sites.view))
        self._in_activations = {key for unit in activations for key in unit}
        self.units = self._norms + activations
        """Spelled-out norms and activations, as their sites. A Cast inside one would break its fusion."""
        self._rescales: dict[str, Rescale] = {}
        self._hazards = self._find_hazards(tolerated)

    def plan(self, tuned: Mapping[str, Why], exact_weights: Collection[str] | None = None) -> Plan:
        """Weights of fp32 nodes are stored in 16 bits unless `exact_weights` names the node, or is None."""
        sites, policy = self.sites, self.policy
        pins = pin(sites, policy, {**tuned, **self._hazards}, self._in_activations)
        rescales = {key: rescale for key, rescale in self._rescales.items() if key not in pins.fp32}
        Placement(sites, self.costs, pins, rescales, self._low_io).run(self.units)
        low = frozenset(key for key in sites.all if key not in pins.fp32)
        stored = frozenset() if exact_weights is None else self._storable(pins.fp32, exact_weights)
        fp32 = {key: pins.fp32[key] for key in sites.all if key in pins.fp32}
        rescales = {key: rescale for key, rescale in rescales.items() if key in low}
        return Plan(
            policy.form.name,
            policy.level,
            policy.target.name,
            self.preparation,
            low,
            fp32,
            rescales,
            self._low_io,
            stored,
            low & pins.forced,
        )

    def _as_units(self, groups: Iterable[Iterable[Node]]) -> list[list[str]]:
        units = ([node.outputs[0] for node in nodes if node.outputs[0] in self.sites.all] for nodes in groups)
        return [unit for unit in units if unit]

    def _find_hazards(self, tolerated: Callable[[str], bool]) -> dict[str, Why]:
        sites, view = self.sites, self.sites.view
        scaling = self.preparation.loss_scaling
        backward = view.descendants(SCALED_SEED) if scaling else set()
        ranges = Ranges(sites, self.constants, self._measures, backward)
        firm = integer_carriers(sites) | decision_feeders(sites, self._measures, tolerated)
        hazards: dict[str, Why] = {}
        for key, site in sites.all.items():
            in_constants = self.constants.hazards.get(key)
            why = firm.get(key) or in_constants or ranges.hazard(site)
            if scaling and site.node.proto.name.startswith(PREFIX):
                hazards[key] = Why("loss scaling", "scales or checks the gradients")
            elif why and key not in firm and self._curable(key, in_constants) and (cure := ranges.rescale(site, why)):
                self._rescales[key] = cure
            elif why:
                hazards[key] = why
        for key, why in list(hazards.items()):
            if why.rule == "underflow" and why.reason.startswith("output is"):
                for reader, inherited in self.constants.guarded_by(key, why).items():
                    hazards.setdefault(reader, inherited)
        for unit in self._norms:
            listed = self.policy.level != "aggressive" or unit[0] not in self._measures.ranges
            if listed and not self._user_moved("ReduceMean", unit):
                why = Why("spelled-out norm", "part of a norm whose squares and mean need fp32")
                # The epsilon is part of being a norm; any other hazard says more, and may guard a weight.
                own = (key for key in unit if key not in hazards or hazards[key].rule == "constant too small")
                hazards.update(dict.fromkeys(list(own), why))
        return hazards

    def _user_moved(self, op: str, unit: list[str]) -> bool:
        nodes = (self.sites.all[key].node for key in unit)
        entries = [self.policy.lists.find(op, node.proto) for node in nodes if node.op == op]
        return all(entry and entry.by_user for entry in entries)

    def _curable(self, key: str, in_constants: Why | None) -> bool:
        """A hazard from a constant further up, such as a mask, is not in the measured ranges."""
        site = self.sites.all[key]
        writers = (self.sites.writer.get(name) for name in site.reads)
        inherited = any(w and self.constants.hazards.get(w.key) == in_constants for w in writers)
        is_mask = in_constants is not None and inherited and self._beyond_samples(site.reads)
        return site.node.op in SCALABLE and not site.obstacle and not is_mask

    def _beyond_samples(self, names: tuple[str, ...]) -> bool:
        """Whether the samples left these values in range, although a constant could take them out."""
        form = self.sites.form
        seen = (self._measures.ranges[name].largest for name in names if name in self._measures.ranges)
        return all(largest == 0 or form.smallest_normal <= largest <= form.largest for largest in seen)

    @cached_property
    def _low_io(self) -> frozenset[str]:
        view, scaling = self.sites.view, self.preparation.loss_scaling
        names = [value.name for value in (*view.root.graph.input, *view.root.graph.output)]
        names = [name for name in dict.fromkeys(names) if view.types.get(name) == FP32]
        if scaling:
            kept = (*scaling.gradients, *STATE, *NEXT_STATE, FOUND_INF)
            names = [name for name in names if not any(matches(pattern, [name]) for pattern in kept)]
        low = self.policy.low_io(names)
        for name in sorted(low & self.constants.extents.keys()):
            if not self.constants.fits(name):
                largest = number(self.constants.extents[name].largest)
                raise InputError(
                    f"--io: {name!r} holds a stored value of size {largest}, outside the range of 16 bits "
                    f"({limit(self.sites.form)}); add --io {name}=keep"
                )
        return low

    def _storable(self, fp32: Mapping[str, Why], exact: Collection[str]) -> frozenset[str]:
        def may_round(key: str) -> bool:
            why = self._hazards.get(key)
            pinned = fp32[key].rule in _EXACT_RULES or (why is not None and why.rule in _EXACT_RULES)
            return not pinned and key not in exact

        view, stored = self.sites.view, set()
        for name in self.constants.extents:
            readers = [site.key for site in self.sites.readers[name] if site.key in fp32]
            plain = name in view.constants and name not in self.sites.fixed_reads and name not in view.outputs
            large = self.costs.size(name) >= _SMALLEST_STORED_WEIGHT
            if plain and large and readers and self.constants.fits(name) and all(map(may_round, readers)):
                stored.add(name)
        return frozenset(stored)
