"""Plans as JSON. A file holds what was decided, and is tied to the original's structure, not to its weights."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from amp import files
from amp.choices import Level
from amp.errors import InputError
from amp.graph.sites import Sites
from amp.graph.view import View
from amp.model.formats import FORMATS
from amp.plan.older_plans import upgraded_preparation
from amp.plan.plan import Plan, Rescale
from amp.plan.reasons import Rule, Why
from amp.plan.storing import heading, names, read_preparation, shift, text
from amp.plan.structure import Structure, Wired, key_of, site_ids, structure_of
from amp.settings import OPTIONS, Settings

FORMAT, VERSION = "amp-plan", 3

# A provider belongs to one machine, and a metric is code, which opening a plan must not run.
_JUDGING = ("tolerance", "atol", "rtol", "judge", "max_shape", "shape", "state", "steps")


@dataclass(frozen=True)
class SavedPlan:
    plan: Plan
    """Its sites are named by their ids in the file."""
    structure: Structure
    """Of the original. In versions 1 and 2, of the prepared graph."""
    site_ops: Mapping[str, str]
    """The op for which each precision was decided, in the file's order."""
    stored_inputs: Mapping[str, tuple[int, ...]]
    """By site, which of its inputs are among the plan's stored weights. Their names may change."""
    judging: Mapping[str, Any]
    """The options that it was judged with, parsed."""
    by_metric: bool = False
    version: int = VERSION
    cleaned: frozenset[str] = frozenset()
    """In version 2, the values that the clean-ups made anew or bypassed."""
    path: str = ""

    @classmethod
    def of(cls, plan: Plan, sites: Sites, original: View, settings: Settings) -> SavedPlan:
        ids = site_ids({key: site.node.op for key, site in sites.all.items()}, original)
        stored_inputs = {}
        for node in sites.view.nodes:
            if ports := tuple(port for port, name in enumerate(node.inputs) if name in plan.stored_weights):
                stored_inputs[ids.get(key_of(node), key_of(node))] = ports
        return cls(
            renamed(plan, ids),
            structure_of(original),
            {ids[key]: site.node.op for key, site in sites.all.items()},
            stored_inputs,
            {name: settings.values[name] for name in _JUDGING if settings.has(name)},
            by_metric=settings.judging.metric is not None,
        )

    def fixed_by_user(self) -> set[str]:
        """The original's nodes whose precision an option or an edit by hand has set. No fusion may take them in."""
        kept = {key for key, why in self.plan.fp32.items() if why.rule in (Rule.KEEP_FP32, Rule.PLAN)}
        remade = {rewrite.result for rewrite in self.plan.preparation.fused}
        return (kept | self.plan.forced) - remade

    def to_json(self) -> str:
        """One line for each node, so that a diff shows what moved."""
        judging = {name: dict(value) if isinstance(value, tuple) else value for name, value in self.judging.items()}
        head = {"format": FORMAT, "version": VERSION, **heading(self.plan), "judging": judging}
        head["by_metric"] = self.by_metric
        nodes = ("    " + json.dumps(self._entry(key)) for key in {**self.structure, **self.site_ops})
        return json.dumps(head, indent=2)[:-2] + ',\n  "nodes": [\n' + ",\n".join(nodes) + "\n  ]\n}\n"

    def _entry(self, key: str) -> dict[str, Any]:
        plan = self.plan
        entry: dict[str, Any] = {"id": key}
        if key in self.structure:
            entry |= {"op": self.structure[key].op, "wiring": self.structure[key].digest}
        if key in self.site_ops and self.site_ops[key] != entry.get("op"):
            entry["becomes"] = self.site_ops[key]
        entry["precision"] = plan.dtype if key in plan.low else None
        if key in plan.forced:
            entry["forced"] = True
        if key in plan.fp32_sums:
            entry["sums"] = "fp32"
        if key in plan.fp32:
            entry |= {"precision": "fp32", **plan.fp32[key]._asdict()}
        if key in plan.rescales:
            entry["rescale"] = plan.rescales[key]._asdict()
        if key in self.stored_inputs:
            entry["stored_inputs"] = self.stored_inputs[key]
        return entry


