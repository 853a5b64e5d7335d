"""Nodes and scopes as plain records, read from the protobuf once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from amp.graph.schemas import Signature, signature
from amp.model import walk
from amp.model.builder import attribute


@dataclass(slots=True, eq=False)
class Scope:
    graph: GraphProto
    owner: Node | None
    first_names: Mapping[str, str]
    """What the model itself calls the values that were renamed to be unique."""
    nodes: list[Node] = field(default_factory=list)


class Lane(NamedTuple):
    """Values that a control-flow node passes along as one: a loop state, a branch output."""

    ports: tuple[int, ...]
    """Positions among the node's inputs."""
    exits: tuple[tuple[Scope, int], ...]
    """Positions among its bodies' outputs."""
    reads: tuple[str, ...]
    writes: tuple[str, ...]


@dataclass(slots=True, eq=False)
class Node:
    proto: NodeProto
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    signature: Signature | None
    scope: Scope
    bodies: tuple[Scope, ...] = ()
    lanes: tuple[Lane, ...] = ()

    @property
    def label(self) -> str:
        return next(filter(None, self.names), self.op)

    @property
    def names(self) -> tuple[str, ...]:
        """Its name and its outputs', as the model has them."""
        return (self.proto.name, *(self.scope.first_names.get(name, name) for name in self.outputs))


def read_scope(
    graph: GraphProto, opsets: dict[str, int], first_names: Mapping[str, str], owner: Node | None = None
) -> Scope:
    scope = Scope(graph, owner, first_names)
    for proto in graph.node:
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        found = signature(domain, proto.op_type, opsets.get(domain, 1))
        node = Node(proto, walk.op_name(proto), tuple(proto.input[:]), tuple(proto.output[:]), found, scope)
        if proto.attribute:
            node.bodies = tuple(read_scope(body, opsets, first_names, node) for body in walk.subgraphs(proto))
            node.lanes = _lanes(node) if node.bodies else ()
        scope.nodes.append(node)
    return scope


def _lanes(node: Node) -> tuple[Lane, ...]:
    body = node.bodies[0]
    entries = [value.name for value in body.graph.input]

    def lane(port: int | None, entry: int | None, exit_: int | None, output: int | None) -> Lane:
        ports = () if port is None or port >= len(node.inputs) else (port,)
        exits = tuple((b, exit_) for b in node.bodies if exit_ is not None and exit_ < len(b.graph.output))
        reads = (*(node.inputs[p] for p in ports), *(b.graph.output[index].name for b, index in exits))
        entered = entries[entry : entry + 1] if entry is not None else []
        left = node.outputs[output : output + 1] if output is not None else ()
        return Lane(ports, exits, tuple(filter(None, reads)), tuple(filter(None, (*left, *entered))))

    results = range(len(node.outputs))
    if node.op == "If":
        return tuple(lane(None, None, k, k) for k in results)
    if node.op == "Loop":
        states = max(len(node.inputs) - 2, 0)
        return (
            *(lane(k + 2, k + 2, k + 1, k) for k in range(states)),
            *(lane(None, None, k + 1, k) for k in results[states:]),
        )
    if node.op == "Scan" and node.signature and node.signature.since >= 9:
        states = len(node.inputs) - attribute(node.proto, "num_scan_inputs", 0)
        return (
            *(lane(k, k, k, k) for k in range(states)),
            *(lane(k, k, None, None) for k in range(states, len(node.inputs))),
            *(lane(None, None, k, k) for k in results[states:]),
        )
    return ()
