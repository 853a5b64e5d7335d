"""Following one element of a mask, at a symbolic index, back through the ops that make it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from amp.graph.masks.cases import Cases, Element, NotNegative, combined
from amp.graph.masks.flags import flag_inputs
from amp.graph.nodes import Node
from amp.graph.ops import FORMULAS, LOOKUPS, VIEWS
from amp.graph.ops.moves import slices
from amp.graph.patterns.steps import made_by
from amp.graph.shapes.dims import Dim, Dims, is_never_negative, is_never_stretched, origins, product, symbol
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model.builder import attribute
from amp.model.formats import FLOAT_TYPES, INTEGERS

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Where", "And", "Or", "Not")
# What is at least 0 where a comparison of two integers holds.
_MARGINS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Less": lambda left, right: right - left - 1,
    "LessOrEqual": lambda left, right: right - left,
    "Greater": lambda left, right: left - right - 1,
    "GreaterOrEqual": lambda left, right: left - right,
}
_COPY_THE_FIRST = VIEWS | LOOKUPS | {"Expand", "Slice", "Transpose", "Tile", "Split"}
_DEEPEST = 60
_MOST_LEVELS = 4
_LARGEST_STORED = 1 << 26  # bytes

Index = Dims | None


def position(name: str) -> Dim:
    """A place along an axis."""
    return symbol(f"@{name}")


def aligned(index: Index, shape: Dims | None) -> Index:
    """Where broadcasting reads a tensor of this shape."""
    if index is None or shape is None or len(shape) > len(index):
        return None
    return tuple(0 if size == 1 else place for size, place in zip(shape, index[len(index) - len(shape) :], strict=True))


class Elements:
    def __init__(self, view: View) -> None:
        self._view, self._known = view, symbolic(view)
        self._found: dict[tuple[str, Index], Cases | None] = {}
        self._stored = cache(self._read_stored)
        self._depth = 0

    def cases(self, name: str, index: Index = None, within: Dims | None = None) -> Cases | None:
        """The element that broadcasting to the shape `within` reads for this index.

        None unless it has only a few possible values.
        """
        unsure = self._unsure_places(name, index, within)
        index = aligned(index, self._known.shapes.get(name))
        if (name, index) not in self._found and self._depth < _DEEPEST:
            self._depth += 1
            self._found[name, index] = self._followed(name, index) or self._unfollowed(name, index)
            self._depth -= 1
        found = self._found.get((name, index))
        if found and any(isinstance(fact, NotNegative) and unsure & origins(fact.amount) for fact in found.facts):
            return Cases.of(Element(name, index, found.levels))
        return found

    def _operands(self, node: Node, index: Index) -> list[Cases | None]:
        return [self.cases(read, index, self._known.shapes.get(node.outputs[0])) for read in node.inputs]

    def _unsure_places(self, name: str, index: Index, within: Dims | None) -> frozenset[str]:
        """The positions along axes that may turn out to be 1 and be stretched, where they would not count on."""
        axes = zip(*(reversed(dims or ()) for dims in (index, self._known.shapes.get(name), within)), strict=False)
        return origins(*(place for place, size, result in axes if not is_never_stretched(size, result)))

    def _followed(self, name: str, index: Index) -> Cases | None:
        view, node = self._view, self._view.producer.get(name)
        if name in view.constants:
            return self._constant(name, index)
        if node is None:
            return None
        if node.op == "ConstantOfShape":
            value = attribute(node.proto, "value")
            return Cases.always(0 if value is None else numpy_helper.to_array(value).item())
        if node.op in _MARGINS or node.op == "Equal":
            return self._compared(node, index)
        if node.op == "Trilu":
            return self._triangle(node, index)
        if node.op == "Cast":
            return self._cast(node, index)
        if node.op in _ARITHMETIC and (node.op != "Div" or view.elem(name) in FLOAT_TYPES):
            return combined(FORMULAS[node.op], self._operands(node, index))
        if node.op == "Expand" and index is not None:
            return self.cases(node.inputs[0], index, self._known.shapes.get(name))
        source = self._moved(node, index) or self._read_in_order(node, index)
        return source and self.cases(*source)

    def _unfollowed(self, name: str, index: Index) -> Cases | None:
        """The element as a fact of its own."""
        elem, node = self._view.elem(name), self._view.producer.get(name)
        if elem == TensorProto.BOOL:
            return Cases.of(Element(name, index, (0.0, 1.0)))
        if node is None:
            return Cases.of(Element(name, index, (0.0, 1.0))) if name in flag_inputs(self._view) else None
        levels: set[float] = set()
        for read in _copied(node):
            cases = self.cases(read)
            if cases is None:
                return None
            levels.update(cases.levels)
        if not 0 < len(levels) <= _MOST_LEVELS:
            return None
        return Cases.of(Element(name, index, tuple(sorted(levels))))

    def _cast(self, node: Node, index: Index) -> Cases | None:
        source, to = self.cases(node.inputs[0], index), attribute(node.proto, "to")
        if to == TensorProto.BOOL:
            return combined(lambda values: values != 0, [source])
        if to in (TensorProto.FLOAT, TensorProto.DOUBLE):
            return source
        return source if source and set(source.levels) <= {0, 1} else None

    def _compared(self, node: Node, index: Index) -> Cases | None:
        left, right = self._integers(node, index, _DEEPEST)
        if node.op in _MARGINS and left is not None and right is not None:
            return Cases.of(NotNegative(_MARGINS[node.op](left, right)))
        return combined(FORMULAS[node.op], self._operands(node, index))

    def _triangle(self, node: Node, index: Index) -> Cases | None:
        offset = self._integer(node.inputs[1], (), _DEEPEST) if any(node.inputs[1:]) else 0
        if index is None or offset is None:
            return None
        above = index[-1] - index[-2] - offset
        inside = Cases.of(NotNegative(above if attribute(node.proto, "upper", 1) else -above))
        return combined(np.where, [inside, self.cases(node.inputs[0], index), Cases.always(0)])

    def _constant(self, name: str, index: Index) -> Cases | None:
        levels, triangle = self._stored(name)
        if triangle and index:
            lower = Cases.of(NotNegative(index[-2] - index[-1]))
            return combined(np.where, [lower, *map(Cases.always, triangle)])
        return Cases.of(Element(name, index, levels)) if levels else None

    def _read_stored(self, name: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Its values, if they are few; and the value up to the diagonal and above it, if it is a triangle."""
        tensor = self._view.constants[name]
        if tensor.data_type == TensorProto.STRING or len(self._view.model.blob(tensor) or ()) > _LARGEST_STORED:
            return (), ()
        with np.errstate(over="ignore"):
            array = self._view.model.array(tensor).astype(np.float32)
        if np.isnan(array).any() or len(np.unique(array.flat[:4096])) > _MOST_LEVELS:
            return (), ()
        levels = tuple(np.unique(array).tolist())
        if len(levels) == 2 and array.ndim > 1:
            lower, upper = array.flat[0], array.flat[array.shape[-1] - 1]
            if (array == np.where(np.tri(*array.shape[-2:], dtype=np.bool_), lower, upper)).all():
                return levels, (float(lower), float(upper))
        return levels if len(levels) <= _MOST_LEVELS else (), ()

    def _integer(self, name: str, index: Index, depth: int) -> Dim | None:
        """The element as a sum of positions and sizes."""
        value, node = self._known.value(name), self._view.producer.get(name)
        if value is not None and value.size == 1 and value.item() is not None:
            return value.item()  # type: ignore[no-any-return]
        index = aligned(index, self._known.shapes.get(name))
        if node is None or index is None or not depth or self._view.elem(name) not in INTEGERS:
            return None
        if node.op in ("Range", "Add", "Sub", "Mul"):
            operands = self._integers(node, index, depth // 2)
            if operands[0] is None or operands[-1] is None:
                return None
            if node.op == "Range":
                return operands[0] + index[0] * operands[-1]
            return FORMULAS[node.op](operands[0], operands[-1], dtype=object)  # type: ignore[no-any-return]
        if node.op == "Expand":
            return self._integers(node, index, depth - 1)[0]
        source = self._moved(node, index)
        return None if source is None else self._integer(*source, depth - 1)

    def _integers(self, node: Node, index: Index, depth: int) -> list[Dim | None]:
        """The operands of a node that broadcasts them."""
        within = self._known.shapes.get(node.outputs[0])
        amounts = []
        for read in node.inputs:
            amount = self._integer(read, index, depth)
            amounts.append(None if self._unsure_places(read, index, within) & origins(amount or 0) else amount)
        return amounts

    def _moved(self, node: Node, index: Index) -> tuple[str, Dims] | None:
        """The tensor from which a node that only moves elements takes this one, and the place there."""
        shapes, source = self._known.shapes, next(iter(node.inputs), "")
        if index is None or source not in shapes or node.outputs[0] not in shapes:
            return None
        if node.op == "Transpose":
            order = attribute(node.proto, "perm") or list(reversed(range(len(index))))
            return source, tuple(index[order.index(axis)] for axis in range(len(index)))
        if node.op == "Slice":
            places = self._before_slice(node, index)
            return None if places is None else (source, places)
        if node.op == "Concat" and isinstance(index[-1], int) and shapes[node.outputs[0]][-1] == len(node.inputs):
            is_stack = all(shapes.get(read, (0,))[-1] == 1 for read in node.inputs)  # as the parts of an index are
            return (node.inputs[index[-1]], (*index[:-1], 0)) if is_stack else None
        return self._before_views(source, index, shapes[node.outputs[0]]) if node.op in VIEWS else None

    def _before_views(self, name: str, index: Dims, shape: Dims) -> tuple[str, Dims] | None:
        """The value, or what it is a view of, that has the axes of `shape` apart from those of size 1."""
        while _without_ones(self._known.shapes.get(name, ())) != _without_ones(shape) or name not in self._known.shapes:
            maker = made_by(self._view, name, *VIEWS)
            if maker is None:
                return None
            name = maker.inputs[0]
        places = iter(place for place, size in zip(index, shape, strict=True) if size != 1)
        return name, tuple(0 if size == 1 else next(places) for size in self._known.shapes[name])

    def _read_in_order(self, node: Node, index: Index) -> tuple[str, Dims] | None:
        """As `_moved`, where indices name every element in its order: `mask[rows, columns]`, and `mask[:] = new`."""
        shapes = self._known.shapes
        if node.op not in ("Gather", "GatherND", "ScatterND") or index is None or not shapes.keys() >= {*node.inputs}:
            return None
        (data, indices, *updates), shape = node.inputs, shapes[node.outputs[0]]
        if any(attribute(node.proto, name) not in (None, 0, b"none") for name in ("axis", "batch_dims", "reduction")):
            return None
        if node.op == "Gather":
            places = [self._integer(indices, index[: len(shapes[indices])], _DEEPEST)]
        elif shapes[indices] == (*shape, len(shapes[data])):
            places = [self._integer(indices, (*index, axis), _DEEPEST) for axis in range(len(shapes[data]))]
        else:
            return None
        if None in places or product(shapes[data][len(places) :]) != 1:
            return None
        in_order = _offset(places, shapes[data]) == _offset(index, shape)
        return self._before_views(updates[0] if updates else data, index, shape) if in_order else None

    def _before_slice(self, node: Node, index: Dims) -> Index:
        values = [self._known.value(read) for read in node.inputs]
        if any(read and value is None for read, value in zip(node.inputs[1:], values[1:], strict=True)):
            return None
        places = list(index)
        for axis, start, _, step in slices(node, values):
            if step != 1 or start is None or axis is None or not is_never_negative(start):
                return None
            places[axis] += start
        return tuple(places)


def _without_ones(shape: Dims) -> list[Dim]:
    return [size for size in shape if size != 1]


def _offset(index: Sequence[Any], shape: Dims) -> Dim:
    """How many elements come before this one."""
    return sum(place * product(shape[axis + 1 :]) for axis, place in enumerate(index) if shape[axis] != 1)


def _copied(node: Node) -> Sequence[str]:
    """The inputs among whose elements are all of the result's."""
    if node.op in _COPY_THE_FIRST:
        return node.inputs[:1]
    if node.op == "ScatterND" and attribute(node.proto, "reduction", b"none") == b"none":
        return node.inputs[::2]
    return {"Concat": node.inputs, "Where": node.inputs[1:]}.get(node.op, ())
