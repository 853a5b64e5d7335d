"""Finding a plan and its converted model: by calibration and search, or from a saved plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from amp.errors import InputError
from amp.graph.census import take_census
from amp.graph.costs import Measures
from amp.graph.view import View
from amp.measure.calibrate import calibrate
from amp.pipeline.evidence import Evidence
from amp.pipeline.options import Options, make_loss_scaling, wants_trace
from amp.pipeline.prepare import Prepared, prepare, prepare_again
from amp.plan.constants import Constants
from amp.plan.plan import Plan
from amp.plan.planfile import SavedPlan
from amp.plan.planner import Planner
from amp.plan.replay import recheck
from amp.policy.policy import Policy
from amp.policy.targets import shipped_targets
from amp.rewrite.casts import apply_plan
from amp.rewrite.stamp import stamp
from amp.tune.trials import Attempt
from amp.tune.tuner import Tuner
from amp.verification.findings import Tuning, Verification
from amp.verification.reference import Reference
from amp.verification.verifier import Outcome, Verifier

MAX_TRIALS = 200


@dataclass(frozen=True)
class Conversion:
    prepared: Prepared
    constants: Constants
    measures: Measures
    """Of the prepared model."""
    plan: Plan
    view: View
    """Of the converted model."""
    outcome: Outcome | None
    """On the samples that the plan was made from, if it was tried on them."""
    tuning: Tuning | None = None
    problem: str | None = None


def search_plan(original: View, policy: Policy, evidence: Evidence, options: Options) -> Conversion:
    prepared = prepare(original, policy, make_loss_scaling(options))
    scaling, bench = prepared.preparation.loss_scaling, evidence.bench
    samples = evidence.samples if policy.level != "weights" else None
    measures = calibrate(prepared.sites.view, samples, bench.cpu, bench.progress, scaling) if samples else Measures()
    bench.progress("planning", 0, None)
    planner = Planner(prepared.sites, policy, prepared.preparation, measures, bench.criteria.forgives)
    reference = evidence.for_tuning if options.get("tune", True) else None
    if reference is None:
        plan = planner.plan({}, () if policy.stores_weights else None)
        return Conversion(prepared, planner.constants, measures, plan, _converted(prepared, plan), None)

    max_trials = options.get("max_trials", MAX_TRIALS)
    if max_trials < 0:
        raise InputError("--max-trials must be 0 or more")
    attempt = _attempter(prepared, reference)
    tuner = Tuner(planner, reference, attempt, max_trials)
    weights_only = policy.level == "weights"
    first = attempt(planner.plan({}, () if weights_only else None))
    best = tuner.tune_weights(first) if weights_only else tuner.tune_nodes(first)
    if policy.stores_weights and not weights_only and best.outcome.score <= 1:
        stored = tuner.tune_weights(attempt(planner.plan(tuner.tuned, ())))
        best = stored if stored.outcome.score <= 1 else best
    tuning = None
    if tuner.budget.used:
        before = take_census(first.view, first.outcome.measures).work_share
        tuning = Tuning(tuner.budget.used, len(first.plan.low - best.plan.low), before)
    problem = tuner.problem if best.outcome.score > 1 else None
    return Conversion(prepared, planner.constants, measures, best.plan, best.view, best.outcome, tuning, problem)


def with_plans_settings(options: Options, saved: SavedPlan | None) -> Options:
    """A replay has the plan's dtype and level, and is verified for the plan's target unless told otherwise."""
    if saved is None:
        return options
    plan, path = saved.plan, options["plan"]
    for key, value in (("dtype", plan.dtype), ("level", plan.level)):
        if options.get(key, value) != value:
            raise InputError(f"{path}: the plan is for --{key} {value}, not {options[key]}")
    if "target" not in options and plan.target not in shipped_targets():
        raise InputError(f"{path}: the plan is for the target {plan.target!r}; pass its file to --target")
    return {"target": plan.target, **options, "dtype": plan.dtype, "level": plan.level}


def replay_plan(original: View, saved: SavedPlan, options: Options) -> Conversion:
    path = options["plan"]
    prepared = prepare_again(original, saved.plan.preparation, saved.plan.form)
    saved.check_fits(prepared.sites.view, str(path))
    constants = Constants(prepared.sites)
    plan, notes = recheck(saved.plan, prepared.sites, constants, str(path))
    deciding = (
        "allow",
        "deny",
        "fallback",
        "lists",
        "keep_fp32",
        "force_low",
        "io",
        "low_weights",
        "loss_seed",
    )
    if unused := [f"--{key.replace('_', '-')}" for key in deciding if options.get(key)]:
        notes.append(f"the plan decides every node, so {', '.join(unused)} had no effect")
    prepared = replace(prepared, notes=(*prepared.notes, *notes))
    return Conversion(prepared, constants, Measures(), plan, _converted(prepared, plan), None)


def judge(conversion: Conversion, evidence: Evidence, options: Options) -> tuple[Verification, Measures] | None:
    """The verdict's evidence: the held-out samples if there are any, unless the others already fail."""
    outcome, reference = conversion.outcome, evidence.for_tuning if conversion.outcome else None
    if outcome is None or (outcome.score <= 1 and evidence.for_verdict is not reference):
        outcome, reference = None, evidence.for_verdict
    if reference is None:
        return None
    verifier = Verifier(reference, conversion.view, conversion.plan.form, conversion.plan.preparation.loss_scaling)
    outcome = outcome or verifier.run()
    return verifier.conclude(outcome.verification, trace=wants_trace(options)), outcome.measures


def _converted(prepared: Prepared, plan: Plan) -> View:
    model = apply_plan(prepared.sites, plan)
    stamp(model, plan)
    return View(model)


def _attempter(prepared: Prepared, reference: Reference) -> Callable[[Plan], Attempt]:
    def attempt(plan: Plan) -> Attempt:
        view = _converted(prepared, plan)
        return Attempt(plan, view, Verifier(reference, view, plan.form, plan.preparation.loss_scaling).run())

    return attempt
