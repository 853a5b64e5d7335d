"""Refusing a small file that would become huge, before anything is allocated for it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import networkx as nx
from onnx import FunctionProto, ModelProto, NodeProto

from amp.errors import InputError
from amp.model import walk
from amp.model.blobs import FileSpan
from amp.model.model import Model

MAX_INLINED_NODES = 1_000_000
MAX_SPARSE_ELEMENTS = 1 << 30
MAX_REPEATED_BYTES = 4 << 30
"""How much larger the weights may be than the files that they come from. Tensors may share their bytes there."""

_Function = tuple[str, str, str]
"""A domain, a name and an overload."""


def check_limits(model: Model) -> None:
    calls = _calls_of_functions(model)
    _check_inlined_nodes(model, calls)
    _check_repeated_bytes(model, calls)
    _check_sparse_tensors(model)


def _calls_of_functions(model: Model) -> dict[_Function, int]:
    """How many copies of each local function there are once all of them are inlined."""
    bodies = {_name_of(function): function.node for function in model.proto.functions}
    calls = dict.fromkeys(bodies, 0)
    if not bodies:
        return calls
    callers: nx.MultiDiGraph[_Function] = nx.MultiDiGraph()
    callers.add_nodes_from(bodies)
    for name, body in bodies.items():
        callers.add_edges_from((name, callee) for callee in map(_callee_of, _with_inner(body)) if callee in bodies)
    if not nx.is_directed_acyclic_graph(callers):
        raise InputError(f"{model.label}: its function {nx.find_cycle(callers)[0][0][1]!r} calls itself")
    for callee in map(_callee_of, walk.nodes(model.proto.graph)):
        if callee in calls:
            calls[callee] += 1
    for name in nx.topological_sort(callers):
        for _, callee in callers.edges(name):
            calls[callee] += calls[name]
    return calls


def _check_inlined_nodes(model: Model, calls: dict[_Function, int]) -> None:
    count = sum(calls[_name_of(function)] * len(list(_with_inner(function.node))) for function in model.proto.functions)
    if count > MAX_INLINED_NODES:
        raise InputError(f"{model.label}: its functions expand to more than the limit of {MAX_INLINED_NODES:,} nodes")


def _check_repeated_bytes(model: Model, calls: dict[_Function, int]) -> None:
    spans = (blob.source for blob in model.blobs.values() if isinstance(blob.source, FileSpan))
    repeated = sum(map(len, spans)) - sum(path.stat().st_size for path in model.data_names)
    for function in model.proto.functions:
        weights = model.detached(ModelProto(functions=[function]))
        size = function.ByteSize() + sum(len(blob) for _, blob in weights)
        repeated += (calls[_name_of(function)] - 1) * size
    if repeated > MAX_REPEATED_BYTES:
        raise InputError(
            f"{model.label}: its tensors or functions repeat the same bytes, which would add "
            f"{repeated / 2**30:.1f} GiB to it, and the limit is {MAX_REPEATED_BYTES >> 30} GiB"
        )


def _check_sparse_tensors(model: Model) -> None:
    """onnxruntime makes them dense."""
    sparse = [tensor for graph in walk.graphs(model.proto.graph) for tensor in graph.sparse_initializer]
    for nodes in (model.proto.graph.node, *(function.node for function in model.proto.functions)):
        for node in _with_inner(nodes):
            if node.op_type == "Constant":
                sparse += [given.sparse_tensor for given in node.attribute if given.name == "sparse_value"]
    count = sum(abs(math.prod(tensor.dims)) for tensor in sparse)
    if count > MAX_SPARSE_ELEMENTS:
        raise InputError(
            f"{model.label}: its sparse tensors stand for {count:,} elements, and the limit is {MAX_SPARSE_ELEMENTS:,}"
        )


def _name_of(function: FunctionProto) -> _Function:
    return function.domain, function.name, function.overload


def _callee_of(node: NodeProto) -> _Function:
    return node.domain, node.op_type, node.overload


def _with_inner(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in walk.subgraphs(node):
            yield from walk.nodes(graph)
