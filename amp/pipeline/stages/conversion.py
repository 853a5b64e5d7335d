"""A plan with the model that it gives: found by search, tried and repaired."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from amp.choices import Level, Origin
from amp.graph.view import View
from amp.graph.work.census import take_census
from amp.pipeline.stages.attempts import attempted
from amp.pipeline.stages.repair import Repairer
from amp.pipeline.stages.troubles import would_mislead_tuner
from amp.plan.hazard import Facts
from amp.plan.plan import Plan
from amp.plan.planner import Planner
from amp.tune.clock import Clock
from amp.tune.search import Budget
from amp.tune.tuner import Tuner
from amp.verification.findings import Tuning
from amp.verification.reference import Reference
from amp.verification.verifier import Outcome


@dataclass(frozen=True)
class Conversion:
    facts: Facts
    """Of the prepared model."""
    plan: Plan
    view: View
    """Of the converted model."""
    outcome: Outcome | None = None
    """On the samples that the plan was made from, if it was tried on them."""
    tuning: Tuning | None = None
    problem: str | None = None
    notes: tuple[str, ...] = ()
    unrepaired: str | None = None
    """What breaks the model, if no nodes were found whose move to fp32 would cure it."""


def unverified(facts: Facts, original: View) -> Conversion:
    """Nothing is run, so only an invalid result can be repaired."""
    planner = Planner(facts)
    repairer = Repairer(planner, original)
    plan, view = repairer.made_valid(_first_plan(planner))
    return _after(repairer, Conversion(facts, plan, view))


def untuned(facts: Facts, original: View, reference: Reference) -> Conversion:
    planner = Planner(facts)
    repairer = Repairer(planner, original)
    best = repairer.made_sound(attempted(facts.sites, reference, _first_plan(planner)), reference, with_results=False)
    return _after(repairer, Conversion(facts, best.plan, best.view, best.outcome))


def tuned(
    facts: Facts, original: View, reference: Reference, max_trials: int, clock: Clock | None = None
) -> Conversion:
    planner, attempt, clock = Planner(facts), partial(attempted, facts.sites, reference), clock or Clock()
    if reference.samples.origin is Origin.MADE_UP:
        clock.hurry()
    budget = Budget(max_trials, partial(reference.harness.progress, "tuning"), clock)
    tuner, repairer = Tuner(planner, reference, attempt, budget), Repairer(planner, original)
    weights_only = facts.policy.level is Level.WEIGHTS

    first = attempt(planner.plan({}, () if weights_only else None))
    if would_mislead_tuner(first.outcome, reference):
        first = repairer.made_sound(first, reference, with_results=True)

    with clock.running(tuner.status):
        best = tuner.tune_weights(first) if weights_only else tuner.tune_nodes(tuner.tune_sums(first))
        if not weights_only and facts.policy.stores_weights and best.outcome.score <= 1:
            stored = tuner.tune_weights(attempt(planner.plan(tuner.tuned, ())))
            best = stored if stored.outcome.score <= 1 else best
    tuning, notes = None, []
    if budget.used:
        before = take_census(first.view, first.outcome.measures).work_share
        tuning = Tuning(budget.used, len(first.plan.low - best.plan.low), before, len(best.plan.fp32_sums))
        if budget.is_late and best.outcome.score <= 1:
            notes.append(f"the tuner was short of time, and may have missed a cheaper plan; {clock.how_to_get_more}")

    best = repairer.made_sound(best, reference, with_results=True)
    problem = tuner.problem if best.outcome.score > 1 else None
    return _after(repairer, Conversion(facts, best.plan, best.view, best.outcome, tuning, problem, tuple(notes)))


def _after(repairer: Repairer, conversion: Conversion) -> Conversion:
    conversion = replace(conversion, notes=(*conversion.notes, *repairer.notes), unrepaired=repairer.unrepaired)
    if repairer.unrepaired:
        return replace(conversion, problem="no nodes were found whose move to fp32 would repair the model")
    return conversion


def _first_plan(planner: Planner) -> Plan:
    return planner.plan({}, () if planner.facts.policy.stores_weights else None)
