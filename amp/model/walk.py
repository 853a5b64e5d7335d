"""Traversals of a model's protobuf."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

# These loops run for every node. Slicing a repeated field is several times faster than iterating over it.
_GRAPH, _GRAPHS = AttributeProto.GRAPH, AttributeProto.GRAPHS
_TENSOR, _TENSORS = AttributeProto.TENSOR, AttributeProto.TENSORS


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute[:]:
        if attribute.type == _GRAPH:
            yield attribute.g
        elif attribute.type == _GRAPHS:
            yield from attribute.graphs


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, then every graph inside it."""
    yield graph
    for node in graph.node:
        if node.attribute:
            for inner in subgraphs(node):
                yield from graphs(inner)


def has_subgraphs(graph: GraphProto) -> bool:
    return any(node.attribute and any(subgraphs(node)) for node in graph.node)


def nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for inner in graphs(graph):
        yield from inner.node


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every stored tensor: initializers and attributes, in subgraphs and functions too."""
    yield from _graph_tensors(model.graph)
    for function in model.functions:
        yield from _attribute_tensors(function.node)


def _graph_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _attribute_tensors(graph.node)


def _attribute_tensors(owners: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in owners:
        for attribute in node.attribute[:]:
            kind = attribute.type
            if kind == _TENSOR:
                yield attribute.t
            elif kind == _GRAPH:
                yield from _graph_tensors(attribute.g)
            elif kind == _TENSORS:
                yield from attribute.tensors
            elif kind == _GRAPHS:
                yield from (tensor for inner in attribute.graphs for tensor in _graph_tensors(inner))


def given_names(graph: GraphProto) -> list[str]:
    """The names that a graph holds before any of its nodes has run."""
    return [
        *(value.name for value in graph.input),
        *(tensor.name for tensor in graph.initializer),
        *(sparse.values.name for sparse in graph.sparse_initializer),
    ]


def value_names(graph: GraphProto) -> set[str]:
    names: set[str] = set()
    for inner in graphs(graph):
        names.update(given_names(inner))
        for node in inner.node:
            names.update(node.output[:])
    return names


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and the outer names that its subgraphs capture."""
    names = [name for name in node.input[:] if name]
    if node.attribute:
        for graph in subgraphs(node):
            local = {*given_names(graph), *(name for inner in graph.node for name in inner.output)}
            used = [name for inner in graph.node for name in reads(inner)]
            names += [name for name in (*used, *(out.name for out in graph.output)) if name not in local]
    return names


def opsets(model: ModelProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}


def op_name(node: NodeProto) -> str:
    """The op as lists and targets spell it: `Add`, `com.microsoft.Gelu`."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def label(node: NodeProto) -> str:
    return node.name or next((name for name in node.output if name), node.op_type)
