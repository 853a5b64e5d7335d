"""The smallest magnitudes that matter: a logarithm or a divisor makes as much of small values as of large ones."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from amp.graph.nodes import Node
from amp.graph.ops import MEANS, MOVES, POLES, SCALABLE, SUMS
from amp.graph.patterns.steps import scalar
from amp.graph.sites import Sites
from amp.graph.view import View
from amp.graph.work.costs import Measures
from amp.model.builder import attribute
from amp.plan.constants import Constants

_NO_FLOOR = 16 * float(np.finfo(np.float32).smallest_normal)  # the original itself holds little below this
_GUARDS = ("Add", "Max", "Clip")
_KEEP_SCALE = MOVES | MEANS | (SUMS - {"ReduceSumSquare"}) | {*_GUARDS, "Sum", "Mean", "Min", "Abs", "Relu"}
_KEEP_SCALE |= {"Cast", "CastLike", "Dropout", "CumSum", "ReduceMax", "ReduceMin", "MaxPool"}


class Floor(NamedTuple):
    least: float
    reader: Node
    """The Log or the division that needs it."""


def find_floors(sites: Sites, measures: Measures, constants: Constants) -> dict[str, Floor]:
    """Before a Log, all counts down to the constant that guards it: an input may be any amount quieter than
    the samples. A divisor counts down to the least that the samples gave.

    A floor is handed back through sums, products and powers for as long as the values are never negative.
    """
    view, floors = sites.view, dict[str, Floor]()

    def lowest(name: str) -> float:
        return measures.ranges[name].lowest if name in measures.ranges else -1.0

    def largest(name: str) -> float:
        if name in constants.extents:
            return constants.extents[name].largest
        return measures.ranges[name].largest if name in measures.ranges else 0.0

    def lower(name: str, least: float, reader: Node) -> None:
        if lowest(name) >= 0 and (name not in floors or least < floors[name].least):
            floors[name] = Floor(max(least, _NO_FLOOR), reader)

    for node in reversed(view.nodes):
        if node.op == "Log":
            lower(node.inputs[0], 0.0, node)
        elif node.op in ("Div", "Reciprocal") and lowest(divisor := node.inputs[POLES[node.op]]) > 0:
            lower(divisor, lowest(divisor), node)
        if not node.outputs or node.outputs[0] not in floors:
            continue
        least, reader = floors[node.outputs[0]]
        if node.op in _GUARDS:
            terms = node.inputs[1:2] if node.op == "Clip" else node.inputs
            least = max(least, attribute(node.proto, "min", 0.0), *(scalar(view, name) or 0.0 for name in terms))
            floors[node.outputs[0]] = Floor(least, reader)
        if node.op in _KEEP_SCALE:
            for name in node.inputs:
                lower(name, least, reader)
        elif power := _power(view, node):
            lower(node.inputs[0], min(least, 1.0) ** (1 / power), reader)
        elif node.op == "Div":
            lower(node.inputs[0], least * max(lowest(node.inputs[1]), scalar(view, node.inputs[1]) or 0.0), reader)
        elif (node.op in SCALABLE or node.op in ("Mul", "Einsum")) and len(set(node.inputs[:2])) == 2:
            for name, other in (node.inputs[:2], node.inputs[1::-1]):
                lower(name, least / (largest(other) or 1.0), reader)
    return floors


def _power(view: View, node: Node) -> float:
    """The positive power to which the node raises its first input; 0 if it does no such thing."""
    if node.op == "Pow":
        return max(scalar(view, node.inputs[1]) or 0.0, 0.0)
    if node.op == "ReduceSumSquare" or (node.op == "Mul" and node.inputs[0] == node.inputs[1]):
        return 2.0
    return 0.5 if node.op == "Sqrt" else 0.0
