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
from amp.plan.phrases import form_of
from amp.plan.plan import LARGEST_SHIFT, Plan, Rescale
from amp.plan.reasons import Rule, Why
from amp.policy.loss_scaling import LossScaling
from amp.prepare.record import FormId, Preparation, Rewrites

FORMAT, VERSION = "amp-plan", 2


@dataclass(frozen=True)
class SavedPlan:
    plan: Plan
    structure: Mapping[str, tuple[str, str]]
    """For each node and input of the prepared graph: its op, and a digest of how it is wired."""
    stored_inputs: Mapping[str, tuple[int, ...]]
    """By node, which of its inputs are among the plan's stored weights. Their names may change."""
    path: str = ""

    @classmethod
    def of(cls, plan: Plan, sites: Sites) -> SavedPlan:
        stored_inputs = {}
        for node in sites.view.nodes:
            ports = tuple(port for port, name in enumerate(node.inputs) if name in plan.stored_weights)
            if ports:
                stored_inputs[_key(node)] = ports
        return cls(plan, _structure(sites.view), stored_inputs)

    def plan_for(self, view: View) -> Plan:
        """The plan, with its weights under the names that they have in this graph."""
        self._check_fits(view)
        stored = set(self.plan.stored_weights)
        for node in view.nodes:
            ports = self.stored_inputs.get(_key(node), ())
            stored.update(name for port, name in enumerate(node.inputs) if port in ports)
        return replace(self.plan, stored_weights=frozenset(stored))

    def _check_fits(self, view: View) -> None:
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
            if key in self.stored_inputs:
                entry["stored_inputs"] = self.stored_inputs[key]
            nodes.append("    " + json.dumps(entry))
        head = {"format": FORMAT, "version": VERSION, **settings(plan)}
        return json.dumps(head, indent=2)[:-2] + ',\n  "nodes": [\n' + ",\n".join(nodes) + "\n  ]\n}\n"


def settings(plan: Plan) -> dict[str, Any]:
    return {
        "dtype": plan.dtype,
        "level": plan.level,
        "target": plan.target,
        "preparation": asdict(replace(plan.preparation, tidied={}, fused={}))
        | {"tidied": _spelt(plan.preparation.tidied), "fused": _spelt(plan.preparation.fused)},
        "low_io": sorted(plan.low_io),
    }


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
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path}: the plan is damaged: {error}") from error


def read_preparation(stored: Mapping[str, Any]) -> Preparation:
    given = dict(stored)
    norms = given.pop("fused_norms", ())  # version 1 knew no other fusion
    preparation = Preparation(**given)
    scaling = stored.get("loss_scaling")
    return Preparation(
        opset=int(preparation.opset),
        freeze_initializers=bool(preparation.freeze_initializers),
        tidied=_rewrites(preparation.tidied),
        fused=_rewrites(
            dict.fromkeys(("LayerNormalization", "RMSNormalization"), norms) if norms else preparation.fused
        ),
        loss_scaling=LossScaling(**{**scaling, "gradients": _names(scaling["gradients"])}) if scaling else None,
        stream_shifts={name: _shift(shift) for name, shift in preparation.stream_shifts.items()},
    )


def _rewrites(stored: Mapping[Any, Any]) -> Rewrites:
    return {_form_id(form): _names(results) for form, results in stored.items()}


def _form_id(stored: str) -> FormId:
    op, *features = stored.split("+")
    return FormId(op, tuple(features)) if features else form_of(stored)


def _spelt(rewrites: Rewrites) -> dict[str, tuple[str, ...]]:
    return {"+".join((form.op, *form.features)): results for form, results in rewrites.items()}


def _names(stored: Any) -> tuple[str, ...]:
    if not isinstance(stored, list | tuple):
        raise TypeError(f"{stored!r} is not a list of names")
    return tuple(map(_text, stored))


def _text(stored: Any) -> str:
    if not isinstance(stored, str):
        raise TypeError(f"{stored!r} is not text")
    return stored


def _shift(stored: Any) -> int:
    if abs(int(stored)) > LARGEST_SHIFT:
        raise ValueError(f"a shift of {stored} is beyond the largest, {LARGEST_SHIFT}")
    return int(stored)


def _from_json(stored: Mapping[str, Any]) -> SavedPlan:
    dtype, nodes = stored["dtype"], stored["nodes"]
    if dtype not in FORMATS:
        raise ValueError(f"dtype {dtype!r} is not one of {', '.join(FORMATS)}")
    for node in nodes:
        if node.get("precision", dtype) not in (dtype, "fp32"):
            raise ValueError(f"the precision of {node['id']!r} must be {dtype} or fp32")
    low, forced, fp32, rescales, structure, stored_inputs = set(), set(), {}, {}, {}, {}
    for node in nodes:
        key = _text(node["id"])
        if "op" in node:
            structure[key] = _text(node["op"]), _text(node["wiring"])
        if "stored_inputs" in node:
            stored_inputs[key] = tuple(map(int, node["stored_inputs"]))
        if node.get("precision") == "fp32":
            rule, reason = node.get("rule", Rule.PLAN), node.get("reason", "the plan file says so")
            fp32[key] = Why.stored(_text(rule), _text(reason))
        elif node.get("precision") == dtype:
            low.add(key)
            if node.get("forced"):
                forced.add(key)
            if "rescale" in node:
                rescale = node["rescale"]
                rescales[key] = Rescale(_shift(rescale["left"]), _shift(rescale["right"]), _text(rescale["reason"]))
    plan = Plan(
        dtype=dtype,
        level=Level(stored["level"]),
        target=_text(stored["target"]),
        preparation=read_preparation(stored["preparation"]),
        low=frozenset(low),
        fp32=fp32,
        rescales=rescales,
        low_io=frozenset(_names(stored["low_io"])),
        stored_weights=frozenset(_names(stored["stored_weights"]) if stored["version"] == 1 else ()),
        forced=frozenset(forced),
    )
    return SavedPlan(plan, structure, stored_inputs)


def _key(node: Node) -> str:
    return next(filter(None, node.outputs), node.label)


def _structure(view: View) -> dict[str, tuple[str, str]]:
    structure = {value.name: ("input", _digest(view.types.get(value.name))) for value in view.root.graph.input}
    for node in view.nodes:
        if node.op != "Constant":
            structure[_key(node)] = (node.op, _digest(_wiring(view, node)))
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
