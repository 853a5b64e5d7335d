"""The record that a converted model carries in its metadata."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, replace

from amp.errors import InputError
from amp.graph.assumptions import statements
from amp.model.model import Model
from amp.plan.older_plans import upgraded_preparation
from amp.plan.plan import Plan
from amp.plan.reasons import Rule, Why
from amp.plan.storing import heading, read_preparation
from amp.policy.targets import Target
from amp.prepare.record import Preparation
from amp.version import __version__

_VERSION_KEY, _PLAN_KEY, _FORMAT = "amp.version", "amp.plan", 3


@dataclass(frozen=True)
class Stamp:
    preparation: Preparation
    fp32: dict[str, Why]
    target: str
    assumes: tuple[str, ...]


def stamp(model: Model, plan: Plan, target: Target) -> None:
    by_reason: dict[Why, list[str]] = {}
    for key in sorted(plan.fp32):
        by_reason.setdefault(plan.fp32[key], []).append(key)
    preparation = plan.preparation
    record = {
        "version": _FORMAT,
        "assumes": (*statements(preparation.assumes, preparation.padding), *target.assumes),
        # Only a replay needs the name of each rewritten value, and a large model has thousands.
        **heading(replace(plan, preparation=replace(preparation, kept=frozenset(), fused=()))),
        "rewritten": Counter(str(rewrite.form) for rewrite in preparation.fused),
        "low_nodes": len(plan.low),
        "fp32_sums": len(plan.fp32_sums),
        "stored_weights": len(plan.stored_weights),
        "rescaled": {key: [plan.rescales[key].left, plan.rescales[key].right] for key in sorted(plan.rescales)},
        "fp32": [{**why._asdict(), "nodes": keys} for why, keys in by_reason.items()],
    }
    entries = model.proto.metadata_props
    for key, value in ((_VERSION_KEY, __version__), (_PLAN_KEY, json.dumps(record, separators=(",", ":")))):
        entry = next((entry for entry in entries if entry.key == key), None) or entries.add(key=key)
        entry.value = value


def read_stamp(model: Model) -> Stamp | None:
    text = next((entry.value for entry in model.proto.metadata_props if entry.key == _PLAN_KEY), None)
    if text is None:
        return None
    try:
        record = json.loads(text)
        fp32 = {key: Why.stored(group["rule"], group["reason"]) for group in record["fp32"] for key in group["nodes"]}
        undoing = Why(Rule.RESCALED, "undoes the power of two that keeps a 16-bit product in range")
        fp32.update(dict.fromkeys(record["rescaled"], undoing))
        if record["version"] >= 3:
            preparation, assumes = read_preparation(record["preparation"]), tuple(map(str, record["assumes"]))
        else:
            preparation = read_preparation(upgraded_preparation(record["preparation"]))
            assumes = statements(preparation.assumes, preparation.padding)
        return Stamp(preparation, fp32, str(record["target"]), assumes)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{model.label}: its metadata entry {_PLAN_KEY!r} is damaged: {error!r}") from error


def stated_assumptions(model: Model) -> tuple[str, ...]:
    """What a model that amp converted takes for granted about its inputs and its runtime."""
    found = read_stamp(model)
    return found.assumes if found else ()
