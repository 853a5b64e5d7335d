"""The record that a converted model carries in its metadata."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace

from amp.errors import InputError
from amp.model.model import Model
from amp.plan.plan import Plan
from amp.plan.planfile import read_preparation, settings
from amp.plan.reasons import Rule, Why
from amp.prepare.record import Preparation
from amp.version import __version__

_VERSION_KEY, _PLAN_KEY, _FORMAT = "amp.version", "amp.plan", 2


@dataclass(frozen=True)
class Stamp:
    preparation: Preparation
    fp32: dict[str, Why]
    target: str


def stamp(model: Model, plan: Plan) -> None:
    by_reason: dict[Why, list[str]] = {}
    for key in sorted(plan.fp32):
        by_reason.setdefault(plan.fp32[key], []).append(key)
    preparation = plan.preparation
    record = {
        "version": _FORMAT,
        **settings(replace(plan, preparation=replace(preparation, tidied={}, fused={}))),
        # Only a replay needs the name of each rewritten value, and a large model has thousands.
        "rewritten": {
            str(form): len(results) for form, results in (*preparation.tidied.items(), *preparation.fused.items())
        },
        "low_nodes": len(plan.low),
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
        return Stamp(read_preparation(record["preparation"]), fp32, str(record["target"]))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{model.label}: its metadata entry {_PLAN_KEY!r} is damaged: {error!r}") from error
