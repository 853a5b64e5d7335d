"""Plans as JSON. A file holds what was decided, and is tied to the original's structure, not to its weights."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from amp import files
from amp.choices import Dtype, Level
from amp.codec import decode, encode
from amp.errors import InputError
from amp.graph.assumptions import Assumed
from amp.graph.sites import Sites
from amp.graph.view import View
from amp.plan.migration import VERSION, migrated_plan
from amp.plan.plan import LARGEST_SHIFT, Plan, Rescale
from amp.plan.reasons import Rule
from amp.plan.structure import Structure, Wired, key_of, site_ids, structure_of, values_of
from amp.prepare.record import Preparation
from amp.settings import OPTIONS, Settings

FORMAT = "amp-plan"

# A provider belongs to one machine, and a metric is code, which opening a plan must not run.
_JUDGING = ("tolerance", "atol", "rtol", "judge", "max_shape", "shape", "state", "steps")
_BY_USER = (Rule.KEEP_FP32, Rule.PLAN)


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One line of the file: a node of the original, a site of the prepared graph, or both."""

    id: str
    op: str | None = None
    """In the original."""
    wiring: str | None = None
    becomes: str | None = None
    """The op for which the precision was decided, if that is another."""
    precision: str | None
    forced: bool = False
    sums: str | None = None
    """Is "fp32" where a 16-bit matmul is written so that it accumulates in fp32."""
    rule: str = Rule.PLAN
    reason: str = "the plan file says so"
    rescale: Rescale | None = None
    stored_inputs: tuple[int, ...] = ()
    """Which of its inputs are weights that are stored in 16 bits. Their names may change."""
    bits: Mapping[str, int] = field(default_factory=dict)
    """For each of its inputs that is a quantised weight, by position."""


@dataclass(frozen=True, kw_only=True)
class SavedPlan:
    dtype: Dtype
    level: Level
    bits: int | None = None
    target: str
    preparation: Preparation
    low_io: frozenset[str]
    stored_weights: frozenset[str] = frozenset()
    """More weights that are stored in 16 bits, by name."""
    judging: Mapping[str, Any] = field(default_factory=dict)
    """The options that it was judged with, parsed."""
    by_metric: bool = False
    nodes: tuple[Entry, ...]

    def __post_init__(self) -> None:
        shifts = list(self.preparation.stream_shifts.values())
        for node in self.nodes:
            if node.precision not in (self.dtype, "fp32", None):
                raise ValueError(f"the precision of {node.id!r} must be {self.dtype} or fp32")
            if not {*node.bits.values()} <= {4, 8, 16}:
                raise ValueError(f"the bits of {node.id!r} must be 4, 8 or 16")
            shifts += node.rescale.shifts[:2] if node.rescale else ()
        if (largest := max(shifts, key=abs, default=0)) not in range(-LARGEST_SHIFT, LARGEST_SHIFT + 1):
            raise ValueError(f"a shift of {largest} is beyond the largest, {LARGEST_SHIFT}")
        for kind, inputs, axes in self.preparation.assumes | self.preparation.refuted:
            if kind in (Assumed.SAME_SIZE, Assumed.SUM_OF_SIZES) and not 1 < len(inputs) == len(axes):
                raise ValueError(f"the assumption {kind} needs several inputs, and an axis of each")

    @classmethod
    def of(cls, plan: Plan, sites: Sites, original: View, settings: Settings) -> SavedPlan:
        ids = site_ids({key: site.node.op for key, site in sites.all.items()}, values_of(original))
        entries: dict[str, dict[str, Any]] = {
            key: {"op": op, "wiring": digest} for key, (op, digest) in structure_of(original).items()
        }
        for key, site in sites.all.items():
            entry = entries.setdefault(ids[key], {})
            entry["becomes"] = None if site.node.op == entry.get("op") else site.node.op
            entry |= (
                {"precision": "fp32", **plan.fp32[key]._asdict()} if key in plan.fp32 else {"precision": plan.dtype}
            )
            entry |= {"forced": key in plan.forced, "sums": "fp32" if key in plan.fp32_sums else None}
            entry["rescale"] = plan.rescales.get(key)
        for node in sites.view.nodes:
            if ports := tuple(port for port, name in enumerate(node.inputs) if name in plan.stored_weights):
                entries.setdefault(ids.get(key_of(node), key_of(node)), {})["stored_inputs"] = ports
            if bits := {str(port): plan.bits[name] for port, name in enumerate(node.inputs) if name in plan.bits}:
                entries.setdefault(ids.get(key_of(node), key_of(node)), {})["bits"] = bits
        return cls(
            dtype=Dtype(plan.dtype),
            level=plan.level,
            bits=plan.fewest_bits,
            target=plan.target,
            preparation=replace(plan.preparation, fused=()),
            low_io=plan.low_io,
            judging={name: settings.values[name] for name in _JUDGING if settings.has(name)},
            by_metric=settings.judging.metric is not None,
            nodes=tuple(
                Entry(id=key, precision=entry.pop("precision", None), **entry) for key, entry in entries.items()
            ),
        )

    @property
    def structure(self) -> Structure:
        """What it knows of the original."""
        return {node.id: Wired(node.op, node.wiring) for node in self.nodes if node.op}

    @property
    def unfusable(self) -> set[str]:
        """The original's nodes whose precision an option or an edit by hand has set. No fusion may take them in."""
        own = (node for node in self.nodes if not node.becomes)
        return {node.id for node in own if node.forced or (node.precision == "fp32" and node.rule in _BY_USER)}

    def to_json(self) -> str:
        """One line for each node, without what is at its default, so that a diff shows what moved."""
        judging = {name: dict(value) if isinstance(value, tuple) else value for name, value in self.judging.items()}
        head = {"format": FORMAT, "version": VERSION, **encode(replace(self, judging=judging))}
        blank, lines = encode(Entry(id="", precision="")), []
        for node in head.pop("nodes"):
            lines.append("    " + json.dumps({key: value for key, value in node.items() if value != blank[key]}))
        return json.dumps(head, indent=2)[:-2] + ',\n  "nodes": [\n' + ",\n".join(lines) + "\n  ]\n}\n"


def read_plan(path: Path) -> SavedPlan:
    stored = files.parse(path, json.loads)
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise InputError(f"{path}: not a plan that amp saved")
    if stored.get("version") not in range(1, VERSION + 1):
        raise InputError(f"{path}: plan version {stored.get('version')!r} is unknown; this amp reads 1 to {VERSION}")
    try:
        saved: SavedPlan = decode(SavedPlan, migrated_plan(stored), "plan")
        judging = {name: OPTIONS[name].parsed(name, saved.judging[name]) for name in _JUDGING if name in saved.judging}
        return replace(saved, judging=judging)
    except KeyError as error:
        raise InputError(f"{path}: the plan lacks {error}") from error
    except (TypeError, ValueError, AttributeError, InputError) as error:
        raise InputError(f"{path}: the plan is damaged: {error}") from error
