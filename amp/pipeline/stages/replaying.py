"""Fitting a saved plan to the model as it is now: perhaps retrained, and perhaps fused otherwise by a later amp."""

from __future__ import annotations

from dataclasses import replace

from amp.errors import InputError
from amp.graph.view import View
from amp.pipeline.request import Request
from amp.pipeline.stages.conversion import Conversion, rewritten
from amp.plan.hazard import Facts
from amp.plan.plan import Plan
from amp.plan.planfile import SavedPlan
from amp.plan.planner import Planner
from amp.plan.reasons import Rule, Why
from amp.plan.replay import recheck
from amp.plan.structure import differences, key_of, site_ids, structure_of, values_of


def check_fits(saved: SavedPlan, original: View, request: Request) -> None:
    if changes := differences(saved.structure, structure_of(original)):
        raise InputError(
            f"{request.settings.converting.plan}: the graph has changed since this plan was made: {changes}; "
            "convert without --plan to make a new one"
        )


def replayed(saved: SavedPlan, facts: Facts, original: View, request: Request) -> Conversion:
    where = str(request.settings.converting.plan)
    plan, notes = recheck(_for_these_sites(saved, facts, original, where), facts, where)
    return replace(rewritten(facts, plan), notes=tuple(notes))


def _for_these_sites(saved: SavedPlan, facts: Facts, original: View, where: str) -> Plan:
    """fp32 holds for whatever makes a value now, and 16 bits only for the same op. So some sites may get neither."""
    ops = {key: site.node.op for key, site in facts.sites.all.items()}
    ids, by_id = site_ids(ops, values_of(original)), {entry.id: entry for entry in saved.nodes}
    entries = {key: by_id[ids[key]] for key in ops if ids[key] in by_id}
    for entry in saved.nodes:
        # No rule would find these again, so they pass to the fused op that has taken their node in.
        if entry.precision == "fp32" and entry.rule in (Rule.TUNER, Rule.REPAIR) and entry.id not in ops:
            heirs = original.downstream([entry.id], lambda step: step.source not in facts.view.producer)
            entries.update(dict.fromkeys(heirs & ops.keys(), entry))
    low = {
        key: entry
        for key, entry in entries.items()
        if entry.precision == saved.dtype and (entry.becomes or entry.op) in (ops[key], None)
    }
    plan = Plan(
        dtype=saved.dtype.value,
        level=saved.level,
        target=saved.target,
        preparation=facts.preparation,
        low=frozenset(low),
        fp32={key: Why.stored(each.rule, each.reason) for key, each in entries.items() if each.precision == "fp32"},
        rescales={key: entry.rescale for key, entry in low.items() if entry.rescale},
        low_io=saved.low_io,
        stored_weights=frozenset(),
        forced=frozenset(key for key, entry in low.items() if entry.forced),
        fp32_sums=frozenset(key for key, entry in low.items() if entry.sums == "fp32"),
    )
    stored, bits = set(_named_weights(saved, plan, facts, where)), dict[str, int]()
    for node in facts.view.nodes:
        if reader := by_id.get(ids.get(key_of(node), key_of(node))):
            stored.update(name for port, name in enumerate(node.inputs) if port in reader.stored_inputs)
            for port, name in enumerate(node.inputs):
                if str(port) in reader.bits:  # an edit that gives one reader more bits gives them to the weight
                    bits[name] = max(bits.get(name, 0), reader.bits[str(port)])
    return replace(plan, stored_weights=frozenset(stored), fewest_bits=saved.bits, bits=bits)


def _named_weights(saved: SavedPlan, plan: Plan, facts: Facts, where: str) -> frozenset[str]:
    """Exporters rename weights. If the plan names as many as can be stored, new names leave no doubt."""
    if saved.stored_weights <= facts.view.constants.keys():
        return saved.stored_weights
    storable = Planner(facts).storable(plan.fp32, ())
    if len(storable) != len(saved.stored_weights):
        raise InputError(
            f"{where}: this plan stores some weights in 16 bits by name, and their names have changed; "
            "replay it on the model that it was made for with --save-plan, which brings it up to date"
        )
    return storable
