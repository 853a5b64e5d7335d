"""Repeating an operand along an axis on which the original only broadcasts it, since the fused ops do not.

One encoder row under several beams is the common case. Whether an axis has size 1 shows only at run time, and an
Expand copies even when it repeats nothing. So where the mask allows it, the queries are pooled instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from amp.graph.nodes import Node, Scope
from amp.graph.shapes.dims import Dim, alternatives, divided
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.prepare.editing import Emitter
from amp.prepare.match import Obstacle


class TensorAxis(NamedTuple):
    tensor: str
    axis: int


@dataclass(frozen=True)
class Stretch:
    letter: str
    """The axis, as layouts spell it."""
    size: Dim
    measured_at: tuple[TensorAxis, ...] = ()
    """Unless the size is a number: the axes that give it, when they are broadcast with the operand's own."""


@dataclass(frozen=True)
class Pooling:
    """The rows of queries that share a row of keys, laid end to end as one row. That is only a Reshape."""

    batch: Dim
    """Of the queries, before."""
    tokens: Stretch
    """Of a row of queries, before."""
    rows: Stretch
    """The batch of the keys, which is 1 or that of the queries."""

    @property
    def sizes(self) -> dict[str, Dim]:
        return {"B": self.rows.size, "S": divided(self.batch * self.tokens.size, self.rows.size)}

    def pooled(self, out: Emitter, name: str) -> str:
        """For a tensor of [batch, tokens, width]."""
        return out.op("Reshape", name, out.op("Concat", _size(out, self.rows), out.ints([-1, 0]), axis=0))

    def parted(self, out: Emitter, name: str) -> str:
        return out.op("Reshape", name, out.op("Concat", out.ints([-1]), _size(out, self.tokens), out.ints([0]), axis=0))


def stretch(view: View, letter: str, own: Dim, wanted: Dim, reader: Node) -> Stretch:
    """From the size that an operand has to the one that it is broadcast to, for a node that replaces `reader`."""
    if isinstance(wanted, int):
        return Stretch(letter, wanted)
    others = (alternatives(wanted) - alternatives(own)) or alternatives(wanted)
    places = [place for size in others if (place := first_axis(view, size, reader))]
    if len(places) < len(others):
        raise Obstacle("its queries, keys, values and mask only broadcast, to a size that no tensor before it has")
    return Stretch(letter, wanted, tuple(sorted(places)))


def expanded(out: Emitter, name: str, axes: Sequence[str], stretches: Sequence[Stretch]) -> str:
    """The tensor, which has these axes, at the full sizes. Layers that stretch one tensor share the result."""
    by_letter = {each.letter: each for each in stretches}

    def make() -> str:
        sizes = [_size(out, by_letter[axis]) if axis in by_letter else out.ints([1]) for axis in axes]
        return out.op("Expand", name, out.op("Concat", *sizes, axis=0))

    return out.shared(("stretched", name, *stretches), make) if stretches else name


def _size(out: Emitter, wanted: Stretch) -> str:
    if isinstance(wanted.size, int):
        return out.ints([wanted.size])

    def broadcast(first: str, second: str) -> str:
        return out.op("Where", out.op("Equal", first, out.ints([1])), second, first)

    return out.shared(wanted, lambda: reduce(broadcast, [out.sizes(name, [axis]) for name, axis in wanted.measured_at]))


def first_axis(view: View, size: Dim, reader: Node) -> TensorAxis | None:
    """A later tensor of that size might be one that a fusion removes, and reading its shape would keep it."""
    visible = [reader.scope]
    while owner := visible[-1].owner:
        visible.append(owner.scope)
    return next((place for scope, place in view.once(_axes_by_size).get(size, ()) if scope in visible), None)


def node_order(view: View) -> dict[Node, int]:
    return {node: place for place, node in enumerate(view.nodes)}


def _axes_by_size(view: View) -> dict[Dim, list[tuple[Scope, TensorAxis]]]:
    """In the order in which the tensors are made."""
    values = [(scope, value.name) for scope in view.scopes for value in scope.graph.input]
    values += [(node.scope, name) for node in view.nodes if not node.bodies for name in node.outputs]
    found: dict[Dim, list[tuple[Scope, TensorAxis]]] = {}
    for scope, name in values:
        for axis, size in enumerate(symbolic(view).shapes.get(name, ())):
            found.setdefault(size, []).append((scope, TensorAxis(name, axis)))
    return found
