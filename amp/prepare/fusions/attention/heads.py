"""Following the queries, keys or values back from their matmul, to where a fused op can best take them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from amp.graph.nodes import Node
from amp.graph.ops import VIEWS
from amp.graph.patterns.steps import is_read_only_by, made_by
from amp.graph.shapes.dims import Dim
from amp.graph.shapes.layouts import REARRANGING, Layout
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model.builder import attribute
from amp.prepare.editing import Emitter
from amp.prepare.fusions import rotary as rope
from amp.prepare.fusions.attention.arranging import FLAT, SPLIT, can_be_rearranged, needs_transpose, rearranged
from amp.prepare.fusions.attention.stretching import Pooling, Stretch, expanded
from amp.prepare.fusions.scores import scale_factor


@dataclass(frozen=True)
class Stop:
    """A tensor on the way, which holds the operand in some layout."""

    name: str
    layout: Layout
    scale: float = 1.0
    """What it is still multiplied by before the matmul."""
    is_private: bool = True
    """Whether only the attention reads it, and all that follows it."""
    may_have_one_head: bool = False
    """Whether, as only the run shows, one head may stand for all of the layout's."""


@dataclass(frozen=True)
class Heads:
    stops: tuple[Stop, ...]
    """From the matmul backwards. The last may be made in one of the three ways below."""
    grouped: Heads | None = None
    """The fewer heads of which each is repeated."""
    cache: Node | None = None
    """The Concat that appends `inner` to the past."""
    rotary: rope.Rotary | None = None
    """The rotary embedding of `inner`."""
    inner: Heads | None = None
    stretches: tuple[Stretch, ...] = ()
    """The axes on which the original may broadcast it."""
    pooling: Pooling | None = None

    @property
    def sizes(self) -> Mapping[str, Dim]:
        """As the fused op sees them."""
        stretched = {each.letter: each.size for each in self.stretches}
        return {**self.stops[0].layout.sizes, **stretched, **(self.pooling.sizes if self.pooling else {})}

    def best_stop(self, axes: str) -> Stop:
        wanted = Layout.of(axes, self.stops[0].layout.sizes)
        return min(
            reversed(self.stops), key=lambda stop: (needs_transpose(stop.layout, wanted), not stop.layout.is_as(axes))
        )

    def with_heads(self, count: int) -> Heads:
        """For an operand whose heads a Reshape works out at run time, and which the matmul broadcasts to `count`."""
        stops = [
            replace(stop, layout=Layout(stop.layout.axes, {**stop.layout.sizes, "H": count}), may_have_one_head=True)
            for stop in self.stops
            if "H" in stop.layout.axes
        ]
        return Heads(tuple(stops))

    def stretched_by(self, stretch: Stretch) -> Heads:
        stretches = (*self.stretches, stretch)
        if stretch.letter == "H":  # one head for all is the smallest of groups
            return Heads(self.stops, grouped=self, stretches=stretches)
        # No op can take over a cache or a rotary embedding that lies before the Expand.
        return Heads(self.stops, grouped=self.grouped and self.grouped.stretched_by(stretch), stretches=stretches)


@dataclass(frozen=True)
class Operand:
    """A way to give an operand to a fused op."""

    stop: Stop
    axes: str
    rotary: rope.Rotary | None = None
    repeats: int = 1
    stretches: tuple[Stretch, ...] = ()
    pooling: Pooling | None = None

    @property
    def is_stretched(self) -> bool:
        """Whether the op sees other sizes than the tensor has."""
        return bool(self.stretches or self.pooling) or self.stop.may_have_one_head

    @property
    def transposes(self) -> bool:
        return needs_transpose(self.stop.layout, Layout.of(self.axes, self.stop.layout.sizes))

    def stretched(self, out: Emitter, name: str) -> str:
        """A tensor whose leading axes are the operand's, at the sizes that the op sees."""
        name = expanded(out, name, self.axes.split(), self.stretches)
        return self.pooling.pooled(out, name) if self.pooling else name

    def emit(self, out: Emitter, rotary_op: str) -> str:
        name, layout, sizes = self.stop.name, self.stop.layout, self.stop.layout.sizes
        if self.pooling and self.axes != FLAT:
            name, sizes = replace(self, axes=FLAT).emit(out, rotary_op), {**sizes, **self.pooling.sizes}
            return rearranged(out, name, Layout.of(FLAT, sizes), Layout.of(self.axes, sizes))
        if self.stop.may_have_one_head:
            name = expanded(out, name, layout.axes, [Stretch("H", sizes["H"])])
        name = rearranged(out, name, layout, Layout.of(self.axes, sizes))
        if self.rotary:
            heads: dict[str, Any] = {"num_heads": sizes["H"]} if rotary_op == rope.STANDARD else {}
            name = out.op(rotary_op, *self.rotary.inputs(out, rotary_op, name), **heads)
        if self.repeats > 1:
            assert isinstance(sizes["D"], int)
            tiled = out.op("Tile", out.reshape(name, [0, 0, -1, sizes["D"]]), out.ints([1, 1, 1, self.repeats]))
            name = out.reshape(tiled, [0, 0, -1])
        return self.stretched(out, name)


