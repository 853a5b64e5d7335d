"""A plan with the model that it gives, and the tuning that leads from one such conversion to a better one."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

from amp.choices import Level, Origin
from amp.graph.view import View
from amp.graph.work.census import take_census
from amp.pipeline.request import Request
from amp.plan.hazard import Facts
from amp.plan.plan import Plan
from amp.plan.planner import Planner
from amp.rewrite.casts import apply_plan
from amp.rewrite.quantised import Rounded
from amp.rewrite.stamp import stamp
from amp.tune.clock import logging_status, now
from amp.tune.search import Budget
from amp.tune.trials import Attempt
from amp.tune.tuner import Tuner, with_stored_weights
from amp.verification.findings import SizeTrial, Tuning
from amp.verification.reference import Reference
from amp.verification.verifier import Outcome, Verifier

_TRIALS_ON_MADE_UP_INPUTS = 40  # no amount of tuning on those gives a conclusive result
_LEAST_SAVING = 0.01  # of the file; less is not worth another verification
_RUNS_AFTER_THE_SEARCH = 3  # the trial that is under way, the try of its result, and the check of the file


@dataclass(frozen=True)
class Conversion:
    facts: Facts
    """Of the prepared model."""
    plan: Plan
    view: View
    """Of the converted model."""
    outcome: Outcome | None = None
    """On the samples that the plan was made from, if it was tried on them."""
    seconds: float = 0.0
    """How long that try took."""
    tuning: Tuning | None = None
    size_trials: tuple[SizeTrial, ...] = ()
    problem: str | None = None
    notes: tuple[str, ...] = ()
    unrepaired: str | None = None
    """What breaks the model, if no nodes were found whose move to fp32 would cure it."""

    def by(self, plan: Plan, tried_on: Reference | None) -> Conversion:
        """The conversion by another plan, with what has been noted so far."""
        new = rewritten(self.facts, plan, tried_on)
        return replace(self, plan=plan, view=new.view, outcome=new.outcome)

    def as_attempt(self) -> Attempt:
        assert self.outcome is not None
        return Attempt(self.plan, self.view, self.outcome)


def rewritten(
    facts: Facts, plan: Plan, tried_on: Reference | None = None, rounded: Collection[Rounded] = ()
) -> Conversion:
    """Carry out the plan, and judge the result on the samples if there are any."""
    start, model = now(), apply_plan(facts.sites, plan, rounded)
    stamp(model, plan, facts.policy.target)
    view = View(model)
    outcome = Verifier(tried_on, view, plan.fmt, plan.preparation.loss_scaling).run() if tried_on else None
    return Conversion(facts, plan, view, outcome, now() - start)


def first_plan(planner: Planner, *, will_be_tuned: bool) -> Plan:
    """The tuner settles the nodes first, and only then narrows the weights of those in fp32."""
    policy, plan = planner.facts.policy, planner.plan({})
    stores_now = policy.level is Level.WEIGHTS if will_be_tuned else policy.stores_weights
    return with_stored_weights(planner, plan) if stores_now else plan


def _is_worth_storing(plan: Plan, facts: Facts, converted: View) -> bool:
    saved = 2 * sum(math.prod(facts.view.constants[name].dims) for name in plan.stored_weights)
    return facts.policy.target.folds_casts and saved > _LEAST_SAVING * converted.model.size()


def tuned(conversion: Conversion, planner: Planner, reference: Reference, request: Request) -> Conversion:
    facts, first, max_trials = conversion.facts, conversion.as_attempt(), request.settings.converting.max_trials
    is_made_up = reference.samples.origin is Origin.MADE_UP
    trials = min(max_trials, _TRIALS_ON_MADE_UP_INPUTS) if is_made_up else max_trials
    deadline = request.deadline.earlier(_RUNS_AFTER_THE_SEARCH * conversion.seconds)
    budget = Budget(trials, deadline, partial(reference.harness.progress, "tuning"))

    def attempt(plan: Plan) -> Attempt:
        return rewritten(facts, plan, reference).as_attempt()

    tuner, weights_only = Tuner(planner, reference, attempt, budget), facts.policy.level is Level.WEIGHTS
    with logging_status(tuner.status):
        best = tuner.tune_weights(first) if weights_only else tuner.tune_nodes(tuner.tune_sums(first))
        halved = with_stored_weights(planner, best.plan)
        is_wanted = facts.policy.stores_weights or (not is_made_up and _is_worth_storing(halved, facts, best.view))
        if not weights_only and is_wanted and best.outcome.score <= 1:
            stored = tuner.tune_weights(attempt(halved))
            best = stored if stored.outcome.score <= 1 else best

    tuning, notes, problem = None, conversion.notes, tuner.problem if best.outcome.score > 1 else None
    if budget.used:
        before = take_census(first.view, first.outcome.measures).work_share
        tuning = Tuning(budget.used, len(first.plan.low - best.plan.low), before, len(best.plan.fp32_sums))
        if budget.is_late and not problem:
            notes += ("the tuner was short of time, and may have missed a cheaper plan; --max-time allows more",)
    if problem and trials < max_trials and budget.used >= trials:
        problem = f"the tuner stops after {trials} trials on made-up inputs, so pass real ones with --data"
    changed = replace(conversion, plan=best.plan, view=best.view, outcome=best.outcome)
    return replace(changed, tuning=tuning, notes=notes, problem=problem)
