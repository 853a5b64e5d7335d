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
from amp.pipeline.request import Request
from amp.pipeline.stages.conversion import Conversion, rewritten
from amp.pipeline.stages.troubles import Trouble, invalidity, trouble_in_building, trouble_in_running
from amp.plan.plan import Plan
from amp.plan.planner import Planner
from amp.plan.reasons import Rule, Why
from amp.tune.culprits import Suspect, find_culprits
from amp.tune.search import Budget
from amp.verification.reference import Reference

_log = logging.getLogger(__name__)

_TRIALS = 48
"""For one trouble. A single culprit among thousands of nodes takes about 20."""
_MOST_TROUBLES = 6


def repaired(
    conversion: Conversion, planner: Planner, tried_on: Reference | None, request: Request, original: View
) -> Conversion:
    """Valid, and with samples also running and building. Where amp may tune, also no worse than its twin explains."""
    for repairs in range(_MOST_TROUBLES + 1):
        trouble = _trouble_in(conversion, original, tried_on, with_results=request.settings.converting.tune)
        if trouble is None:
            break
        _log.debug("repair: %s", trouble.description)
        plan, budget = conversion.plan, Budget(_TRIALS, request.deadline)
        cause = f"in {plan.dtype}, {trouble.description}"
        pins = _pins_that_cure(trouble, cause, plan, planner, budget) if repairs < _MOST_TROUBLES else None
        if pins is None:
            _log.debug("repair: gave up")
            problem = "no nodes were found whose move to fp32 would repair the model"
            return (
                replace(conversion, unrepaired=trouble.description, problem=problem) if trouble.is_fatal else conversion
            )
        note = f"nodes kept in fp32 as a repair: {len(pins)}, found in {budget.used} trials; {cause}"
        conversion = conversion.by(_with_pins(plan, planner, pins), tried_on)
        conversion = replace(conversion, notes=(*conversion.notes, note))
    still_fails = conversion.outcome is not None and conversion.outcome.score > 1
    return replace(conversion, unrepaired=None, problem=conversion.problem if still_fails else None)


def _trouble_in(
    conversion: Conversion, original: View, tried_on: Reference | None, *, with_results: bool
) -> Trouble | None:
    trouble = invalidity(original, conversion.view)
    if trouble or tried_on is None:
        return trouble
    trouble = trouble_in_running(conversion.as_attempt(), tried_on, with_results=with_results)
    return trouble or trouble_in_building(conversion.view, tried_on)


def _pins_that_cure(
    trouble: Trouble, cause: str, plan: Plan, planner: Planner, budget: Budget
) -> dict[str, Why] | None:
    def cures(held: set[str]) -> bool:
        trial = _with_pins(plan, planner, dict.fromkeys(held, Why(Rule.REPAIR, cause)))
        cured = not trouble.persists(rewritten(planner.facts, trial).view)
        _log.debug("repair: with %d nodes in fp32, it %s", len(held), "is gone" if cured else "persists")
        return cured

    groups = find_culprits(_suspects(plan, planner, by_loop=trouble.is_hang), cures, budget)
    if groups is None:
        return None
    pins = {}
    for group in groups:
        among = f"; the cause is among {len(group)} nodes" if len(group) > 1 else ""
        for suspect in group:
            pins.update(dict.fromkeys(suspect.sites, Why(Rule.REPAIR, cause + among)))
    return pins


def _with_pins(plan: Plan, planner: Planner, pins: Mapping[str, Why]) -> Plan:
    """What the tuner and earlier repairs decided stands. The pinned nodes get their exact weights too."""
    new = planner.plan({**plan.pinned_by(Rule.TUNER, Rule.REPAIR), **pins}, plan.fp32_sums)
    exact = {name for key in pins for name in planner.sites.all[key].reads}
    stored = planner.storable(new.fp32, ()) & plan.stored_weights - exact if plan.stored_weights else frozenset()
    return replace(new, stored_weights=stored)


def _suspects(plan: Plan, planner: Planner, *, by_loop: bool) -> list[Suspect]:
    """With `by_loop`, a loop moves whole: one that only just ends on the samples would hang on other inputs."""
    costs, suspects = planner.costs, []
    loops: dict[Node, list[str]] = {}
    for key, site in planner.sites.all.items():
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
