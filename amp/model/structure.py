"""What later steps rely on: sorted nodes, no dangling input, names that mean one thing."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping

import networkx as nx
from onnx import GraphProto

from amp.errors import InputError
from amp.model import walk
from amp.model.builder import Names

# Protobuf parses 100 nested messages, three to a subgraph; the tuner and tensor types need some too.
MAX_NESTING = 24


def check_and_sort(graph: GraphProto, label: str, outer: tuple[set[str], ...] = ()) -> None:
    if len(outer) > MAX_NESTING:
        raise InputError(f"{label}: subgraphs nest deeper than {MAX_NESTING} levels")
    local = set(walk.given_names(graph))
    writer: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output[:]):
            if name in local:
                raise InputError(f"{label}: tensor {name!r} is written twice")
            local.add(name)
            writer[name] = index
    scopes = (local, *outer)
    edges = []
    for index, node in enumerate(graph.node):
        for inner in walk.subgraphs(node):
            check_and_sort(inner, label, scopes)
        for name in walk.reads(node):
            if name in writer:
                edges.append((writer[name], index))
            elif not any(name in scope for scope in scopes):
                raise InputError(f"{label}: node {walk.label(node)!r} reads {name!r}, which nothing provides")
    for output in graph.output:
        if not any(output.name in scope for scope in scopes):
            raise InputError(f"{label}: nothing provides the output {output.name!r}")
    if any(first >= second for first, second in edges):
        _sort(graph, edges, label)


def _sort(graph: GraphProto, edges: list[tuple[int, int]], label: str) -> None:
    order: nx.DiGraph[int] = nx.DiGraph(edges)
    order.add_nodes_from(range(len(graph.node)))
    try:
        nodes = [graph.node[index] for index in nx.lexicographical_topological_sort(order)]
    except nx.NetworkXUnfeasible as error:
        cycle = [repr(walk.label(graph.node[edge[0]])) for edge in nx.find_cycle(order)[:5]]
        raise InputError(f"{label}: the graph has a cycle through {', '.join(cycle)}") from error
    graph.ClearField("node")
    graph.node.extend(nodes)


def make_names_unique(graph: GraphProto) -> dict[str, str]:
    """Rename values of subgraphs whose names other graphs use too. Returns new name to old."""
    if not walk.has_subgraphs(graph):
        return {}
    names, seen, renamed = Names(graph), set[str](), dict[str, str]()

    def visit(inner: GraphProto, visible: ChainMap[str, str]) -> None:
        local = [*walk.given_names(inner), *(name for node in inner.node for name in node.output if name)]
        own = {name: names.fresh(name) if name in seen else name for name in dict.fromkeys(local)}
        seen.update(own.values())
        renamed.update({new: old for old, new in own.items() if new != old})
        visible = visible.new_child(own)
        if renamed:
            _rename(inner, visible)
        for node in inner.node:
            for body in walk.subgraphs(node):
                visit(body, visible)

    visit(graph, ChainMap())
    return renamed


def rename_everywhere(graph: GraphProto, new_names: Mapping[str, str]) -> None:
    if new_names:
        for inner in walk.graphs(graph):
            _rename(inner, new_names)


def _rename(graph: GraphProto, new_names: Mapping[str, str]) -> None:
    sparse = [tensor.values for tensor in graph.sparse_initializer]
    for group in (graph.input, graph.output, graph.value_info, graph.initializer, sparse):
        for value in group:
            value.name = new_names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [new_names.get(name, name) for name in node.input]
        node.output[:] = [new_names.get(name, name) for name in node.output]
