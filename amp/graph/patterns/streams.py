"""Residual streams: sums that norms read, and whose scale those norms do not see."""

from __future__ import annotations

from dataclasses import dataclass

import networkx as nx

from amp.graph.nodes import Node
from amp.graph.ops import LAYER_NORMS, LOOKUPS, SHAPE_READERS, SKIP_NORMS, VIEWS
from amp.graph.patterns.norms import Norm, find_norms
from amp.graph.patterns.steps import is_read_only_by, scalar
from amp.graph.types import FP32
from amp.graph.view import View

_SCALE_ALL = {"Add", "Sub", "Sum", "Concat"}
_SCALE_FIRST = VIEWS | LOOKUPS | {"Transpose", "Slice", "Split", "Expand", "Tile", "Neg", "Cast", "Dropout"}
# The inputs that an op's result is proportional to, if they are all stored.
_WEIGHTS = {"MatMul": (1,), "Gemm": (1, 2), "Conv": (1, 2), "Gather": (0,)}

Ports = tuple[int, ...]


@dataclass(frozen=True)
class Stream:
    values: tuple[str, ...]
    """The computed tensors that share one scale. Plans know a stream by the first."""
    ports: dict[Node, Ports]
    """The nodes that would work on the scaled stream, each with the inputs that it takes scaled."""
    norms: dict[Node, int | None]
    """The nodes that hold the norms' epsilons: at which input, or None for an attribute."""
    entering: frozenset[str]
    """Values that take a Mul to enter the stream, since no weight can be scaled for them."""
    leaving: frozenset[str]
    """Values that something reads at their own scale, so that a Mul must undo the scaling."""

    def weights(self, view: View) -> set[str]:
        """The matrices that are scaled with it."""
        read = (node.inputs[port] for node, ports in self.ports.items() for port in ports)
        return {name for name in read if name in view.constants and _is_matrix(view, name)}


def find_streams(view: View) -> list[Stream]:
    return view.once(_search)


def _search(view: View) -> list[Stream]:
    decomposed = [norm for norm in find_norms(view) if _is_closed(view, norm)]
    in_norms = {node for norm in find_norms(view) for node in norm.nodes}
    carriers = {node: _carried_ports(view, node) for node in view.nodes if node not in in_norms}
    carriers = {node: ports for node, ports in carriers.items() if ports}
    joined: nx.Graph[str | Node] = nx.Graph()
    for node, ports in carriers.items():
        reads = [node.inputs[port] for port in ports if node.inputs[port] not in view.constants]
        joined.add_edges_from((node, name) for name in (*reads, *_carried_results(node)))

    read_by_norms = {norm.source for norm in decomposed}
    read_by_norms.update(node.inputs[0] for node in view.nodes if node.op in (*LAYER_NORMS, *SKIP_NORMS))
    streams = []
    for members in nx.connected_components(joined):
        if not members.isdisjoint(read_by_norms):
            own = {node: carriers[node] for node in view.nodes if node in members}
            streams.append(_stream(view, own, decomposed))
    return streams


def _stream(view: View, ports: dict[Node, Ports], decomposed: list[Norm]) -> Stream:
    made = [name for node in ports for name in _carried_results(node)]
    read = [node.inputs[port] for node in ports for port in ports[node]]
    values = tuple(name for name in dict.fromkeys((*made, *read)) if name not in view.constants)
    norms: dict[Node, int | None] = {node: None for node in ports if node.op in SKIP_NORMS}

    # The norms that read it.
    for name in values:
        for reader in view.readers.get(name, []):
            if reader.op in LAYER_NORMS and reader.inputs[0] == name and not any(reader.outputs[1:]):
                ports[reader], norms[reader] = (0,), None
    for norm in decomposed:
        place = _epsilon_place(view, norm)
        if place and norm.source in values:
            norms[place[0]] = place[1]
            for node in norm.nodes:
                ports[node] = tuple(port for port, name in enumerate(node.inputs) if name == norm.source)

    # What writes to it.
    entering = {name for name in read if name in view.constants and not _can_be_scaled(view, name)}
    for name in set(values).difference(made):
        weights = _weight_ports(view, name)
        if weights:
            ports[view.producer[name]] = weights
        else:
            entering.add(name)
    leaving = {name for name in values if name not in entering and _is_read_unscaled(view, name, ports)}
    return Stream(values, ports, norms, frozenset(entering), frozenset(leaving))


def _carried_ports(view: View, node: Node) -> Ports:
    """The inputs that, multiplied by one number, multiply the node's result by that number."""
    ports: Ports = ()
    if node.op in SKIP_NORMS:
        ports = tuple(port for port in SKIP_NORMS[node.op] if any(node.inputs[port : port + 1]))
        return () if any(node.outputs[1:3]) or view.types.get(node.inputs[0]) != FP32 else ports
    if node.op in _SCALE_ALL:
        ports = tuple(range(len(node.inputs)))
    elif node.op in _SCALE_FIRST and node.inputs[0] not in view.constants:
        ports = (0,)
    elif node.op == "Where":
        ports = (1, 2)
    elif node.op in ("Mul", "Div") and scalar(view, node.inputs[1]) is not None:
        ports = (0,)
    names = [*(node.inputs[port] for port in ports), *node.outputs[:1]]
    return ports if all(view.types.get(name) == FP32 for name in names) else ()


def _carried_results(node: Node) -> list[str]:
    if node.op in SKIP_NORMS:
        return [name for name in node.outputs[3:] if name]
    return list(node.outputs if node.op == "Split" else node.outputs[:1])


def _is_closed(view: View, norm: Norm) -> bool:
    return all(is_read_only_by(view, node.outputs[0], norm.nodes) for node in norm.nodes[:-1])


def _epsilon_place(view: View, norm: Norm) -> tuple[Node, int] | None:
    """The Add of a constant to the mean of squares."""
    means = {node.outputs[0] for node in norm.nodes if node.op == "ReduceMean"}
    for node in norm.nodes:
        for port in (0, 1) if node.op == "Add" else ():
            if node.inputs[1 - port] in means and scalar(view, node.inputs[port]) is not None:
                return node, port
    return None


def _weight_ports(view: View, name: str) -> Ports:
    node = view.producer.get(name)
    if node is None:
        return ()
    ports = tuple(port for port in _WEIGHTS.get(node.op, ()) if any(node.inputs[port : port + 1]))
    return ports if all(_can_be_scaled(view, node.inputs[port]) for port in ports) else ()


def _can_be_scaled(view: View, name: str) -> bool:
    """A matrix with another use, such as an embedding tied to the output layer, is not stored twice."""
    if name not in view.constants:
        return False
    if not _is_matrix(view, name):
        return True
    # The branches of a merged decoder each make the same use of it, and share the scaled weight too.
    readers = view.readers[name]
    has_one_use = len({node.scope for node in readers}) == len(readers) and len({node.op for node in readers}) == 1
    return has_one_use and name not in view.outputs


def _is_matrix(view: View, name: str) -> bool:
    tensor = view.constants[name]
    return len(tensor.dims) > 1 and view.model.blob(tensor) is not None


def _is_read_unscaled(view: View, name: str, ports: dict[Node, Ports]) -> bool:
    for reader in view.readers.get(name, []):
        reads = {port for port, read in enumerate(reader.inputs) if read == name}
        if reader.op not in SHAPE_READERS and not reads <= set(ports.get(reader, ())):
            return True
    return name in view.outputs
