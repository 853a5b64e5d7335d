"""A plan with the model that it gives: found by search, or taken from a plan file."""

from __future__ import annotations

from dataclasses import dataclass, replace

from amp.choices import Level
from amp.errors import InputError
from amp.graph.census import take_census
from amp.graph.sites import Sites
from amp.graph.view import View
from amp.plan.hazard import Facts
from amp.plan.plan import Plan
from amp.plan.planfile import SavedPlan
from amp.plan.planner import Planner
from amp.plan.replay import recheck
from amp.rewrite.casts import apply_plan
from amp.rewrite.stamp import stamp
from amp.tune.trials import Attempt
from amp.tune.tuner import Tuner
from amp.verification.findings import Tuning
from amp.verification.reference import Reference
from amp.verification.verifier import Outcome, Verifier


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


def replayed(facts: Facts, saved: SavedPlan) -> Conversion:
    plan = saved.plan_for(facts.view)
    if not plan.stored_weights <= facts.view.constants.keys():
        plan = _with_weights_found_again(plan, facts, saved.path)
    plan, notes = recheck(plan, facts, saved.path)
    return Conversion(facts, plan, _converted(facts.sites, plan), notes=tuple(notes))


def _with_weights_found_again(plan: Plan, facts: Facts, where: str) -> Plan:
    """A version 1 plan names its weights. If it stored all that could be, new names leave no doubt."""
    storable = Planner(facts).storable(plan.fp32, ())
    if len(storable) != len(plan.stored_weights):
        raise InputError(
            f"{where}: this version 1 plan stores some weights in 16 bits by name, and their names have changed; "
            "replay it on the model that it was made for with --save-plan, which brings it up to date"
        )
    return replace(plan, stored_weights=storable)


def planned(facts: Facts) -> Conversion:
    plan = Planner(facts).plan({}, () if facts.policy.stores_weights else None)
    return Conversion(facts, plan, _converted(facts.sites, plan))


def tuned(facts: Facts, reference: Reference, max_trials: int) -> Conversion:
    def attempt(plan: Plan) -> Attempt:
        view = _converted(facts.sites, plan)
        return Attempt(plan, view, Verifier(reference, view, plan.form, plan.preparation.loss_scaling).run())

    planner = Planner(facts)
    tuner = Tuner(planner, reference, attempt, max_trials)
    if facts.policy.level is Level.WEIGHTS:
        first = attempt(planner.plan({}, ()))
        best = tuner.tune_weights(first)
    else:
        first = attempt(planner.plan({}))
        best = tuner.tune_nodes(first)
        if facts.policy.stores_weights and best.outcome.score <= 1:
            stored = tuner.tune_weights(attempt(planner.plan(tuner.tuned, ())))
            best = stored if stored.outcome.score <= 1 else best
    tuning = None
    if tuner.budget.used:
        before = take_census(first.view, first.outcome.measures).work_share
        tuning = Tuning(tuner.budget.used, len(first.plan.low - best.plan.low), before)
    problem = tuner.problem if best.outcome.score > 1 else None
    return Conversion(facts, best.plan, best.view, best.outcome, tuning, problem)


def _converted(sites: Sites, plan: Plan) -> View:
    model = apply_plan(sites, plan)
    stamp(model, plan)
    return View(model)
