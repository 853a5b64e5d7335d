"""Norms that the usual formula does not fit, as Keras and Flax spell them, recognised by what they compute.

The nodes that follow from one tensor by arithmetic and by reductions of its last axis are a function of one row. That
function is held against a layer norm and an RMS norm, on rows of very different sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np

from amp.graph.nodes import Node
from amp.graph.ops import FORMULAS, VIEWS
from amp.graph.ops.record import Call
from amp.graph.patterns.norms import Norm
from amp.graph.patterns.steps import readers_of
from amp.graph.shapes.symbolic import symbolic
from amp.graph.types import FP32
from amp.graph.view import View
from amp.model.formats import Array

REDUCTIONS: dict[str, Callable[..., Array]] = {"ReduceMean": np.mean, "GlobalAveragePool": np.mean, "ReduceSum": np.sum}
_FORMULAS = {op: FORMULAS[op] for op in ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Reciprocal", "Max")}
_FORMULAS |= {"Relu": lambda x: np.maximum(x, 0), "Clip": np.maximum}


def norm_around(view: View, reduction: Node) -> Norm | None:
    """The longest norm whose first statistic this is."""
    source, maker = reduction.inputs[0], view.producer.get(reduction.inputs[0])
    if maker and (maker.op == "Pow" or (maker.op == "Mul" and maker.inputs[0] == maker.inputs[1])):
        source = maker.inputs[0]
    shape = symbolic(view).shapes.get(source)
    if not shape or not isinstance(shape[-1], int) or shape[-1] < 2 or view.types.get(source) != FP32:
        return None
    sizes = 10.0 ** np.arange(-8, 9)[:, None]
    rows = _Rows(view, source, sizes * (np.random.default_rng(0).standard_normal((len(sizes), shape[-1])) + 0.5))
    return next((norm for result in reversed(rows.values) for norm in rows.norms_that_give(result)), None)


class _Rows:
    """What the nodes after the source make of some rows: either whole rows, or one number for each."""

    def __init__(self, view: View, source: str, rows: Array) -> None:
        self._view, self._shapes, self._source = view, symbolic(view).shapes, source
        self._shape = self._shapes[source]
        self.values: dict[str, Array] = {source: rows}
        reached = [source]
        for name in reached:
            for node in readers_of(view, name) if len(reached) < 40 else ():  # no spelling of a norm is longer
                if node.outputs[0] not in self.values and (value := self._evaluated(node)) is not None:
                    self.values[node.outputs[0]] = value
                    reached.append(node.outputs[0])

    def norms_that_give(self, result: str) -> Iterator[Norm]:
        view, rows, wanted = self._view, self.values[self._source], self.values[result]
        between = view.upstream([result], lambda step: step.result != self._source and step.source in self.values)
        nodes = tuple(view.producer[name] for name in self.values if name in between and name != self._source)
        if self._shapes[result] != self._shape or not any(node.op in REDUCTIONS for node in nodes):
            return
        stored = {name: value for node in nodes for name in node.inputs if (value := self._stored(name)) is not None}
        vectors = [None, *(name for name, value in stored.items() if value.size > 1)]
        epsilons = [0.0, *(value.item() for value in stored.values() if value.size == 1 and 0 < value.item() < 1)]
        for centred, epsilon, gamma, beta in product((True, False), epsilons, vectors, vectors):
            deviations = rows - centred * rows.mean(axis=1, keepdims=True)
            normed = deviations / np.sqrt(np.mean(deviations**2, axis=1, keepdims=True) + epsilon)
            normed = normed * (stored[gamma] if gamma else 1) + (stored[beta] if beta else 0)
            if (centred or not beta) and np.allclose(wanted, normed, rtol=1e-5, atol=1e-6 * np.abs(normed).max()):
                yield Norm(self._source, nodes, centred, epsilon, True, gamma, beta)

    def _evaluated(self, node: Node) -> Array | None:
        shape, first = self._shapes.get(node.outputs[0]), self.values.get(node.inputs[0])
        if (
            shape not in (self._shape, self._shape[:-1], (*self._shape[:-1], 1))
            or self._view.types.get(node.outputs[0]) != FP32
        ):
            return None
        if first is not None and node.op in REDUCTIONS:
            return REDUCTIONS[node.op](first, axis=1, keepdims=True) if self._reduces_rows(node) else None
        if first is not None and node.op in VIEWS:
            return first
        # Without its last axis, a statistic would be broadcast along the wrong one.
        ranks = {len(self._shapes[name]) for name in (*node.inputs, *node.outputs) if name in self.values}
        if ranks != {len(shape)}:
            return None
        if first is not None and node.op == "Expand":
            return first * np.ones(int(self._shape[-1])) if shape == self._shape else first  # type: ignore[arg-type]
        operands: list[Any] = [self.values[name] if name in self.values else self._stored(name) for name in node.inputs]
        if node.op not in _FORMULAS or any(operand is None for operand in operands) or node.proto.attribute:
            return None
        if len(shape) < len(self._shape) and any(operand.shape[-1] > 1 for operand in operands):
            return None
        with np.errstate(all="ignore"):
            return _FORMULAS[node.op](*operands) if node.op != "Clip" or len(operands) == 2 else None

    def _reduces_rows(self, node: Node) -> bool:
        if self._shapes[node.inputs[0]] != self._shape:
            return False
        if node.op == "GlobalAveragePool":
            return len(self._shape) == 3
        axes = [symbolic(self._view).numbers(name) for name in node.inputs]
        is_known = len(axes) == 1 or axes[1] is not None
        return is_known and Call(node, (), axes).setting(1, "axes") in ([-1], [len(self._shape) - 1])

    def _stored(self, name: str) -> Array | None:
        """A number, or one for each element of a row."""
        tensor = self._view.constants.get(name)
        if tensor is None or self._view.types[name] != FP32 or any(size != 1 for size in tensor.dims[:-1]):
            return None
        return self._view.model.array(tensor).astype(np.float64).reshape(-1)
