"""Rotary position embeddings: x * cos + rotate_half(x) * sin, on a tensor of [batch, heads, tokens, size]."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from amp.graph.nodes import Node
from amp.graph.ops.moves import slices
from amp.graph.patterns.notation import Binding, Pattern, op, value
from amp.graph.patterns.steps import scalar
from amp.graph.shapes.dims import Dims
from amp.graph.shapes.symbolic import symbolic
from amp.graph.types import FP32
from amp.graph.view import View
from amp.model.builder import attribute
from amp.prepare.editing import Emitter
from amp.prepare.match import Kind, Lowering, Match
from amp.prepare.record import LoweringId

STANDARD, CONTRIB = "RotaryEmbedding", "com.microsoft.RotaryEmbedding"


def _formula() -> Pattern:
    x = value("x")
    first, second = value("first", op("Slice Split", x)), value("second", op("Slice Split", x))
    return x * value("cos") + value("rotated", op("Concat", -second, first)) * value("sin")


_ROTARY = _formula()


@dataclass(frozen=True)
class Rotary:
    source: str
    cos: str
    sin: str
    nodes: tuple[Node, ...]
    shape: Dims

    def inputs(self, out: Emitter, op: str, data: str) -> list[str]:
        """For `data` of four axes like the source, or of three, with the heads side by side."""
        batch, _, tokens, size = self.shape
        assert isinstance(size, int)
        table_shape = (1, 1, *out.shape(self.cos))[-4:]
        one_row = op == CONTRIB and table_shape[0] == 1 and table_shape[2] == tokens

        def rows() -> str:
            axes = [0, 2] if data == self.source else [0, 1]
            return out.shared(("rows", batch, tokens), lambda: out.sizes(data, axes))

        def half(table: str) -> str:
            rank = len(out.shape(table))
            values = out.slice(table, rank - 1, 0, size // 2)
            if not one_row:
                values = out.on_axes("Squeeze", values, [1]) if rank == 4 else values
                values = out.op("Expand", values, out.op("Concat", rows(), out.ints([1]), axis=0))
            return out.reshape(values, [-1, size // 2]) if op == CONTRIB else values

        def places() -> str:
            return out.op("Reshape", out.positions(out.op("ReduceProd", rows(), keepdims=0)), rows())

        cos = out.shared((op, self.cos, batch, tokens), lambda: half(self.cos))
        sin = out.shared((op, self.sin, batch, tokens), lambda: half(self.sin))
        if op == STANDARD:
            return [data, cos, sin]
        # The tables hold a row for each token. One id is the position at which every sequence starts.
        return [data, out.ints([0]) if one_row else out.shared(("places", batch, tokens), places), cos, sin]


def find(view: View) -> Iterator[Match]:
    for name, rotary in view.once(rotaries).items():
        yield Match(Kind.ROTARY, name, rotary.nodes, [_lowering(name, rotary, op) for op in (STANDARD, CONTRIB)])


def _lowering(result: str, rotary: Rotary, op: str) -> Lowering:
    return Lowering(LoweringId(op), lambda out: out.define(op, rotary.inputs(out, op, rotary.source), [result]), (op,))


def rotaries(view: View) -> dict[str, Rotary]:
    """By their results."""
    found = {}
    if any(node.op == "Neg" for node in view.nodes):
        for node in view.nodes:
            rotary = _match(view, node) if node.op == "Add" else None
            if rotary:
                found[node.outputs[0]] = rotary
    return found


def _match(view: View, add: Node) -> Rotary | None:
    shapes = symbolic(view).shapes
    for binding in _ROTARY.bindings(view, add.outputs[0]):
        source, cos, sin = (binding.values[label] for label in ("x", "cos", "sin"))
        shape = shapes.get(source, ())
        if view.types.get(source) != FP32 or shapes.get(cos) != shapes.get(sin):
            continue
        if _swaps_halves(view, binding, shape) and _is_table(view, cos, shape) and _is_table(view, sin, shape):
            return Rotary(source, cos, sin, binding.nodes[::-1], shape)
    return None


def _swaps_halves(view: View, binding: Binding, shape: Dims) -> bool:
    """Whether the two parts are the halves of the last axis, and are joined along it."""
    concat, halves = view.producer[binding.values["rotated"]], (binding.values["first"], binding.values["second"])
    if len(concat.inputs) != 2 or attribute(concat.proto, "axis") not in (-1, 3):
        return False
    if len(shape) != 4 or not isinstance(shape[3], int) or shape[3] % 2:
        return False
    half, (first, second) = shape[3] // 2, (view.producer[part] for part in halves)
    if any(symbolic(view).shapes.get(part) != (*shape[:3], half) for part in halves):
        return False
    return first.outputs == halves or (_start(view, first), _start(view, second)) in ((0, half), (0, -half))


def _start(view: View, node: Node) -> int | None:
    if node.op != "Slice":
        return None
    (axis, start, _, step), *others = slices(node, [symbolic(view).value(name) for name in node.inputs])
    return start if axis in (-1, 3) and step == 1 and not others else None


def _is_table(view: View, name: str, data: Dims) -> bool:
    """The ops take one angle for both halves, and the same angles for every head."""
    shape = symbolic(view).shapes.get(name, ())
    padded = (1, 1, *shape)[-4:]
    if not 2 <= len(shape) <= 4 or padded[1] != 1 or padded[3] != data[3]:
        return False
    return _has_equal_halves(view, name, steps=12)


def _has_equal_halves(view: View, name: str, steps: int) -> bool:
    if name in view.constants:
        stored = view.model.array(view.constants[name])
        first, second = np.split(stored, 2, axis=-1)
        return bool(np.array_equal(first, second))
    node, shapes = view.producer.get(name), symbolic(view).shapes
    if node is None or not steps or not node.inputs:
        return False
    rank, source = len(shapes[name]), node.inputs[0]
    if node.op == "Concat":
        return node.inputs == (source, source) and attribute(node.proto, "axis") in (-1, rank - 1)
    if not shapes.get(source) or shapes[source][-1] != shapes[name][-1]:
        return False
    if node.op == "Mul":
        keeps_rows = scalar(view, node.inputs[1]) is not None
    elif node.op == "Gather":
        keeps_rows = attribute(node.proto, "axis", 0) % len(shapes[source]) < len(shapes[source]) - 1
    elif node.op == "Slice":
        values = [symbolic(view).value(read) for read in node.inputs]
        keeps_rows = all(known is not None for known in values[1:]) and all(s[3] == 1 for s in slices(node, values))
    else:
        keeps_rows = node.op in ("Cos", "Sin", "Cast", "Identity", "Unsqueeze", "Squeeze", "Expand", "Reshape")
    return keeps_rows and _has_equal_halves(view, source, steps - 1)
