"""How much larger each tensor may get when dynamic axes are longer than in the samples.

A sum grows with its number of terms, at worst in proportion. That factor is carried forward: a product
multiplies its operands' factors, a quotient divides them, and a norm or a squashing function ends them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from amp.errors import InputError, unknown
from amp.graph.nodes import Node, Scope
from amp.graph.ops import ATTENTIONS, BOUNDED, MEANS, MOVES, RECURRENT, SUMS
from amp.graph.ops.products import MATRIX_PRODUCTS, Place, summed_axes
from amp.graph.ops.record import Call
from amp.graph.patterns.steps import made_by, scalar
from amp.graph.shapes.dims import Dim, as_symbol, evaluated, origins
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.graph.work.costs import Measures, Range
from amp.model.builder import attribute

USUAL_LIMIT = 4096
"""The length that an axis is taken to reach, unless the user states its largest, or a longer one for another axis."""

Shapes = Mapping[str, tuple[int, ...]]

_SCATTERS = frozenset({"ScatterElements", "ScatterND"})
ACCUMULATIONS = SUMS | _SCATTERS | {"CumSum", "Loop", "Scan"}
"""Beside matmuls, the ops whose results may grow with an axis."""

_ENDS = BOUNDED | RECURRENT | {"Log", "LogSoftmax", "ArgMax", "ArgMin", "Shape"}
_KEEP_WEIGHTS = MOVES | {"Cast", "Mul", "Dropout"}
_POWERS = {"Sqrt": 0.5, "Reciprocal": -1.0, "ReduceSumSquare": 2.0}
_EXTREME = 1e30  # no factor goes beyond this, either way, so that none overflows


def check_max_shapes(view: View, max_shapes: Shapes) -> None:
    inputs = [value.name for value in view.root.graph.input]
    for name, largest in max_shapes.items():
        if name not in inputs:
            raise unknown("input", name, inputs, where="--max-shape")
        declared = view.shapes.get(name, largest)
        sizes = zip(declared, largest, strict=False)
        if len(declared) != len(largest) or any(fixed not in (None, size) for fixed, size in sizes):
            spelt = "x".join("?" if size is None else str(size) for size in declared)
            raise InputError(f"--max-shape: {name!r} has the shape {spelt}, not {'x'.join(map(str, largest))}")


class Growth:
    def __init__(self, view: View, measures: Measures, max_shapes: Shapes) -> None:
        self._view, self._measures = view, measures
        self._factors: dict[str, float] = {}
        self._totals: dict[str, float] = {}
        self._weights: set[str] = set()  # they add up to 1 along a dynamic axis, however long that is
        self.axes: set[str] = set()
        """The inputs' axes with which something grows."""
        self._sampled: dict[str, int] = {}
        self._stated: dict[str, int] = {}
        self.limits: dict[str, int] = {}
        """For each dynamic axis of the inputs, the length that the factors are for."""
        if any(None in view.shapes.get(name, ()) for name in measures.input_shapes):
            self._symbolic = symbolic(view)
            self._sampled = self._symbolic.lengths(measures.input_shapes)
            self._stated = self._symbolic.lengths(max_shapes)
            unstated = max([USUAL_LIMIT, *self._stated.values()])
            for axis, length in self._sampled.items():
                self.limits[axis] = max(length, self._stated.get(axis, max(unstated, 2 * length)))
            self._scope(view.root)

    @property
    def is_open_ended(self) -> bool:
        """Whether something grows with an axis whose largest length the user has not stated."""
        return not self.axes <= self._stated.keys()

    def factor(self, name: str) -> float:
        return max(1.0, self._factors.get(name, 1.0))

    def factor_inside(self, name: str) -> float:
        """For what the op that makes this value holds inside, such as the sum behind a mean."""
        return max(1.0, self._totals.get(name, 1.0))

    def spelt(self, axis: str) -> str:
        """Exporters give axes names such as "s20", so the user is told where the axis is."""
        for name in self._measures.input_shapes:
            for position, dim in enumerate(self._symbolic.shapes.get(name, ())):
                if as_symbol(dim).name == axis:
                    return f"axis {position} of {name!r}"
        return axis

    def _scope(self, scope: Scope) -> None:
        for node in scope.nodes:
            if node.bodies:
                self._control_flow(node)
            elif node.inputs and any(node.outputs):
                factor = min(max(self._result(node), 1 / _EXTREME), _EXTREME)
                self._factors.update(dict.fromkeys(filter(None, node.outputs), factor))
                self._note_weights(node)

    def _control_flow(self, node: Node) -> None:
        for lane in node.lanes:
            factor = self._largest(lane.reads)
            step = made_by(self._view, lane.reads[-1], "Add", "Sub", "Sum") if lane.ports and lane.exits else None
            if step and lane.writes[-1] in step.inputs:  # it adds up over the steps
                factor *= self._stretch(self._steps(node))
            self._factors.update(dict.fromkeys(lane.writes, factor))
        for body in node.bodies:
            self._scope(body)
        for lane in node.lanes:
            self._factors.update(dict.fromkeys(lane.writes, self._largest(lane.reads)))

    def _steps(self, node: Node) -> Dim | None:
        if node.op == "Scan":
            return self._dim(node.inputs[-1], attribute(node.proto, "scan_input_axes", [0])[-1])
        count = self._symbolic.value(node.inputs[0])
        return None if count is None or count.size != 1 else count.item()

    def _result(self, node: Node) -> float:
        view, op, result = self._view, node.op, node.outputs[0]
        factors = [self._factors.get(name, 1.0) for name in node.inputs]
        if op in _ENDS or (op == "Clip" and all((*node.inputs, "", "")[1:3])):
            return 1.0
        if op in ("Cast", "ReduceProd", "Size", "Range") and (lengths := self._lengths_in(node)):
            return math.prod(map(self._stretch, lengths))
        if op in MEANS and op != "AveragePool":  # whose window is fixed
            self._totals[result] = factors[0] * self._more_terms(node)
        if op in MATRIX_PRODUCTS:
            return math.prod(factors if op == "Einsum" else factors[:2]) * self._more_terms(node)
        if op in SUMS or op == "CumSum":
            terms = self._more_terms(node)
            return float(factors[0] ** _POWERS.get(op, 1.0) * (math.sqrt(terms) if op == "ReduceL2" else terms))
        if op in _SCATTERS and attribute(node.proto, "reduction") == b"add":
            return max(factors[0], factors[2] * self._more_scattered(node))
        if op in ("Mul", "Div"):
            return factors[0] * factors[1] if op == "Mul" else factors[0] / factors[1]
        if op in _POWERS or op == "Pow":
            power = _POWERS.get(op) or scalar(view, node.inputs[1]) or 1.0
            return float(factors[0] ** min(max(power, -4), 4))
        if op in ("Cast", "CastLike", "com.microsoft.Attention"):
            return factors[0]
        if op in ATTENTIONS:  # a weighted mean of the values
            return self._largest(node.inputs[2:3])
        # Indices, shapes and conditions have another type than the result, and do not add to its size.
        data = [name for name in node.inputs if view.elem(name) == view.elem(result)]
        return self._largest([name for name in data if name not in view.constants] if op in MOVES else data)

    def _largest(self, names: Sequence[str]) -> float:
        return max((self._factors.get(name, 1.0) for name in names), default=1.0)

    def _lengths_in(self, node: Node) -> list[Dim]:
        """The sizes whose product the node turns into a value, if it does."""
        if node.op == "Size":
            return list(self._symbolic.shapes.get(node.inputs[0], ()))
        value = self._symbolic.value(node.inputs[1 if node.op == "Range" else 0])
        if value is None or (value.size > 1 and node.op != "ReduceProd"):
            return []
        return [dim for dim in value.flat if dim is not None]

    def _note_weights(self, node: Node) -> None:
        if node.op == "Softmax":
            axis = attribute(node.proto, "axis", -1)
            if not isinstance(self._dim(node.inputs[0], axis), int):
                self._weights.add(node.outputs[0])
        elif node.op in _KEEP_WEIGHTS and not self._weights.isdisjoint(node.inputs):
            self._weights.update(filter(None, node.outputs))

    def _more_terms(self, node: Node) -> float:
        """How many times more terms a sum has at the limits than in the samples."""
        if not self._weights.isdisjoint(node.inputs) or self._only_selects(node):
            return 1.0
        dims = [dim for dim in self._summed_dims(node) if not isinstance(dim, int)]
        terms = self._count_terms(node)
        if node.op in MATRIX_PRODUCTS and None in dims and terms not in self._sampled.values():
            return 1.0  # nothing suggests that this axis is dynamic
        factor = math.prod(map(self._stretch, dims))
        # A sum over frames is far shorter than the audio that they come from.
        is_open_ended = any(self._longest_origin(dim) not in self._stated for dim in dims)
        return max(factor, USUAL_LIMIT / terms) if is_open_ended and terms else factor

    def _more_scattered(self, node: Node) -> float:
        """At worst, all updates go to one place, as a graph's edges may. What NonZero finds has no place twice."""
        view, ranges, (_, places, updates) = self._view, self._measures.ranges, node.inputs
        sources = view.upstream([places], lambda step: step.node.op in MOVES and step.source == step.node.inputs[0])
        dim = self._dim(updates, attribute(node.proto, "axis", 0))
        if isinstance(dim, int) or any(made_by(view, name, "NonZero") for name in sources):
            return 1.0
        stretch, total = self._stretch(dim), ranges.get(node.outputs[0])
        terms = evaluated(dim, self.limits) if dim is not None else None
        if not (terms and total and total.largest and updates in ranges):
            return stretch
        return terms * ranges[updates].largest / total.largest

    def _only_selects(self, node: Node) -> bool:
        """Whether a product with zeros and ones picks single terms, as an alignment of tokens to frames does."""
        ranges, operands = self._measures.ranges, node.inputs[:2]
        if node.op not in MATRIX_PRODUCTS or self._count_terms(node) == 1:
            return False
        if len(operands) < 2 or not all(name in ranges for name in (*operands, node.outputs[0])):
            return False
        for picks, data in (operands, operands[::-1]):
            if ranges[picks] == Range(0, 1) and ranges[node.outputs[0]].largest <= ranges[data].largest:
                return True
        return False

    def _summed_dims(self, node: Node) -> list[Dim | None]:
        data = node.inputs[0]
        if node.op in MATRIX_PRODUCTS:
            return [self._best_known(places) for places in summed_axes(node)]
        rank = len(self._symbolic.likely(data) or ())
        if node.op == "GlobalAveragePool":
            return [self._dim(data, axis) for axis in range(2, rank or 3)]
        values = [self._symbolic.numbers(name) for name in node.inputs]
        if node.op == "CumSum":
            return [None if values[1] is None else self._dim(data, int(values[1].item()))]
        is_known = not any(node.inputs[1:]) or values[1] is not None
        axes = (is_known and Call(node, (), values).setting(1, "axes")) or range(rank or 1)
        return [self._dim(data, axis) for axis in axes]

    def _best_known(self, places: list[Place]) -> Dim | None:
        dims = [self._dim(name, axis) for name, axis in places]
        return min(dims, key=lambda dim: (dim is None, not isinstance(dim, int)))

    def _count_terms(self, node: Node) -> int:
        """In the samples; 0 if that is not known."""
        sizes, data = self._measures.sizes, node.inputs[0]
        if node.op in MATRIX_PRODUCTS:
            return self._measures.last_axes.get(data, 0) if node.op == "MatMul" else 0
        return 0 if node.op == "CumSum" else sizes.get(data, 0) // (sizes.get(node.outputs[0]) or 1)

    def _dim(self, name: str, axis: int) -> Dim | None:
        shape = self._symbolic.likely(name)
        return shape[max(axis, -len(shape))] if shape and axis < len(shape) else None

    def _stretch(self, dim: Dim | None) -> float:
        """A size that does not follow exactly from the inputs' axes is taken to go with the longest of them."""
        if dim is not None and (sampled := evaluated(dim, self._sampled)):
            self.axes |= origins(dim)
            return max(1.0, (evaluated(dim, self.limits) or 0) / sampled)
        axis = self._longest_origin(dim)
        if axis is None:
            return 1.0
        self.axes.add(axis)
        return self.limits[axis] / self._sampled[axis]

    def _longest_origin(self, dim: Dim | None) -> str | None:
        axes = self._sampled.keys() if dim is None else origins(dim) & self._sampled.keys()
        return max(sorted(axes), key=self._sampled.__getitem__, default=None)
