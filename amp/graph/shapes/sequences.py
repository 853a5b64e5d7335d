"""Which inputs belong to one sequence, so that their sizes may be assumed to agree.

Where two axes meet in an elementwise op, the graph only forces them to be equal or one of them to be 1. For ids,
their token types, their positions and their mask, nobody means the second. Such an input is known by its use: it
meets the sequence position by position, before any layer has mixed it. The sizes of separate sequences, such as an
encoder's and a decoder's, meet only in matmuls or after layers, and nothing is assumed of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import product

from amp.graph.assumptions import Assumed, Assumption
from amp.graph.nodes import Node
from amp.graph.ops import DOT_PRODUCTS, ELEMENTWISE, INTEGER_PRODUCTS, LOOKUPS, MEANS, SHAPE_READERS, SUMS
from amp.graph.ops.moves import slices
from amp.graph.ops.record import Call
from amp.graph.shapes.dims import Dim, Dims, alternatives, as_symbol, terms_of
from amp.graph.shapes.equations import Equations
from amp.graph.view import View
from amp.model.formats import FLOAT_TYPES

Axis = tuple[str, int]
"""An input, and one of its axes."""

_MIXING = DOT_PRODUCTS | INTEGER_PRODUCTS | SUMS | MEANS
_NONE = frozenset[str]()


def axis_name(name: str, axis: int) -> str:
    return f"{name}[{axis}]"


class Sequences:
    """Sees each node in turn, and says what may be assumed from there on."""

    def __init__(self, view: View, declared: Mapping[str, Dims]) -> None:
        self._view, self.declared = view, declared
        self.axes: dict[str, Axis] = {
            axis_name(name, axis): (name, axis)
            for name, shape in declared.items()
            for axis, size in enumerate(shape)
            if not isinstance(size, int)
        }
        self._has_several = len({name for name, _ in self.axes.values()}) > 1
        self._sources = {name: frozenset([name]) for name in declared}  # the inputs whose contents a value holds
        self._mixed: set[str] = set()  # the values that a layer has made
        self.settled: set[Axis] = set()
        """The axes of which something has been assumed, or refuted."""

    def follow_contents(self, node: Node, shapes: Mapping[str, Dims]) -> None:
        if not self._has_several or node.op in SHAPE_READERS:
            return
        passed_on = (name for lane in node.lanes for name in lane.reads)
        reads = [name for name in (*node.inputs, *passed_on) if name in self._sources]
        if reads:
            self._sources.update(dict.fromkeys(node.outputs, _NONE.union(*map(self._sources.__getitem__, reads))))
            # A matmul of one term, as of positions and frequencies, is no layer.
            is_outer_product = node.op == "MatMul" and shapes.get(node.inputs[0], ())[-1:] == (1,)
            if (node.op in _MIXING and not is_outer_product) or not self._mixed.isdisjoint(reads):
                self._mixed.update(node.outputs)

    def assumed_at(self, call: Call, result: Dims, known: Equations) -> Iterator[Assumption]:
        """The first meeting settles an axis. If a sample has refuted that, nothing else is assumed in its place."""
        if not self._has_several:
            return
        for position, own, other, is_last in self._meetings(call, result):
            own, other = known.resolved(own), known.resolved(other)
            if own == other or own == 1 or other == 1:
                continue
            name = call.node.inputs[position]
            found = self._by_length(name, own, other) or self._by_batch(call, position, own, other, known)
            if not found and is_last:
                found = self._of_caches(call, own, other)
            for assumption in found:
                if assumption in self._view.model.refuted:
                    self.settled.add((assumption.inputs[0], assumption.axes[0]))
                if (assumption.inputs[0], assumption.axes[0]) not in self.settled:
                    yield assumption

    def _meetings(self, call: Call, result: Dims) -> Iterator[tuple[int, Dim, Dim, bool]]:
        """An operand's position, one of its sizes, the size that it has to fit, and whether that is the last axis."""
        op, shapes, values = call.node.op, call.shapes, call.values
        if None in shapes[:2]:
            return
        if op in ELEMENTWISE and len(shapes) > 1:
            for position, other in product(reversed(range(len(shapes))), shapes):
                pairs = zip(reversed(shapes[position] or ()), reversed(other or ()), strict=False)
                yield from ((position, own, size, not back) for back, (own, size) in enumerate(pairs) if own != size)
        elif op == "MatMul" and shapes[0] and len(shapes[1]) > 1:  # the weights of the keys, and the values
            yield from ((0, own, shapes[1][-2], True) for own in sorted(alternatives(shapes[0][-1]), key=str))
        elif op == "Expand" and shapes[0] and values[1] is not None and values[1].size and values[1][-1] is not None:
            yield 0, shapes[0][-1], values[1][-1], True
        elif op == "Slice" and all(value is not None for value in values[1:]):  # a mask is cut to the keys
            for axis, start, end, _ in slices(call.node, values):
                if start == 0 and end is not None and axis in (-1, len(result) - 1) and self._feeds_softmax(call):
                    yield 0, shapes[0][axis], end, True
        elif op in LOOKUPS and len(places := shapes[1][:-1] if op == "GatherND" else shapes[1]) > 1:
            for name in self._unmixed_in(call.node.inputs[0]):  # a mask is read at each key's position
                if len(self.declared[name]) == 2 and self._feeds_softmax(call):
                    yield 0, self.declared[name][1], places[-1], False

    def _by_length(self, name: str, own: Dim, other: Dim) -> list[Assumption]:
        """An input of [batch, length] meets the length of a sequence, or that of a cache and a sequence together."""
        follower, parts = self.axes.get(as_symbol(own).name), self._sum_of_axes(other)
        if not follower or not parts or follower[1] != 1 or follower[0] not in self._unmixed_in(name):
            return []
        if len(self.declared[follower[0]]) != 2 or any(axis == 0 or owner == follower[0] for owner, axis in parts):
            return []
        parts.sort(key=lambda part: -len(self.declared[part[0]]))  # a cache has more axes than the ids
        kind = Assumed.SUM_OF_SIZES if len(parts) > 1 else Assumed.SAME_SIZE
        return [_assumption(kind, follower, *parts), *self._same_batch(follower[0], parts[-1][0])]

    def _by_batch(self, call: Call, position: int, own: Dim, other: Dim, known: Equations) -> list[Assumption]:
        """An input meets one sequence all along its length, which may be fixed, or resized as an image's mask is."""
        follower, leader = self.axes.get(as_symbol(own).name), self.axes.get(as_symbol(other).name)
        if not follower or not leader or follower[1] or leader[1] or call.node.op not in ELEMENTWISE:
            return []
        lengths = self.declared[follower[0]][1:]
        if follower[0] not in self._unmixed_in(call.node.inputs[position]) or set(lengths) <= {1}:
            return []
        batches = {self.declared[name][:1] for name in self._sources.get(call.node.outputs[0], _NONE)}
        dynamic = {known.resolved(size) for batch in batches for size in batch if not isinstance(size, int)}
        others = [shape for shape in call.shapes if shape and other in map(known.resolved, shape)]
        pairs = (pair for shape in others for pair in zip(call.shapes[position][::-1], shape[::-1], strict=False))
        if dynamic != {own, other} or any(size != 1 and met == 1 for size, met in pairs):
            return []
        return self._same_batch(follower[0], leader[0])

    def _of_caches(self, call: Call, own: Dim, other: Dim) -> list[Assumption]:
        """One mask serves the keys and the values of every layer, so their caches have one length."""
        gap = own - other
        axes = [self.axes.get(symbols[0].name) if len(symbols) == 1 else None for symbols, _ in terms_of(gap)]
        caches = [axis for axis in axes if axis and axis[1] and len(self.declared[axis[0]]) > 2]
        if len(caches) != 2 or sorted(factor for _, factor in terms_of(gap)) != [-1, 1]:
            return []
        has_heads = all(len(self.declared[name]) == 4 and axis == 2 for name, axis in caches)
        is_of_keys = self._feeds_softmax(call) or (call.node.op == "MatMul" and has_heads)
        if not is_of_keys or any(name in self._in_scores for name, _ in caches):
            return []
        leader, follower = sorted(caches, key=lambda axis: list(self.declared).index(axis[0]))
        batch = self._same_batch(follower[0], leader[0]) if has_heads else []
        return [_assumption(Assumed.SAME_SIZE, follower, leader), *batch]

    def _same_batch(self, follower: str, leader: str) -> list[Assumption]:
        if isinstance(self.declared[follower][0], int):
            return []
        return [_assumption(Assumed.SAME_SIZE, (follower, 0), (leader, 0))]

    def _unmixed_in(self, name: str) -> list[str]:
        """The inputs of integers or flags, and the masks of [batch, length], that this value holds as they came."""
        sources = _NONE if name in self._mixed else self._sources.get(name, _NONE)
        return [
            source
            for source in sources
            if self._view.elem(source) not in FLOAT_TYPES
            or (len(self.declared[source]) == 2 and source in self._in_scores)
        ]

    def _sum_of_axes(self, dim: Dim) -> list[Axis]:
        """The axes that add up to this size. A number stands for ids of that length, as in a step of one token."""
        parts: list[Axis] = []
        for symbols, factor in terms_of(dim):
            if not symbols and not isinstance(dim, int):
                parts += [(name, 1) for name, shape in self.declared.items() if shape[1:] == (factor,)][:1]
            elif factor == 1 and len(symbols) == 1 and symbols[0].name in self.axes:
                parts.append(self.axes[symbols[0].name])
        return parts if len(parts) == len(terms_of(dim)) else []

    def _feeds_softmax(self, call: Call) -> bool:
        return call.node.outputs[0] in self._in_scores

    @cached_property
    def _in_scores(self) -> set[str]:
        """All that reaches a Softmax with no layer in between."""
        scores = [node.inputs[0] for node in self._view.nodes if node.op == "Softmax"]
        return self._view.upstream(scores, lambda step: step.node.op not in _MIXING)


def _assumption(kind: Assumed, *axes: Axis) -> Assumption:
    return Assumption(kind, tuple(name for name, _ in axes), tuple(axis for _, axis in axes))
