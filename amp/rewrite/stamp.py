"""The record that a converted model carries in its metadata."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from amp.choices import Level
from amp.codec import decode, encode
from amp.errors import InputError
from amp.graph.assumptions import statements
from amp.model.model import Model
from amp.plan.migration import VERSION, migrated_metadata
from amp.plan.plan import Plan
from amp.plan.reasons import Rule, Why
from amp.policy.targets import Target, shipped_targets
from amp.prepare.record import Preparation
from amp.version import __version__

_VERSION_KEY, _PLAN_KEY = "amp.version", "amp.plan"


class Fp32Group(NamedTuple):
    rule: str
    reason: str
    nodes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Stamp:
    version: int = VERSION
    assumes: tuple[str, ...] = ()
    dtype: str
    level: Level
    bits: int | None = None
    target: str
    preparation: Preparation
    low_io: frozenset[str]
    rewritten: Mapping[str, int] = field(default_factory=dict)
    low_nodes: int
    fp32_sums: int = 0
    stored_weights: int
    rescaled: Mapping[str, tuple[int, ...]]
    fp32: tuple[Fp32Group, ...]

    @property
    def reasons(self) -> dict[str, Why]:
        """For each node that is fp32."""
        reasons = {key: Why.stored(group.rule, group.reason) for group in self.fp32 for key in group.nodes}
        undoing = Why(Rule.RESCALED, "undoes the power of two that keeps a 16-bit matmul in range")
        return reasons | dict.fromkeys(self.rescaled, undoing)


def stamp(model: Model, plan: Plan, target: Target) -> None:
    by_reason: dict[Why, list[str]] = {}
    for key in sorted(plan.fp32):
        by_reason.setdefault(plan.fp32[key], []).append(key)
    preparation, none = plan.preparation, frozenset[str]()
    record = Stamp(
        assumes=(*statements(preparation.assumes, preparation.padding), *target.assumes),
        dtype=plan.dtype,
        level=plan.level,
        bits=plan.fewest_bits,
        target=plan.target,
        # Only a replay needs the names of values, and a large model has thousands.
        preparation=replace(preparation, kept=none, claimed=none, fused=()),
        low_io=plan.low_io,
        rewritten=Counter(str(lowering) for lowering, _ in preparation.fused),
        low_nodes=len(plan.low),
        fp32_sums=len(plan.fp32_sums),
        stored_weights=len(plan.stored_weights),
        rescaled={key: plan.rescales[key].shifts[:2] for key in sorted(plan.rescales)},
        fp32=tuple(Fp32Group(why.rule, why.reason, tuple(keys)) for why, keys in by_reason.items()),
    )
    entries, text = model.proto.metadata_props, json.dumps(encode(record), separators=(",", ":"))
    for key, value in ((_VERSION_KEY, __version__), (_PLAN_KEY, text)):
        entry = next((entry for entry in entries if entry.key == key), None) or entries.add(key=key)
        entry.value = value


def read_stamp(model: Model) -> Stamp | None:
    text = next((entry.value for entry in model.proto.metadata_props if entry.key == _PLAN_KEY), None)
    if text is None:
        return None
    try:
        record: Stamp = decode(Stamp, migrated_metadata(json.loads(text)), _PLAN_KEY)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{model.label}: its metadata entry {_PLAN_KEY!r} is damaged: {error}") from error
    return record


def stated_target(model: Model) -> str:
    """The name of the target that amp converted a model for, or of the default one."""
    found = read_stamp(model)
    if found and found.target not in shipped_targets():
        raise InputError(f"{model.label}: it was converted for the target {found.target!r}; pass its file to --target")
    return found.target if found else "onnx"


def stated_assumptions(model: Model) -> tuple[str, ...]:
    """What a model that amp converted takes for granted about its inputs and its runtime."""
    found = read_stamp(model)
    return found.assumes if found else ()
