"""Plans as JSON, tied to a graph's structure and not to its weights."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from onnx import AttributeProto

from amp import files
from amp.choices import Level
from amp.errors import InputError
from amp.graph.nodes import Node
from amp.graph.sites import Sites
from amp.graph.view import View
from amp.model.formats import FORMATS
from amp.plan.plan import Plan, Rescale
from amp.plan.reasons import Rule, Why
from amp.policy.loss_scaling import LossScaling
from amp.prepare.record import Preparation

FORMAT, VERSION = "amp-plan", 1


@dataclass(frozen=True)
class SavedPlan:
    plan: Plan
    structure: Mapping[str, tuple[str, str]]
    """For each node and input of the prepared graph: its op, and a digest of how it is wired."""
    path: str = ""

    @classmethod
    def of(cls, plan: Plan, sites: Sites) -> SavedPlan:
        return cls(plan, _structure(sites.view))

    def check_fits(self, view: View) -> None:
        now, then = _structure(view), self.structure
        changes = {
            "new": [f"{now[key][0]} {key!r}" for key in now if key not in then],
            "gone": [f"{then[key][0]} {key!r}" for key in then if key not in now],
            "changed": [
                f"{then[key][0]} {key!r}" + f" (now {now[key][0]})" * (now[key][0] != then[key][0])
                for key in then
                if now.get(key, then[key]) != then[key]
            ],
        }
        parts = [
            f"{len(names)} {kind} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"
            for kind, names in changes.items()
            if names
        ]
        if parts:
            raise InputError(
                f"{self.path}: the graph has changed since this plan was made: {'; '.join(parts)}; "
                "convert without --plan to make a new one"
            )

    def to_json(self) -> str:
        """One line for each node, so that a diff shows what moved."""
        plan = self.plan
        nodes = []
        for key in {**self.structure, **dict.fromkeys(sorted(plan.low)), **plan.fp32}:
            entry: dict[str, Any] = {"id": key}
            if key in self.structure:
                entry |= {"op": self.structure[key][0], "wiring": self.structure[key][1]}
            if key in plan.low:
                entry["precision"] = plan.dtype
            if key in plan.forced:
                entry["forced"] = True
            if key in plan.fp32:
                entry |= {"precision": "fp32", **plan.fp32[key]._asdict()}
            if key in plan.rescales:
                entry["rescale"] = plan.rescales[key]._asdict()
            nodes.append("    " + json.dumps(entry))
        head = {
            "format": FORMAT,
            "version": VERSION,
            **settings(plan),
            "stored_weights": sorted(plan.stored_weights),
        }
        return json.dumps(head, indent=2)[:-2] + ',\n  "nodes": [\n' + ",\n".join(nodes) + "\n  ]\n}\n"


def settings(plan: Plan) -> dict[str, Any]:
    return {
        "dtype": plan.dtype,
        "level": plan.level,
        "target": plan.target,
        "preparation": asdict(plan.preparation),
        "low_io": sorted(plan.low_io),
    }


def read_plan(path: Path) -> SavedPlan:
    stored = files.parse(path, json.loads)
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise InputError(f"{path}: not a plan that amp saved")
    if stored.get("version") != VERSION:
        raise InputError(f"{path}: plan version {stored.get('version')!r} is unknown; this amp reads {VERSION}")
    try:
        return replace(_from_json(stored), path=str(path))
    except KeyError as error:
        raise InputError(f"{path}: the plan lacks {error}") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path}: the plan is damaged: {error}") from error


def read_preparation(stored: Mapping[str, Any]) -> Preparation:
    preparation = Preparation(**stored)
    scaling = stored.get("loss_scaling")
    return replace(
        preparation,
        opset=int(preparation.opset),
        fused_norms=tuple(preparation.fused_norms),
        loss_scaling=LossScaling(**{**scaling, "gradients": tuple(scaling["gradients"])}) if scaling else None,
    )


def _from_json(stored: Mapping[str, Any]) -> SavedPlan:
    dtype, nodes = stored["dtype"], stored["nodes"]
    if dtype not in FORMATS:
        raise ValueError(f"dtype {dtype!r} is not one of {', '.join(FORMATS)}")
    for node in nodes:
        if node.get("precision", dtype) not in (dtype, "fp32"):
            raise ValueError(f"the precision of {node['id']!r} must be {dtype} or fp32")
    low = frozenset(node["id"] for node in nodes if node.get("precision") == dtype)
    rescales = {node["id"]: node["rescale"] for node in nodes if "rescale" in node and node["id"] in low}
    plan = Plan(
        dtype,
        Level(stored["level"]),
        stored["target"],
        read_preparation(stored["preparation"]),
        low,
        {
            node["id"]: Why.stored(node.get("rule", Rule.PLAN), node.get("reason", "the plan file says so"))
            for node in nodes
            if node.get("precision") == "fp32"
        },
        {key: Rescale(int(r["left"]), int(r["right"]), r["reason"]) for key, r in rescales.items()},
        frozenset(stored["low_io"]),
        frozenset(stored["stored_weights"]),
        low & {node["id"] for node in nodes if node.get("forced")},
    )
    return SavedPlan(plan, {node["id"]: (node["op"], node["wiring"]) for node in nodes if "op" in node})


def _structure(view: View) -> dict[str, tuple[str, str]]:
    structure = {value.name: ("input", _digest(view.types.get(value.name))) for value in view.root.graph.input}
    for node in view.nodes:
        if node.op != "Constant":
            structure[next(filter(None, node.outputs), node.label)] = (node.op, _digest(_wiring(view, node)))
    return structure


def _wiring(view: View, node: Node) -> object:
    """A weight counts by its type and shape: exporters renumber weights, and training changes them."""
    inputs = [
        (view.constants[name].data_type, list(view.constants[name].dims)) if name in view.constants else name
        for name in node.inputs
    ]
    opaque = (AttributeProto.GRAPH, AttributeProto.GRAPHS, AttributeProto.TENSOR)
    attributes = sorted(
        (given.name, given.i, given.f, given.s, list(given.ints), list(given.floats), list(given.strings))
        for given in node.proto.attribute
        if given.type not in opaque
    )
    return inputs, [(name, name in view.outputs) for name in node.outputs], attributes


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(tuple(value) if isinstance(value, tuple) else value).encode()).hexdigest()[:8]
