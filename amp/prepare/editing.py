"""Making values anew in a copy of a model, and removing what that leaves unread."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import GraphProto, NodeProto, helper

from amp.graph.nodes import Node, Scope
from amp.graph.shapes.dims import Dim, Dims
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model import walk
from amp.model.blobs import Computed
from amp.model.builder import Builder, Names
from amp.model.formats import FLOAT, Format
from amp.model.model import Model
from amp.model.structure import check_and_sort


class Emitter(Builder):
    """Collects the new nodes and weights of one graph. A node that writes a known name replaces its maker."""

    def __init__(self, view: View, edited: Model, names: Names, fmt: Format, root: Emitter | None) -> None:
        super().__init__(edited.proto, GraphProto(), names)
        self.view, self.fmt, self._edited = view, fmt, edited
        self._root = root or self
        self.aliases: dict[str, str] = {}
        self.nan_reaches: dict[Hashable, set[str]] = {}
        """For each guard that the user has vouched for, the values that are NaN already if it fails."""
        self._shared: dict[Hashable, str] = {}

    def shape(self, name: str) -> Dims:
        return symbolic(self.view).shapes[name]

    def define(self, op: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any) -> None:
        """Append a node that makes known values, and that takes over the name of their last maker."""
        self.op(op, *inputs, **attributes)
        node = self.graph.node[-1]
        node.output[:] = outputs
        while not node.output[-1]:
            node.output.pop()
        self.name_last(outputs[0], after=self.view.producer.get(outputs[0]))
        if node.domain:
            self.annotate(*outputs)

    def name_last(self, output: str, after: Node | None) -> None:
        """Let the last node make a known value, under the name of a node that it replaces."""
        node = self.graph.node[-1]
        node.output[0] = output
        if after:
            _inherit(node, after)

    def rename(self, known: Mapping[str, str]) -> None:
        """Let the latest nodes make known values in place of these new ones. The first takes over its maker's name."""
        waiting, first = set(known), next(iter(known))
        for node in reversed(self.graph.node):
            if first in node.output:
                _inherit(node, self.view.producer[known[first]])
            waiting -= set(node.output)
            node.input[:], node.output[:] = (
                [known.get(name, name) for name in side] for side in (node.input, node.output)
            )
            if not waiting:
                break

    def annotate(self, *names: str) -> None:
        """State the shapes of known values, since onnx's inference stops at ops of other domains."""
        for name in names:
            if name in symbolic(self.view).shapes:
                self.declare(name, self.shape(name))

    def declare(self, name: str, shape: Sequence[Dim | None] | None) -> None:
        sizes = None if shape is None else [size if isinstance(size, int) else None for size in shape]
        self.graph.value_info.append(helper.make_tensor_value_info(name, FLOAT, sizes))

    def weight(self, name: str, dims: Sequence[int], content: Computed, elem_type: int = FLOAT) -> str:
        self._edited.fill(self.graph.initializer.add(name=name, data_type=elem_type, dims=dims), content)
        return name

    def weight_once(self, key: Hashable, stem: str, dims: Sequence[int], content: Computed, elem: int = FLOAT) -> str:
        """A weight that is stored in the main graph, once for each key, so that the branches of an If share it."""
        root = self._root
        return root.shared(("weight", key), lambda: root.weight(self.names.fresh(stem), dims, content, elem))

    def shared(self, key: Hashable, make: Callable[[], str]) -> str:
        """A value that many layers need, such as a mask, is made once."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


def _inherit(node: NodeProto, replaced: Node) -> None:
    if replaced.proto.name:
        node.name = replaced.proto.name
    node.metadata_props.extend(replaced.proto.metadata_props)


def edit(view: View, fmt: Format, changes: Iterable[tuple[Node, Callable[[Emitter], object]]]) -> Model:
    """What each change emits stands where its node stood."""
    model = replace(view.model.copy(), granted=tuple(symbolic(view).assumed))
    names = Names(model.proto.graph)
    root = Emitter(view, model, names, fmt, None)
    emitters = {scope: Emitter(view, model, names, fmt, root) if scope.owner else root for scope in view.scopes}
    placed: dict[Node, list[NodeProto]] = {}
    for node, build in changes:
        out = emitters[node.scope]
        first = len(out.graph.node)
        build(out)
        placed.setdefault(node, []).extend(out.graph.node[first:])

    aliases = {name: other for out in emitters.values() for name, other in out.aliases.items()}
    remade = set(aliases)
    for out in emitters.values():
        remade.update(tensor.name for tensor in out.graph.initializer)
        remade.update(name for proto in out.graph.node for name in proto.output if name)
    replaced = {view.producer[name] for name in remade if name in view.producer}
    unread = _unread(view, replaced, placed, aliases)

    def rebuild(scope: Scope, graph: GraphProto) -> None:
        graph.ClearField("node")
        for node in scope.nodes:
            for proto in (*placed.get(node, ()), *[node.proto] * (node not in replaced)):
                if unread.isdisjoint(proto.output[:]):
                    graph.node.append(proto)
                    if not aliases.keys().isdisjoint(proto.input[:]):
                        graph.node[-1].input[:] = [aliases.get(name, name) for name in proto.input]
            if node.bodies and node not in replaced and unread.isdisjoint(node.outputs):
                for body, inner in zip(node.bodies, walk.subgraphs(graph.node[-1]), strict=True):
                    rebuild(body, inner)
        _declare(graph, scope.graph, emitters[scope].graph, unread)

    rebuild(view.root, model.proto.graph)
    if any(len(proto.output) > 1 for protos in placed.values() for proto in protos):
        check_and_sort(model.proto.graph, model.label)  # a second output may be read before the first was made
    return model


def _declare(graph: GraphProto, old: GraphProto, new: GraphProto, unread: set[str]) -> None:
    """Give the graph those of the old and the new weights and annotations that it still needs."""
    gone = unread - {value.name for value in graph.input}
    declared = {value.name for value in (*graph.input, *graph.value_info, *graph.output)}
    annotations = [*old.value_info, *{each.name: each for each in new.value_info if each.name not in declared}.values()]
    graph.ClearField("initializer")
    graph.ClearField("value_info")
    graph.initializer.extend(tensor for tensor in (*old.initializer, *new.initializer) if tensor.name not in gone)
    graph.value_info.extend(value for value in annotations if value.name not in gone)


def _unread(view: View, replaced: set[Node], placed: dict[Node, list[NodeProto]], aliases: dict[str, str]) -> set[str]:
    """The values that lost their last reader. What was dead before is not amp's to remove."""
    makers: dict[str, tuple[Sequence[str], Sequence[str]]] = {}
    readings = Counter(view.outputs)
    wiring = [(node.inputs, node.outputs, node.bodies) for node in view.nodes if node not in replaced]
    wiring += [(tuple(walk.reads(proto)), tuple(proto.output), ()) for protos in placed.values() for proto in protos]
    for inputs, outputs, bodies in wiring:
        reads = [aliases.get(name, name) for name in inputs]
        readings.update(reads)
        if not bodies:
            makers.update(dict.fromkeys(outputs, (reads, outputs)))
    unread = set(aliases)
    waiting = [name for node in replaced for name in node.inputs]
    waiting += [proto.output[0] for protos in placed.values() for proto in protos]
    while waiting:
        name = waiting.pop()
        sources, results = makers.get(name, ((), (name,)))
        if name and name not in unread and not any(readings[result] for result in results if result):
            unread.update(results)
            readings.subtract(sources)
            waiting += sources
    return unread - {""}