def renamed(plan: Plan, keys: Mapping[str, str]) -> Plan:
    """The plan for these sites alone, each under its new key."""
    return replace(
        plan,
        low=frozenset(keys[key] for key in plan.low if key in keys),
        fp32={keys[key]: why for key, why in plan.fp32.items() if key in keys},
        rescales={keys[key]: rescale for key, rescale in plan.rescales.items() if key in keys},
        forced=frozenset(keys[key] for key in plan.forced if key in keys),
        fp32_sums=frozenset(keys[key] for key in plan.fp32_sums if key in keys),
    )


def read_plan(path: Path) -> SavedPlan:
    stored = files.parse(path, json.loads)
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise InputError(f"{path}: not a plan that amp saved")
    if stored.get("version") not in range(1, VERSION + 1):
        raise InputError(f"{path}: plan version {stored.get('version')!r} is unknown; this amp reads 1 to {VERSION}")
    try:
        return replace(_from_json(stored), path=str(path))
    except KeyError as error:
        raise InputError(f"{path}: the plan lacks {error}") from error
    except (TypeError, ValueError, AttributeError, OverflowError, InputError) as error:
        raise InputError(f"{path}: the plan is damaged: {error}") from error


def _from_json(stored: Mapping[str, Any]) -> SavedPlan:
    version, preparation, judging = int(stored["version"]), stored["preparation"], stored.get("judging", {})
    nodes = {text(node["id"]): node for node in stored["nodes"]}
    structure = {key: Wired(text(node["op"]), text(node["wiring"])) for key, node in nodes.items() if "op" in node}
    cleaned = frozenset(name for values in preparation.get("tidied", {}).values() for name in names(values))
    if version < 3:
        preparation = upgraded_preparation(preparation, structure.keys() - cleaned)
    elif bare := [key for key, node in nodes.items() if "precision" not in node]:
        raise ValueError(f"it gives no precision for {bare[0]!r}")
    return SavedPlan(
        _plan(stored, nodes, preparation),
        structure,
        {key: text(node.get("becomes", node.get("op", ""))) for key, node in nodes.items() if node.get("precision")},
        {key: tuple(map(int, node["stored_inputs"])) for key, node in nodes.items() if "stored_inputs" in node},
        {name: OPTIONS[name].parsed(name, judging[name]) for name in _JUDGING if name in judging},
        by_metric=bool(stored.get("by_metric")),
        version=version,
        cleaned=cleaned,
    )


def _plan(stored: Mapping[str, Any], nodes: Mapping[str, Any], preparation: Mapping[str, Any]) -> Plan:
    dtype = stored["dtype"]
    if dtype not in FORMATS:
        raise ValueError(f"dtype {dtype!r} is not one of {', '.join(FORMATS)}")
    for key, node in nodes.items():
        if node.get("precision") not in (dtype, "fp32", None):
            raise ValueError(f"the precision of {key!r} must be {dtype} or fp32")
    low = {key: node for key, node in nodes.items() if node.get("precision") == dtype}
    return Plan(
        dtype=dtype,
        level=Level(stored["level"]),
        target=text(stored["target"]),
        preparation=read_preparation(preparation),
        low=frozenset(low),
        fp32={key: _why(node) for key, node in nodes.items() if node.get("precision") == "fp32"},
        rescales={key: _rescale(node["rescale"]) for key, node in low.items() if "rescale" in node},
        low_io=frozenset(names(stored["low_io"])),
        stored_weights=frozenset(names(stored["stored_weights"]) if stored["version"] == 1 else ()),
        forced=frozenset(key for key, node in low.items() if node.get("forced")),
        fp32_sums=frozenset(key for key, node in low.items() if node.get("sums") == "fp32"),
    )


def _why(node: Mapping[str, Any]) -> Why:
    return Why.stored(text(node.get("rule", Rule.PLAN)), text(node.get("reason", "the plan file says so")))


def _rescale(stored: Mapping[str, Any]) -> Rescale:
    return Rescale(shift(stored["left"]), shift(stored["right"]), text(stored["reason"]))
