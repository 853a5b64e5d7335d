"""How a plan knows its graph again: by how the nodes are wired, and not by the weights' values or names."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from onnx import AttributeProto, TensorProto

from amp.graph.nodes import Node
from amp.graph.view import View

_AMPS_OWN = re.compile(r"^amp_|_scaled(_\d+)?$")
_OPAQUE = (AttributeProto.GRAPH, AttributeProto.GRAPHS, AttributeProto.TENSOR)


class Wired(NamedTuple):
    op: str
    digest: str


Structure = Mapping[str, Wired]
"""The inputs and nodes of a graph, in its order, each under the name of its first value."""


def key_of(node: Node) -> str:
    return next(filter(None, node.outputs), node.label)


def structure_of(view: View, *, through_copies: bool = True) -> Structure:
    """PyTorch stores equal weights once, and the others as an Identity of that one, which counts as a weight."""
    structure = {value.name: Wired("input", _digest(view.types.get(value.name))) for value in view.root.graph.input}
    weights = dict(view.constants)
    for node in view.nodes:
        if through_copies and node.op == "Identity" and node.inputs[0] in weights and key_of(node) not in view.outputs:
            weights[key_of(node)] = weights[node.inputs[0]]
        elif node.op != "Constant":
            structure[key_of(node)] = Wired(node.op, _digest(_wiring(view, node, weights)))
    return structure


def site_ids(ops: Mapping[str, str], original: View) -> dict[str, str]:
    """For each site, given in order by its key, with its op: a name that does not depend on how amp numbers its nodes.

    A value of the original is its own id. The last Mul but one that amp put before the value `y` is "Mul 2 before y".
    """
    ids, anchor, counts = {}, "the end", Counter[str]()
    for key, op in reversed(list(ops.items())):
        if key in original.producer or key in original.types:
            ids[key], anchor, counts = key, key, Counter()
        else:
            counts[op] += 1
            ids[key] = f"{op} {counts[op]} before {anchor}"
    return ids


def differences(then: Structure, now: Structure) -> str:
    """What changed, in words; empty if nothing did."""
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


def differences_beside(remade: Iterable[str], then: Structure, now: Structure, original: View) -> str:
    """Between two prepared graphs, leaving out amp's own nodes and all that these values of the first were made from.

    Only the ops count, since bypassing a node changes how its readers are wired.
    """
    absorbed, waiting = set[str](), [name for name in remade if name in original.producer]
    while waiting:
        node = original.producer[waiting.pop()]
        if key_of(node) not in absorbed:
            absorbed.add(key_of(node))
            waiting += [name for name in node.inputs if name in original.producer and name not in then]

    def comparable(structure: Structure) -> Structure:
        keys = (key for key in structure if key not in absorbed and not _AMPS_OWN.search(key))
        return {key: Wired(structure[key].op, "") for key in keys}

    # A node that is still in the original, and that today's clean-ups or fusions take in, is not gone.
    stayed = {key: wired for key, wired in then.items() if key in now or key not in original.producer}
    return differences(comparable(stayed), comparable(now))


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
