"""Holding a saved plan against the weights that the model has now, and against the samples."""

from __future__ import annotations

from dataclasses import replace

from amp.errors import InputError
from amp.graph.sites import Site
from amp.graph.work.costs import Costs, Measures
from amp.plan.cut import Placement
from amp.plan.hazard import Facts
from amp.plan.hazards import all_hazards
from amp.plan.pins import Pins, pin
from amp.plan.plan import Plan
from amp.plan.reasons import Rule, Why
from amp.plan.rescaling import holds
from amp.plan.survey import survey

_CHANGED = Why(Rule.WEIGHTS_CHANGED, "its weights no longer fit 16 bits with the plan's rescaling")
_OF_WEIGHTS = (Rule.WEIGHTS_CHANGED, Rule.TOO_LARGE, Rule.TOO_SMALL)


def recheck(plan: Plan, facts: Facts, where: str) -> tuple[Plan, list[str]]:
    """The plan with those sites in fp32 whose weights or measured ranges no longer fit, and notes that say so."""
    as_measured = facts
    if facts.measures.made_up:  # only the user's own samples overrule a plan
        facts = replace(facts, measures=Measures())
    sites, constants = facts.sites, facts.constants
    for key, site in sites.all.items():
        if key in plan.low and site.obstacle:
            raise InputError(f"{where}: {site.node.label!r} cannot be {plan.dtype}: {site.obstacle}")
    plan, notes = _completed(plan, as_measured)
    hazards = survey(facts, [hazard for hazard in all_hazards() if hazard.on_replay], rescaling=False).pins
    moved = {}
    for key in plan.low & sites.all.keys() - plan.forced:
        why = _unfit(plan, sites.all[key], facts) if key in plan.rescales else hazards.get(key)
        if why:
            moved[key] = why
    stored = frozenset(name for name in plan.stored_weights if name in constants.extents and constants.fits(name))
    pins = Pins({**plan.fp32, **moved}, set(plan.low - moved.keys()))
    rescales = {key: rescale for key, rescale in plan.rescales.items() if key not in moved}
    # A sequence cannot be cast, so a move, or an edit by hand, takes all that share one along.
    Placement(sites, Costs(sites.view, Measures()), pins, rescales, plan.low_io).run(())
    fp32 = {key: pins.fp32[key] for key in sites.all if key in pins.fp32}
    low = plan.low - fp32.keys()
    plan = replace(plan, low=low, fp32=fp32, rescales=rescales, stored_weights=stored, fp32_sums=plan.fp32_sums & low)
    for cause, by_weights in (("the weights changed", True), ("the samples no longer fit with headroom", False)):
        keys = sorted(key for key, why in moved.items() if (why.rule in _OF_WEIGHTS) == by_weights)
        if keys:
            notes.append(f"nodes moved to fp32 as {cause}: {len(keys)}; {moved[keys[0]].reason}")
    return plan, notes


def _completed(plan: Plan, facts: Facts) -> tuple[Plan, list[str]]:
    """New weights can bring a node to life, such as a factor that was 1. It is placed as in a first conversion."""
    sites = facts.sites
    undecided = {key for key in sites.all if key not in plan.low and key not in plan.fp32}
    if not undecided:
        return plan, []
    by_rules = pin(sites, facts.policy, survey(facts, all_hazards(), rescaling=False).pins, ())
    fp32 = {key: why for key, why in by_rules.fp32.items() if key in undecided}
    pins = Pins({**plan.fp32, **fp32}, set(plan.low | (by_rules.low & undecided)))
    Placement(sites, Costs(sites.view, facts.measures), pins, dict(plan.rescales), plan.low_io).run(())
    first = next(site for key, site in sites.all.items() if key in undecided).node.label
    note = f"nodes that are new to the plan, and were placed by the usual rules: {len(undecided)}, such as {first!r}"
    return replace(plan, low=frozenset(sites.all.keys() - pins.fp32.keys()), fp32=pins.fp32), [note]


def _unfit(plan: Plan, site: Site, facts: Facts) -> Why | None:
    """Why a node's rescaling no longer serves, if it does not."""
    constants, shifts = facts.constants, plan.rescales[site.key].shifts
    for name, shift in zip((*site.node.inputs[:2], site.key), shifts, strict=True):
        if name in constants.extents and not constants.fits(name, shift):
            return _CHANGED
        if name in facts.measures.ranges and not holds(facts, name, shift):
            return Why(Rule.OVERFLOW, f"the range of {name!r} does not fit {plan.dtype} with the plan's rescaling")
    return None
