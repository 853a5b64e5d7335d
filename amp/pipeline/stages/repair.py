"""Repairing a conversion that is invalid, does not load or build, crashes, hangs, or is worse than its twin.

1. Name the trouble, with a test for whether it persists.
2. Find the nodes at fault, by trying plans that keep some of them in fp32.
3. Pin those, convert again, and look for more trouble.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace

from amp.graph.loops import is_open_loop
from amp.graph.nodes import Node
from amp.graph.view import View
from amp.pipeline.stages.attempts import attempted, rewritten
from amp.pipeline.stages.troubles import Trouble, invalidity, trouble_in_building, trouble_in_running
from amp.plan.plan import Plan
from amp.plan.planner import Planner
from amp.plan.reasons import Rule, Why
from amp.tune.culprits import Suspect, find_culprits
from amp.tune.search import Budget
from amp.tune.trials import Attempt
from amp.verification.reference import Reference

_log = logging.getLogger(__name__)

_TRIALS = 48
"""For one trouble. A single culprit among thousands of nodes takes about 20."""
_MOST_TROUBLES = 6


class Repairer:
    """The planner keeps its pins, so that the tuner's plans have them too."""

    def __init__(self, planner: Planner, original: View) -> None:
        self._planner, self._sites, self._original = planner, planner.sites, original
        self._target = planner.facts.policy.target
        self.notes: list[str] = []
        """One for each repair."""
        self.unrepaired: str | None = None
        """What still breaks the last model that was handed in."""

    def made_valid(self, plan: Plan) -> tuple[Plan, View]:
        while True:
            view = rewritten(self._sites, plan, self._target)
            better = self._cure(plan, invalidity(self._original, view))
            if better is None:
                return plan, view
            plan = better

    def made_sound(self, attempt: Attempt, reference: Reference, *, with_results: bool) -> Attempt:
        """Valid, running and building. `with_results` also wants the file to do no worse than its twin explains."""
        while True:
            trouble = invalidity(self._original, attempt.view)
            trouble = trouble or trouble_in_running(attempt, reference, with_results=with_results)
            trouble = trouble or trouble_in_building(attempt.view, reference)
            better = self._cure(attempt.plan, trouble)
            if better is None:
                return attempt
            attempt = attempted(self._sites, reference, better)

    def _cure(self, plan: Plan, trouble: Trouble | None) -> Plan | None:
        """A plan without the trouble; None if there is no trouble, or no cure."""
        self.unrepaired = None
        if trouble is None:
            return None
        _log.debug("repair: %s", trouble.description)
        cause = f"in {plan.dtype}, {trouble.description}"
        budget = Budget(_TRIALS, lambda used, limit: None)

        def cures(held: set[str]) -> bool:
            trial = self._with_pins(plan, dict.fromkeys(held, Why(Rule.REPAIR, cause)))
            cured = not trouble.persists(rewritten(self._sites, trial, self._target))
            _log.debug("repair: with %d nodes in fp32, it %s", len(held), "is gone" if cured else "persists")
            return cured

        groups = None
        if len(self.notes) < _MOST_TROUBLES:
            groups = find_culprits(self._suspects(plan, by_loop=trouble.is_hang), cures, budget)
        if groups is None:
            _log.debug("repair: gave up")
            if trouble.is_fatal:
                self.unrepaired = trouble.description
            return None
        pins = {}
        for group in groups:
            doubt = f"; the cause is among {len(group)} nodes" if len(group) > 1 else ""
            for suspect in group:
                pins.update(dict.fromkeys(suspect.sites, Why(Rule.REPAIR, cause + doubt)))
        self._planner.repairs.update(pins)
        self.notes.append(f"nodes kept in fp32 as a repair: {len(pins)}, found in {budget.used} trials; {cause}")
        return self._with_pins(plan, pins)

    def _with_pins(self, plan: Plan, pins: Mapping[str, Why]) -> Plan:
        """What the tuner decided stands. The pinned nodes get their exact weights too."""
        tuned = {key: why for key, why in plan.fp32.items() if why.rule is Rule.TUNER}
        new = self._planner.plan({**tuned, **pins}, () if plan.stored_weights else None)
        return replace(new, stored_weights=new.stored_weights & plan.stored_weights - self._weights_of(pins))

    def _weights_of(self, pins: Mapping[str, Why]) -> set[str]:
        return {name for key in pins for name in self._sites.all[key].reads}

    def _suspects(self, plan: Plan, *, by_loop: bool) -> list[Suspect]:
        """With `by_loop`, a loop moves whole: one that only just ends on the samples would hang on other inputs."""
        costs, suspects = self._planner.costs, []
        loops: dict[Node, list[str]] = {}
        for key, site in self._sites.all.items():
            is_low = key in plan.low and key not in plan.forced
            if not is_low and plan.stored_weights.isdisjoint(site.reads):
                continue
            loop = _open_loop_around(site.node) if by_loop else None
            if loop:
                loops.setdefault(loop, []).append(key)
            else:
                family = "outside loops" if by_loop else site.node.op
                suspects.append(Suspect((key,), family, costs.work(site.node) + costs.fp32_extra(site)))
        # At no cost, so that all else is cleared first: each trial that hangs waits out the time limit.
        return suspects + [Suspect(tuple(keys), "loops", 0) for keys in loops.values()]


def _open_loop_around(node: Node) -> Node | None:
    """The nearest Loop that ends on a condition, which may be the node itself."""
    inner: Node | None = node
    while inner and not is_open_loop(inner.proto):
        inner = inner.scope.owner
    return inner
