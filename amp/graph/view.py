"""The view of a model that all analysis reads. It spans subgraphs, and is built once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, TypeVar, cast

import networkx as nx
import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, numpy_helper

from amp.graph.nodes import Node, Scope, read_scope
from amp.graph.ops import SHAPE_READERS
from amp.graph.types import Inference, Type, read_type
from amp.model import walk
from amp.model.formats import Array
from amp.model.model import Model

Shape = tuple[int | None, ...]
_Found = TypeVar("_Found")


class Step(NamedTuple):
    """One edge of the flow."""

    source: str
    node: Node
    result: str


Passes = Callable[[Step], bool]


class View:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.root = read_scope(model.proto.graph, walk.opsets(model.proto), model.renamed)
        self.scopes: list[Scope] = []
        self.nodes: list[Node] = []
        """Each node comes before the nodes of its bodies."""
        self.producer: dict[str, Node] = {}
        self.constants: dict[str, TensorProto] = {}
        self.defaults: dict[str, TensorProto] = {}
        """Initializers that are inputs too, which a caller may override."""
        self.types: dict[str, Type] = {}
        self.shapes: dict[str, Shape] = {}
        self._analysed: dict[object, object] = {}
        self._read_annotations(_with_inferred_shapes(model))
        self._collect(self.root)
        inference = Inference(self.types)
        inference.run(self.root)
        self.conflicts = inference.conflicts
        """Nodes whose inputs disagree in type where the schema wants one."""

    @cached_property
    def flow(self) -> nx.DiGraph[Any]:
        """An edge from each value to each one that is computed from its contents, across subgraphs too.

        An edge's "node" is the node that reads the value. Where the contents go no further, as into a
        Shape, the edge ends at that node itself.
        """
        flow: nx.DiGraph[Any] = nx.DiGraph()
        flow.add_nodes_from(self.types)
        for node in self.nodes:
            flow.add_edges_from(_edges(node), node=node)
        return flow

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        readers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                readers.setdefault(name, []).append(node)
        return readers

    @cached_property
    def outputs(self) -> set[str]:
        """The outputs of the model and of every subgraph."""
        return {value.name for scope in self.scopes for value in scope.graph.output}

    def downstream(self, names: Iterable[str], through: Passes | None = None) -> set[str]:
        """The values, and all that are computed from them by steps that `through` lets pass."""
        return self._reach(names, through, forwards=True)

    def upstream(self, names: Iterable[str], through: Passes | None = None) -> set[str]:
        """The values, and all that they are computed from by steps that `through` lets pass."""
        return self._reach(names, through, forwards=False)

    def once(self, analysis: Callable[[View], _Found]) -> _Found:
        """The result of an analysis of this view, which is made only the first time."""
        if analysis not in self._analysed:
            self._analysed[analysis] = analysis(self)
        return cast(_Found, self._analysed[analysis])

    def elem(self, name: str) -> int | None:
        kind = self.types.get(name)
        return kind.elem if kind else None

    def small_constant(self, name: str) -> Array | None:
        tensor = self.constants.get(name)
        return None if tensor is None or self.model.blob(tensor) else numpy_helper.to_array(tensor)

    def _reach(self, names: Iterable[str], through: Passes | None, *, forwards: bool) -> set[str]:
        starts = list(names)
        if not starts:
            return set()
        flow = self.flow

        def is_open(source: str, result: str | Node) -> bool:
            if not isinstance(result, str):
                return False
            return through is None or through(Step(source, flow[source][result]["node"], result))

        steps = nx.subgraph_view(flow, filter_edge=is_open)
        layers = nx.bfs_layers(steps if forwards else nx.reverse_view(steps), [n for n in starts if n in flow])
        return {*starts, *(name for layer in layers for name in layer)}

    def _read_annotations(self, graph: GraphProto) -> None:
        known: dict[bytes, tuple[Type | None, Shape | None]] = {}  # most values share a few types
        for inner in walk.graphs(graph):
            for value in (*inner.value_info, *inner.output, *inner.input):
                spelt = value.type.SerializeToString()
                if spelt not in known:
                    known[spelt] = read_type(value.type), _read_shape(value.type.tensor_type)
                kind, shape = known[spelt]
                if kind:
                    self.types[value.name] = kind
                if shape is not None:
                    self.shapes[value.name] = shape

    def _collect(self, scope: Scope) -> None:
        self.scopes.append(scope)
        inputs = {value.name for value in scope.graph.input}
        for tensor in scope.graph.initializer:
            self._stored(tensor.name, tensor, self.defaults if tensor.name in inputs else self.constants)
        for sparse in scope.graph.sparse_initializer:
            self.types[sparse.values.name] = Type(sparse.values.data_type)
        for node in scope.nodes:
            self.nodes.append(node)
            for name in node.outputs:
                self.producer[name] = node
            if node.op == "Constant" and (value := _constant_value(node.proto)) is not None:
                self._stored(node.outputs[0], value, self.constants)
            for body in node.bodies:
                self._collect(body)

    def _stored(self, name: str, tensor: TensorProto, registry: dict[str, TensorProto]) -> None:
        registry[name] = tensor
        self.types[name] = Type(tensor.data_type)
        self.shapes[name] = tuple(tensor.dims)


def _read_shape(tensor: TypeProto.Tensor) -> Shape | None:
    if not tensor.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in tensor.shape.dim
    )


def _with_inferred_shapes(model: Model) -> GraphProto:
    try:
        return onnx.shape_inference.infer_shapes(model.proto).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return model.proto.graph  # annotations that contradict each other; types still follow from schemas


def _constant_value(node: NodeProto) -> TensorProto | None:
    for given in node.attribute:
        if given.type == AttributeProto.TENSOR:
            tensor: TensorProto = given.t
            return tensor
        if given.name in ("value_float", "value_floats", "value_int", "value_ints"):
            dtype = np.float32 if "float" in given.name else np.int64
            return numpy_helper.from_array(np.array(onnx.helper.get_attribute_value(given), dtype))
    return None


def _edges(node: Node) -> list[tuple[str, str | Node]]:
    inputs, outputs = list(filter(None, node.inputs)), list(filter(None, node.outputs))
    edges: list[tuple[str, str | Node]] = []
    for lane in node.lanes:
        edges += product(lane.reads, lane.writes)
    if node.lanes:  # the condition and the trip count decide every result
        sources = list(filter(None, node.inputs[: {"If": 1, "Loop": 2}.get(node.op, 0)]))
    elif node.op in SHAPE_READERS:
        sources = []
    else:
        sources = inputs[:1] if node.op == "CastLike" else inputs
        for body in node.bodies:
            edges += product(sources, [entry.name for entry in body.graph.input])
            edges += product([result.name for result in body.graph.output], outputs)
    edges += product(sources, outputs)
    if len(sources) < len(inputs):
        edges += [(name, node) for name in inputs if name not in sources]
    return edges