def flat(heads: Heads, *, rotating: bool) -> Operand:
    """With the heads side by side, as the projection made them. `rotating` takes a rotary embedding along."""
    if heads.grouped:
        repeats = int(heads.sizes["H"]) // int(heads.grouped.sizes["H"])  # type: ignore[arg-type]
        return replace(flat(heads.grouped, rotating=rotating), repeats=repeats)
    if rotating and heads.rotary and heads.inner and heads.stops[-1].is_private:
        return Operand(heads.inner.best_stop(FLAT), FLAT, heads.rotary)
    return Operand(heads.best_stop(FLAT), FLAT, stretches=heads.stretches, pooling=heads.pooling)


def split(heads: Heads) -> Operand:
    stop = heads.best_stop(FLAT if heads.pooling else SPLIT)
    return Operand(stop, SPLIT, stretches=heads.stretches, pooling=heads.pooling)


def follow(view: View, stop: Stop, readers: tuple[Node, ...], *, may_scale: bool = True) -> Heads:
    shapes, stops = symbolic(view).shapes, []
    while True:
        stop = replace(stop, is_private=stop.is_private and is_read_only_by(view, stop.name, readers))
        if can_be_rearranged(stop.layout):
            stops.append(stop)
        node = view.producer.get(stop.name)
        if node is None or not node.inputs:
            break
        if stop.layout.is_as(SPLIT):
            made = _made_in_a_known_way(view, Heads(tuple(stops)), node, may_scale=may_scale)
            if made:
                return made
        scaling = scale_factor(view, node) if may_scale else None
        if scaling and shapes.get(scaling[0]) == shapes.get(stop.name):
            stop = replace(stop, name=scaling[0], scale=stop.scale * scaling[1])
        elif node.op == "Cast" and view.elem(node.inputs[0]) == view.elem(stop.name):
            stop = replace(stop, name=node.inputs[0])  # it was not bypassed, since it names an output
        elif node.op in REARRANGING and node.inputs[0] in shapes:
            layout = stop.layout.across(node, shapes[node.inputs[0]], forwards=False)
            if layout is None:
                break
            stop = replace(stop, name=node.inputs[0], layout=layout)
        else:
            break
        readers = (node,)
    return Heads(tuple(stops))


def _made_in_a_known_way(view: View, heads: Heads, node: Node, *, may_scale: bool) -> Heads | None:
    stop, shapes = heads.stops[-1], symbolic(view).shapes

    def inner(name: str, readers: tuple[Node, ...], *, may_scale: bool) -> Heads:
        layout = Layout.of(SPLIT, {**heads.sizes, "H": shapes[name][1], "S": shapes[name][2]})
        return follow(view, replace(stop, name=name, layout=layout), readers, may_scale=may_scale)

    rotary = view.once(rope.rotaries).get(stop.name)
    if rotary and rotary.shape == shapes[stop.name]:
        return replace(heads, rotary=rotary, inner=inner(rotary.source, rotary.nodes, may_scale=may_scale))
    if node.op == "Concat" and len(node.inputs) == 2 and attribute(node.proto, "axis") in (2, -2):
        # An op that takes the cache over makes it too, so others may read the cache.
        stop = replace(stop, is_private=True)
        return replace(heads, cache=node, inner=inner(node.inputs[1], (node,), may_scale=False))
    opening = _opening_for_repeats(view, node)
    if opening:
        return replace(heads, grouped=inner(opening.inputs[0], (opening,), may_scale=may_scale))
    return None


def _opening_for_repeats(view: View, merge: Node) -> Node | None:
    """In [B, G, S, D] -> [B, G, 1, S, D] -> [B, G, R, S, D] -> [B, G * R, S, D], the first node."""
    repeat = made_by(view, merge.inputs[0], "Expand", "Tile") if merge.op == "Reshape" else None
    opening = made_by(view, repeat.inputs[0], *VIEWS) if repeat else None
    if repeat is None or opening is None:
        return None
    shapes = symbolic(view).shapes
    source, repeated = shapes.get(opening.inputs[0], ()), shapes.get(repeat.outputs[0], ())
    if len(source) != 4 or len(repeated) != 5 or not isinstance(source[1], int):
        return None
    batch, groups, *rest = source
    expected = (batch, groups, 1, *rest), (batch, groups, repeated[2], *rest), (batch, groups * repeated[2], *rest)
    return opening if expected == (shapes.get(opening.outputs[0]), repeated, shapes.get(merge.outputs[0])) else None
