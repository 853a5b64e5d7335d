"""Fitting a saved plan to the model as it is now: perhaps retrained, and perhaps prepared by a later amp."""

from __future__ import annotations

from dataclasses import replace

from amp.errors import InputError
from amp.graph.view import View
from amp.pipeline.stages.attempts import rewritten
from amp.pipeline.stages.conversion import Conversion
from amp.plan.hazard import Facts
from amp.plan.plan import Plan
from amp.plan.planfile import SavedPlan, renamed
from amp.plan.planner import Planner
from amp.plan.replay import recheck
from amp.plan.structure import differences, differences_beside, key_of, site_ids, structure_of


def check_fits(saved: SavedPlan, original: View) -> None:
    """Refuse another graph before the long work. An older plan knows only the prepared graph, and must wait for it."""
    if saved.version >= 3:
        _refuse(saved, differences(saved.structure, structure_of(original)))


def replayed(facts: Facts, saved: SavedPlan, original: View) -> Conversion:
    if saved.version < 3:
        _refuse(saved, _differences_when_prepared(saved, facts.view, original))
    plan, notes = recheck(_for_these_sites(saved, facts, original), facts, saved.path)
    return Conversion(facts, plan, rewritten(facts.sites, plan, facts.policy.target), notes=tuple(notes))


def _refuse(saved: SavedPlan, changes: str) -> None:
    if changes:
        raise InputError(
            f"{saved.path}: the graph has changed since this plan was made: {changes}; "
            "convert without --plan to make a new one"
        )


def _differences_when_prepared(saved: SavedPlan, prepared: View, original: View) -> str:
    now = structure_of(prepared, through_copies=False)
    remade = saved.cleaned | {rewrite.result for rewrite in saved.plan.preparation.fused}
    remade |= {key for key, node in original.producer.items() if key in now and now[key].op != node.op}
    if saved.version == 1 or not remade:
        return differences(saved.structure, now)
    return differences_beside(remade, saved.structure, now, original)


def _for_these_sites(saved: SavedPlan, facts: Facts, original: View) -> Plan:
    """A precision counts only for the op that it was decided for, so some sites may be left without one."""
    ops = {key: site.node.op for key, site in facts.sites.all.items()}
    key_by_id = {site_id: key for key, site_id in site_ids(ops, original).items()}
    ids = site_ids(saved.site_ops, original) if saved.version == 2 else {}  # it stored amp's own names as they were
    keys = {}
    for name, op in saved.site_ops.items():
        key = name if saved.version == 1 else key_by_id.get(ids.get(name, name), "")
        if key in ops and op in (ops[key], ""):  # older versions give no op for a Loop's or an If's later results
            keys[name] = key
    plan = replace(renamed(saved.plan, keys), preparation=facts.preparation)

    ports = {keys.get(name, name): inputs for name, inputs in saved.stored_inputs.items()}
    stored = set[str]()
    for node in facts.view.nodes:
        stored.update(name for port, name in enumerate(node.inputs) if port in ports.get(key_of(node), ()))
    if plan.stored_weights <= facts.view.constants.keys():
        return replace(plan, stored_weights=plan.stored_weights | stored)
    return _with_weights_found_again(plan, facts, saved.path)


def _with_weights_found_again(plan: Plan, facts: Facts, where: str) -> Plan:
    """A version 1 plan names its weights. If it stored all that could be, new names leave no doubt."""
    storable = Planner(facts).storable(plan.fp32, ())
    if len(storable) != len(plan.stored_weights):
        raise InputError(
            f"{where}: this version 1 plan stores some weights in 16 bits by name, and their names have changed; "
            "replay it on the model that it was made for with --save-plan, which brings it up to date"
        )
    return replace(plan, stored_weights=storable)
