"""Carrying out a plan: the model that it gives, and how that does on the samples."""

from __future__ import annotations

from amp.graph.sites import Sites
from amp.graph.view import View
from amp.plan.plan import Plan
from amp.policy.targets import Target
from amp.rewrite.casts import apply_plan
from amp.rewrite.stamp import stamp
from amp.tune.trials import Attempt
from amp.verification.reference import Reference
from amp.verification.verifier import Verifier


def rewritten(sites: Sites, plan: Plan, target: Target) -> View:
    model = apply_plan(sites, plan)
    stamp(model, plan, target)
    return View(model)


def attempted(sites: Sites, reference: Reference, plan: Plan) -> Attempt:
    view = rewritten(sites, plan, reference.harness.target)
    return Attempt(plan, view, Verifier(reference, view, plan.fmt, plan.preparation.loss_scaling).run())
