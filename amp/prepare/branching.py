"""Choosing between two lowerings at run time, with an If.

Both are first emitted side by side, and the If only picks among their results. `move_into_branches` then moves each
node that serves one way alone into its branch. Weights stay in the main graph, where both branches read one copy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from amp.graph.nodes import Node, Scope
from amp.graph.ops import SHAPE_READERS
from amp.graph.patterns.guarded import PLACEHOLDER, is_guarded
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model import walk
from amp.model.builder import Names, attribute
from amp.model.formats import FLOAT
from amp.model.model import Model
from amp.prepare.editing import Emitter

_FAST, _FALLBACK, _BEFORE = "then_branch", "else_branch", "before"


class _Place(NamedTuple):
    owner: Node
    """A guarded If."""
    part: str
    """One of its branches, or an If before it that computes, once, what several fallbacks share."""


def define_either(out: Emitter, guard: str, fast: Sequence[str], fallback: Sequence[str], results: list[str]) -> None:
    def branch(values: Sequence[str]) -> GraphProto:
        copies = [helper.make_node("Identity", [name], [out.names.fresh(f"{name}_result")]) for name in values]
        outputs = [helper.make_tensor_value_info(copy.output[0], FLOAT, None) for copy in copies]
        return helper.make_graph(copies, out.names.fresh("amp_branch"), [], outputs)

    out.define("If", [guard], results, then_branch=branch(fast), else_branch=branch(fallback))


def move_into_branches(view: View) -> Model:
    model = view.model.copy()
    mover = _Mover(view, Names(model.proto.graph))
    for scope, graph in reversed(list(zip(view.scopes, walk.graphs(model.proto.graph), strict=True))):
        if any(map(is_guarded, scope.nodes)):
            mover.rebuild(scope, graph)
    return model


class _Mover:
    def __init__(self, view: View, names: Names) -> None:
        self._view, self._names = view, names
        self._sizes: dict[str, Node] = {}
        """The arithmetic on shapes, which onnxruntime leaves to the host."""
        for node in view.nodes:
            reads = [name for name in node.inputs if name and name not in view.constants]
            makes_tensor = node.op == "Range" or (
                node.op in ("Expand", "ConstantOfShape", "Tile") and symbolic(view).value(node.outputs[0]) is None
            )
            is_of_sizes = reads and all(name in self._sizes for name in reads) and not (makes_tensor or node.bodies)
            is_small = all(view.small_constant(name) is not None for name in node.inputs if name in view.constants)
            if node.op in SHAPE_READERS or (is_of_sizes and is_small and len(node.outputs) == 1):
                self._sizes[node.outputs[0]] = node
        self._size_order = {name: index for index, name in enumerate(self._sizes)}
        self._needed_in: dict[str, set[_Place | None]] = defaultdict(set, {name: {None} for name in view.outputs})
        """By value, the places that read it. None is the graph itself."""

    def rebuild(self, scope: Scope, graph: GraphProto) -> None:
        places, protos = self._places(scope.nodes), dict(zip(scope.nodes, graph.node, strict=True))
        annotations = {value.name: value for value in graph.value_info}
        graph.ClearField("node")
        moved: dict[_Place, list[NodeProto]] = {}
        inner_sizes: set[str] = set()  # of tensors that have moved; other sizes stay, since they take no launch
        for node, proto in protos.items():
            reads_moved = any(name in inner_sizes or self._view.producer.get(name) in places for name in node.inputs)
            if node in places:
                nodes = moved.setdefault(places[node], [])
                proto.input[:] = [self._copied(name, nodes) if name in inner_sizes else name for name in node.inputs]
                nodes.append(proto)
            elif reads_moved and node.outputs[0] in self._sizes:
                inner_sizes.add(node.outputs[0])
            else:
                if shared := moved.get(_Place(node, _BEFORE)):
                    graph.node.append(self._only_for_fallbacks(_Place(node, _BEFORE), shared))
                    for name in graph.node[-1].output:
                        annotations.pop(name, None)
                for part in (_FAST, _FALLBACK) if is_guarded(node) else ():
                    _fill(attribute(proto, part), moved.get(_Place(node, part), []))
                graph.node.append(proto)
        graph.ClearField("value_info")
        for inner in walk.graphs(graph):
            made = {*walk.given_names(inner), *(name for node in inner.node for name in node.output)}
            made -= {value.name for value in inner.output}
            inner.value_info.extend(annotations[name] for name in sorted(made & annotations.keys()))

    def _places(self, nodes: list[Node]) -> dict[Node, _Place]:
        """Where each node goes that does not stay. Sizes get no place, as each branch has its own copy of them."""
        order, places = {node: index for index, node in enumerate(nodes)}, dict[Node, _Place]()
        for node in reversed(nodes):
            needs = set[_Place | None]().union(*(self._needed_in[name] for name in node.outputs if name))
            known = [place for place in needs if place]
            is_size = node.outputs[0] in self._sizes
            if known and None not in needs and not (node.bodies or is_size):
                if len(known) == 1:
                    places[node] = known[0]
                elif all(part != _FAST and owner.inputs == known[0].owner.inputs for owner, part in known):
                    places[node] = _Place(min((owner for owner, _ in known), key=order.__getitem__), _BEFORE)
            for name in node.inputs if is_guarded(node) else walk.reads(node.proto):
                self._needed_in[name] |= needs if is_size and needs else {places.get(node)}
            for part in (_FAST, _FALLBACK) if is_guarded(node) else ():
                for copy in attribute(node.proto, part).node:
                    self._needed_in[copy.input[0]].add(_Place(node, part))
        return places

    def _copied(self, size: str, nodes: list[NodeProto]) -> str:
        """Work it out from the shapes. onnxruntime would do sums with a size from outside on the card, and wait."""
        cone = self._view.upstream([size], lambda step: step.result in self._sizes)
        own: dict[str, str] = {}
        for name in sorted(cone & self._sizes.keys(), key=self._size_order.__getitem__):
            nodes.append(NodeProto())
            nodes[-1].CopyFrom(self._sizes[name].proto)
            nodes[-1].input[:] = [own.get(read, read) for read in nodes[-1].input]
            nodes[-1].name = nodes[-1].output[0] = own[name] = self._names.fresh("amp_size")
        return own[size]

    def _only_for_fallbacks(self, place: _Place, nodes: list[NodeProto]) -> NodeProto:
        """An If that runs these nodes only where the guard fails."""
        view, names = self._view, self._names
        results = [name for node in nodes for name in node.output if name and self._needed_in[name] - {place}]
        inner = {name: names.fresh(f"{name}_inner") for name in results}
        for node in nodes:
            node.input[:] = [inner.get(name, name) for name in node.input]
            node.output[:] = [inner.get(name, name) for name in node.output]
        fast = helper.make_graph([], names.fresh("amp_branch"), [], [])
        fallback = helper.make_graph(nodes, names.fresh("amp_branch"), [], [])
        for name in inner:
            elem, rank = view.types[name].elem, len(symbolic(view).shapes.get(name, ()))
            empty = helper.make_tensor("", elem, [0] * rank, [] if rank else [0])
            fast.node.append(helper.make_node("Constant", [], [names.fresh(PLACEHOLDER)], value=empty))
            fast.output.append(self._declared(fast.node[-1].output[0], name))
            fallback.output.append(self._declared(inner[name], name))
        return helper.make_node("If", place.owner.inputs, results, then_branch=fast, else_branch=fallback)

    def _declared(self, name: str, like: str) -> ValueInfoProto:
        shape = symbolic(self._view).shapes.get(like)
        sizes = None if shape is None else [None] * len(shape)
        return helper.make_tensor_value_info(name, self._view.types[like].elem, sizes)


def _fill(branch: GraphProto, nodes: list[NodeProto]) -> None:
    """The branch gives out what these nodes make, with no copy."""
    made, copies = {name for node in nodes for name in node.output}, list(branch.node)
    branch.ClearField("node")
    branch.node.extend(nodes)
    for copy, output in zip(copies, branch.output, strict=True):
        if copy.input[0] in made:
            output.name = copy.input[0]
        else:
            branch.node.append(copy)
