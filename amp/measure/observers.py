"""Getting a few numbers about inner tensors out of a model, from subgraphs too, in one extra output."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count

import numpy as np
from onnx import NodeProto, helper

from amp.model import walk
from amp.model.builder import Builder, Names, attribute, set_attribute
from amp.model.formats import FLOAT, Array
from amp.model.model import Model
from amp.runtime.intermediates.kernel import is_written_out

Key = tuple[str, str]
"""What is measured, and of which tensor."""
_Layout = list[tuple[Key, int]]

RAN = "ran"
"""Measured for each graph, under its position in `walk.graphs`."""


class Meter:
    """Collects 1-D tensors in one graph. Over a loop's steps, the largest of each element counts."""

    def __init__(self, out: Builder) -> None:
        self.out = out
        self._channels: dict[str, list[tuple[_Layout, str]]] = {"plain": [], "negated": [], "integer": []}

    def record(self, key: Key, tensor: str, *, width: int = 1, channel: str = "plain") -> None:
        self._channels[channel].append(([(key, width)], tensor))

    def adopt(self, layout: _Layout, tensor: str) -> None:
        self._channels["plain"].append((layout, tensor))

    def pack(self) -> tuple[_Layout, str]:
        out, parts = self.out, []
        for channel, entries in self._channels.items():
            if entries:
                joined = out.op("Concat", *(tensor for _, tensor in entries), axis=0)
                parts.append(out.op("Neg", joined) if channel == "negated" else out.cast(joined, FLOAT))
        layout = [entry for entries in self._channels.values() for part, _ in entries for entry in part]
        return layout, out.op("Concat", *parts, axis=0)


Watch = Callable[[Meter, str, NodeProto | None], None]
"""Called right after each value is made, with the node that made it."""


class Observers:
    """Adds the output to `model`, in place. What did not run reads -inf."""

    def __init__(self, model: Model, watch: Watch) -> None:
        self._watch, self._positions = watch, count()
        root = Builder(model.proto, model.proto.graph, Names(model.proto.graph))
        self._layout, self.output = self._graph(root)
        _declare(root, self.output, self._layout)

    def read(self, vector: Array) -> dict[Key, Array]:
        ends = np.cumsum([width for _, width in self._layout])
        return {key: vector[end - width : end] for (key, width), end in zip(self._layout, ends, strict=True)}

    def _graph(self, out: Builder) -> tuple[_Layout, str]:
        meter, nodes = Meter(out), out.take_nodes()
        meter.record((RAN, str(next(self._positions))), out.constant([1.0]))
        for value in out.graph.input:
            self._watch(meter, value.name, None)
        for node in nodes:
            kept, made = out.keep(node), list(node.output)
            if kept.attribute and any(walk.subgraphs(kept)) and not is_written_out(kept):
                self._export(kept, meter)
            for name in made:
                self._watch(meter, name, node)
        return meter.pack()

    def _export(self, node: NodeProto, meter: Meter) -> None:
        out, op = meter.out, walk.op_name(node)
        if op not in ("If", "Loop", "Scan", "SequenceMap") or (op == "Scan" and out.opset < 9):
            for graph in walk.subgraphs(node):
                for _ in walk.graphs(graph):
                    next(self._positions)
            return
        bodies = [out.inside(graph) for graph in walk.subgraphs(node)]
        packed = [self._graph(body) for body in bodies]
        layout = [entry for part, _ in packed for entry in part]
        for body in bodies:
            parts = (
                own if body is other else _nothing(body, part)
                for other, (part, own) in zip(bodies, packed, strict=True)
            )
            _declare(body, body.op("Concat", *parts, axis=0), layout)
        result = out.names.fresh("amp_probes")
        node.output.append(result)
        for name in ("scan_output_axes", "scan_output_directions"):
            if given := attribute(node, name):
                set_attribute(node, name, [*given, 0])
        if op == "SequenceMap":
            result = out.op("ConcatFromSequence", out.op("SequenceInsert", result, _nothing(out, layout)), axis=0)
        if op != "If":
            steps = out.op("Concat", out.reshape(result, [-1]), _nothing(out, layout), axis=0)
            result = out.reduce("ReduceMax", out.reshape(steps, [-1, _width(layout)]), [0])
        meter.adopt(layout, result)


def _width(layout: _Layout) -> int:
    return sum(width for _, width in layout)


def _nothing(out: Builder, layout: _Layout) -> str:
    return out.constant(np.full(_width(layout), -np.inf))


def _declare(out: Builder, name: str, layout: _Layout) -> None:
    out.graph.output.append(helper.make_tensor_value_info(name, FLOAT, [_width(layout)]))
