"""The way from a matmul of queries and keys to its Softmax: the scalings, masks and biases in between."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from amp.graph.masks.elements import Elements
from amp.graph.masks.reach import MASKING
from amp.graph.nodes import Node
from amp.graph.ops.record import Call
from amp.graph.patterns.notation import op, value
from amp.graph.patterns.steps import is_read_only_by, made_by, other_input, readers_of, scalar
from amp.graph.shapes.symbolic import symbolic
from amp.graph.types import FP32
from amp.graph.view import View
from amp.model.builder import attribute

MATMULS = ("MatMul", "Einsum")
RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_MOST_STEPS = 8
_SHIFTED = value("scores") - op("ReduceMax", value("scores"))


@dataclass(frozen=True)
class ScoreStep:
    node: Node
    scores: str
    """The input that holds the scores."""
    factor: float = 1.0

    @property
    def is_masking(self) -> bool:
        return self.node.op in ("Add", "Sub", "Where")


@dataclass(frozen=True)
class Scores:
    softmax: Node
    steps: tuple[ScoreStep, ...]
    """In the order in which they run."""
    guard: tuple[Node, ...]
    """The IsNaN and the Where that give zeros for a row of -inf, if there are any."""
    capping: tuple[ScoreStep, ...] = ()
    """If a soft cap comes before the steps: the scalings that lead to its Tanh, and the Tanh."""
    shift: tuple[Node, ...] = ()
    """After the steps, the ReduceMax and the Sub that take each row's largest score off, as Softmax itself does."""

    @property
    def source(self) -> str:
        steps = self.capping or self.steps
        return steps[0].scores if steps else (*self.shift, self.softmax)[0].inputs[0]

    @property
    def weights(self) -> str:
        return (self.guard or (self.softmax,))[-1].outputs[0]


def all_scores(view: View) -> list[Scores]:
    found = []
    for node in view.nodes:
        if node.op == "Softmax" and view.types.get(node.inputs[0]) == FP32:
            rank = len(symbolic(view).shapes.get(node.inputs[0], ()))
            if attribute(node.proto, "axis", -1 if view.model.opset >= 13 else 1) in (-1, rank - 1):
                shift = _shift(view, node.inputs[0], rank)
                steps = _steps_to(view, (*shift, node)[0].inputs[0], _MOST_STEPS)
                scores = Scores(node, tuple(steps), _guard(view, node), shift=shift)
                found.append(replace(scores, capping=_capping(view, scores.source)))
    return found


def scale_factor(view: View, node: Node) -> tuple[str, float] | None:
    """What a node multiplies by a positive number, and the number."""
    if node.op not in ("Mul", "Div"):
        return None
    for scaled, by in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else (node.inputs,):
        stored = view.small_constant(by)
        if stored is None or stored.size != 1 or stored.ndim > max(1, len(symbolic(view).shapes.get(scaled, ()))):
            continue
        number = float(stored.item())
        if 0 < number < math.inf:
            return scaled, number if node.op == "Mul" else 1 / number
    return None


def has_same_matrices(view: View, first: str, second: str) -> bool:
    """Whether two shapes of one tensor differ only in how they group its matrices."""
    shapes = [symbolic(view).shapes.get(name, ()) for name in (first, second)]
    return min(map(len, shapes)) > 2 and shapes[0][-2:] == shapes[1][-2:]


def uniform_value(view: View, name: str) -> float | None:
    """The value of a tensor whose elements are all the same, for every input."""
    cases = view.once(Elements).cases(name)
    return float(cases.values) if cases and not cases.facts else None


def _steps_to(view: View, name: str, most: int) -> list[ScoreStep]:
    node = view.producer.get(name)
    if node is None or not most:
        return []
    ways = [[*_steps_to(view, step.scores, most - 1), step] for step in _possible_steps(view, node)]
    for maker in (*MATMULS, "Tanh"):  # a relative position bias is often an Einsum too
        for way in ways:
            if len(ways) == 1 or made_by(view, way[0].scores, maker):
                return way
    for way in ways:  # of two terms, the scores are the one that is no mask
        if view.once(Elements).cases(other_input(node, way[-1].scores)):
            return way
    return []


def _possible_steps(view: View, node: Node) -> Iterator[ScoreStep]:
    scaling = scale_factor(view, node)
    if scaling:
        yield ScoreStep(node, *scaling)
    elif node.op == "Add" and node.inputs[0] != node.inputs[1]:
        yield from (ScoreStep(node, name) for name in node.inputs)
    elif node.op == "Sub" and node.inputs[0] != node.inputs[1]:
        yield ScoreStep(node, node.inputs[0])
    elif node.op in RESHAPES:
        source = node.inputs[0]  # a decomposed Einsum passes through other shapes on the way
        while not has_same_matrices(view, source, node.outputs[0]) and (earlier := made_by(view, source, *RESHAPES)):
            source = earlier.inputs[0]
        if has_same_matrices(view, source, node.outputs[0]):
            yield ScoreStep(node, source)
    elif node.op in ("Where", "Max") and len(node.inputs) == (3 if node.op == "Where" else 2):
        for scores, other in (node.inputs[-2:], node.inputs[:-3:-1]):
            if (uniform_value(view, other) or 0) <= MASKING:
                yield ScoreStep(node, scores)
                return


def _shift(view: View, name: str, rank: int) -> tuple[Node, ...]:
    for _, (largest, difference) in _SHIFTED.bindings(view, name):
        axes = Call(largest, (), [symbolic(view).numbers(read) for read in largest.inputs]).setting(1, "axes")
        if axes in ([-1], [rank - 1]) and attribute(largest.proto, "keepdims", 1):
            return largest, difference
    return ()


def _capping(view: View, name: str) -> tuple[ScoreStep, ...]:
    tanh = made_by(view, name, "Tanh")
    if tanh is None:
        return ()
    steps = _steps_to(view, tanh.inputs[0], _MOST_STEPS)
    return (
        ()
        if any(step.is_masking or step.node.op == "Max" for step in steps)
        else (*steps, ScoreStep(tanh, tanh.inputs[0]))
    )


def _guard(view: View, softmax: Node) -> tuple[Node, ...]:
    weights = softmax.outputs[0]
    for where in readers_of(view, weights):
        test = made_by(view, where.inputs[0], "IsNaN") if where.op == "Where" else None
        if test is None or (test.inputs[0], where.inputs[2]) != (weights, weights):
            continue
        if scalar(view, where.inputs[1]) == 0 and is_read_only_by(view, weights, (test, where)):
            return test, where
    return ()
