"""The same random draws for both graphs: random ops become look-ups in a fixed table."""

from __future__ import annotations

import zlib
from functools import cache

import numpy as np
from onnx import NodeProto, TensorProto

from amp.graph.nodes import Node, Scope
from amp.graph.ops import RANDOM
from amp.graph.view import View
from amp.model import walk
from amp.model.builder import Builder, Names, attribute, set_attribute
from amp.model.formats import FLOAT, Array
from amp.model.model import Model

_TABLE_SIZE = 65537  # a prime, so that rows of the usual widths do not repeat


@cache
def _table(normal: bool) -> Array:
    random = np.random.default_rng(int(normal))
    return random.standard_normal(_TABLE_SIZE, np.float32) if normal else random.random(_TABLE_SIZE, np.float32)


class Draws:
    """Emits draws anywhere in a model, from tables in its main graph."""

    def __init__(self, root: Builder) -> None:
        self._root = root
        self._tables: dict[bool, str] = {}

    def draw(self, out: Builder, shape: str, key: str, *, normal: bool, step: str = "") -> str:
        """fp32 draws that depend on `key`, on the position, and on `step`, a loop's counter."""
        if normal not in self._tables:
            self._tables[normal] = self._root.constant(_table(normal))
        count = out.op("ReduceProd", out.op("Concat", shape, out.ints([1]), axis=0), keepdims=0)
        # A stride of its own keeps one op's draws from being a shifted copy of another's.
        start, stride = divmod(zlib.crc32(key.encode()), _TABLE_SIZE - 1)
        places = out.op("Add", out.op("Mul", out.positions(count), out.ints(stride + 1)), out.ints(start))
        if step:
            places = out.op("Add", places, out.op("Mul", out.reshape(step, [1]), out.ints(7919)))
        size = out.ints(_TABLE_SIZE)
        places = out.op("Sub", places, out.op("Mul", out.op("Div", places, size), size))
        return out.op("Reshape", out.op("Gather", self._tables[normal], places), shape)


def with_fixed_draws(view: View) -> Model:
    """A seed would not do: a seeded op moves on with every run of a session."""
    drawing = [node for node in view.nodes if _draws(view, node)]
    if not drawing:
        return view.model
    if len({node.proto.name for node in drawing} - {""}) == len(drawing):
        drawing.sort(key=lambda node: node.proto.name)  # other converters reorder nodes, but keep names
    keys = {node: f"{attribute(node.proto, 'seed', f'unseeded {rank}')}" for rank, node in enumerate(drawing)}
    model = view.model.copy()
    root = Builder(model.proto, model.proto.graph, Names(model.proto.graph))
    draws = Draws(root)

    def visit(scope: Scope, out: Builder, step: str) -> None:
        for node, proto in zip(scope.nodes, out.take_nodes(), strict=True):
            if node in keys and node.op != "Multinomial":
                _replace(view, node, out, draws, keys[node], step)
                continue
            kept = out.keep(proto)
            if node in keys:
                set_attribute(kept, "seed", float(zlib.crc32(keys[node].encode()) % 1000))
            for body, graph in zip(node.bodies, walk.subgraphs(kept), strict=True):
                visit(body, out.inside(graph), graph.input[0].name if node.op == "Loop" else step)

    visit(view.root, root, "")
    return model


def _draws(view: View, node: Node) -> bool:
    if node.op != "Dropout":
        return node.op in RANDOM
    training = node.inputs[2] if len(node.inputs) > 2 else ""
    mode = view.small_constant(training)
    return bool(training) and (mode is None or bool(mode))


def _replace(view: View, node: Node, out: Builder, draws: Draws, key: str, step: str) -> None:
    proto, elem = node.proto, view.elem(node.outputs[0]) or FLOAT
    shape = out.op("Shape", node.inputs[0]) if node.inputs else out.ints(attribute(proto, "shape"))
    value = draws.draw(out, shape, key, normal="Normal" in node.op, step=step)
    if node.op == "Dropout":
        _dropout(proto, out, value, elem)
        return
    if node.op == "Bernoulli":
        value = out.op("Less", value, out.cast(node.inputs[0], FLOAT))
    else:
        start = attribute(proto, "mean" if "Normal" in node.op else "low", 0.0)
        spread = attribute(proto, "scale", 1.0) if "Normal" in node.op else attribute(proto, "high", 1.0) - start
        value = out.op("Add", out.op("Mul", value, out.constant(spread)), out.constant(start))
    out.cast(value, elem, node.outputs[0])


def _dropout(node: NodeProto, out: Builder, uniform: str, elem: int) -> None:
    data, ratio, training = node.input
    ratio = out.op("Mul", out.cast(ratio, FLOAT) if ratio else out.constant(0.5), out.cast(training, FLOAT))
    kept = out.op("Not", out.op("Less", uniform, ratio))
    gain = out.op("Div", out.cast(kept, FLOAT), out.op("Sub", out.constant(1), ratio))
    out.cast(out.op("Mul", out.cast(data, FLOAT), gain), elem, node.output[0])
    if len(node.output) > 1 and node.output[1]:
        out.cast(kept, TensorProto.BOOL, node.output[1])
