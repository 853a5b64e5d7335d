"""How a plan knows its graph again: by how the nodes are wired, and not by the weights' values or names."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Container, Mapping
from typing import NamedTuple

from onnx import AttributeProto, TensorProto

from amp.graph.nodes import Node
from amp.graph.view import View

_OPAQUE = (AttributeProto.GRAPH, AttributeProto.GRAPHS, AttributeProto.TENSOR)


class Wired(NamedTuple):
    op: str
    digest: str | None
    """Of its inputs, outputs and attributes. None if a plan does not say."""


Structure = Mapping[str, Wired]
"""The inputs and nodes of a graph, in its order, each under the name of its first value."""


def key_of(node: Node) -> str:
    return next(filter(None, node.outputs), node.label)


def structure_of(view: View) -> Structure:
    """PyTorch stores equal weights once, and the others as an Identity of that one, which counts as a weight."""
    structure = {value.name: Wired("input", _digest(view.types.get(value.name))) for value in view.root.graph.input}
    weights = dict(view.constants)
    for node in view.nodes:
        if node.op == "Identity" and node.inputs[0] in weights and key_of(node) not in view.outputs:
            weights[key_of(node)] = weights[node.inputs[0]]
        elif node.op != "Constant":
            structure[key_of(node)] = Wired(node.op, _digest(_wiring(view, node, weights)))
    return structure


def values_of(view: View) -> set[str]:
    return view.producer.keys() | view.types.keys()


def site_ids(ops: Mapping[str, str], original: Container[str]) -> dict[str, str]:
    """For each site, given in order by its key, with its op: a name that does not depend on how amp numbers its nodes.

    A value of the original is its own id. The last Mul but one that amp put before the value `y` is "Mul 2 before y".
    """
    ids, anchor, counts = {}, "the end", Counter[str]()
    for key, op in reversed(list(ops.items())):
        if key in original:
            ids[key], anchor, counts = key, key, Counter()
        else:
            counts[op] += 1
            ids[key] = f"{op} {counts[op]} before {anchor}"
    return ids


def differences(then: Structure, now: Structure) -> str:
    """What changed, in words; empty if nothing did. Without the wiring, only the ops that both have can be compared."""
    shared = then.keys() & now.keys()
    nodes = {key for key, wired in then.items() if wired.op != "input"}
    if not any(wired.digest for wired in then.values()) and (nodes & shared or not nodes):
        then = {key: wired for key, wired in then.items() if key in shared}
        now = {key: Wired(now[key].op, None) for key in then}
    changes = {
        "new": [f"{now[key].op} {key!r}" for key in now if key not in then],
        "gone": [f"{then[key].op} {key!r}" for key in then if key not in now],
        "changed": [
            f"{then[key].op} {key!r}" + f" (now {now[key].op})" * (now[key].op != then[key].op)
            for key in then
            if now.get(key, then[key]) != then[key]
        ],
    }
    return "; ".join(
        f"{len(names)} {kind} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"
        for kind, names in changes.items()
        if names
    )


def _wiring(view: View, node: Node, weights: Mapping[str, TensorProto]) -> object:
    """A weight counts by its type and shape: exporters renumber weights, and training changes them."""
    inputs = [(weights[name].data_type, list(weights[name].dims)) if name in weights else name for name in node.inputs]
    attributes = sorted(
        (given.name, given.i, given.f, given.s, list(given.ints), list(given.floats), list(given.strings))
        for given in node.proto.attribute
        if given.type not in _OPAQUE
    )
    return inputs, [(name, name in view.outputs) for name in node.outputs], attributes


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(tuple(value) if isinstance(value, tuple) else value).encode()).hexdigest()[:8]
