"""GELU in both variants, with the bias before it, and SiLU.

They are recognised by what they compute, so any spelling serves: a group of elementwise nodes is a function of
one number, and is held against each known curve over the whole range of that number.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from amp.graph.nodes import Node
from amp.graph.ops import FORMULAS
from amp.graph.patterns.activations import Activation, find_activations
from amp.graph.patterns.steps import made_by, other_input, scalar
from amp.graph.types import FP32
from amp.graph.view import View
from amp.model.builder import attribute
from amp.model.formats import Array
from amp.prepare.fusions.biases import split_bias
from amp.prepare.match import Kind, Lowering, Match
from amp.prepare.record import LoweringId

_GRID = np.concatenate([np.linspace(-6, 6, 49), [-1e4, -100, -20, 1e-3, 20, 100, 1e4]])
_CLOSE = 1e-5  # exporters round the constants; the two variants of GELU are 5e-4 apart


_erf, _sigmoid = FORMULAS["Erf"], FORMULAS["Sigmoid"]
_GELU = 0.5 * _GRID * (1 + _erf(_GRID / math.sqrt(2)))
_TANH_GELU = 0.5 * _GRID * (1 + np.tanh(math.sqrt(2 / math.pi) * (_GRID + 0.044715 * _GRID**3)))


def find(view: View) -> Iterator[Match]:
    for activation in find_activations(view):
        match = next(_readings(view, activation), None)
        if match:
            yield match
    for node in view.nodes:
        if node.op == "Gelu" and view.types.get(node.inputs[0]) == FP32:
            yield _with_its_bias(view, node)


def _with_its_bias(view: View, node: Node) -> Match:
    """A GELU that is one op already may still take in the bias before it."""
    curve = _TANH_GELU if attribute(node.proto, "approximate") == b"tanh" else _GELU
    lowerings = _lowerings(view, node.inputs[0], node.outputs[0], curve, [node])
    return Match(Kind.ACTIVATION, node.outputs[0], [node], [lowering for lowering in lowerings if lowering.absorbs])


def _readings(view: View, activation: Activation) -> Iterator[Match]:
    """A group may begin or end with a factor that is no part of the curve, so each cut of it is tried."""
    if view.types.get(activation.source) != FP32 or len(activation.nodes) > 30:  # no known curve is spelled that long
        return
    members = {node.outputs[0]: node for node in activation.nodes}
    for last in dict.fromkeys([activation.nodes[-1], activation.nodes[0]]):
        for source in (activation.source, *members):
            used: list[Node] = []
            curve = _curve(view, members, source, last.outputs[0], used)
            lowerings = [] if curve is None else _lowerings(view, source, last.outputs[0], curve, used)
            if lowerings:
                yield Match(Kind.ACTIVATION, last.outputs[0], used, lowerings)


def _curve(view: View, members: dict[str, Node], source: str, name: str, used: list[Node]) -> Any:
    """The value on the grid; None if it depends on more than the source. Its nodes are added to `used`."""
    if name == source:
        return _GRID
    if name not in members:
        return scalar(view, name)
    used.append(members[name])
    operands = [_curve(view, members, source, read, used) for read in members[name].inputs]
    if any(operand is None for operand in operands):
        return None
    with np.errstate(all="ignore"):
        return FORMULAS[members[name].op](*operands)


def _lowerings(view: View, source: str, result: str, curve: Array, used: list[Node]) -> list[Lowering]:
    def is_like(known: Array) -> bool:
        return bool(np.allclose(curve, known, rtol=_CLOSE, atol=_CLOSE))

    def plain(op: str, **attributes: Any) -> Lowering:
        return Lowering(LoweringId(op), lambda out: out.define(op, [source], [result], **attributes), (op,))

    def with_bias(op: str) -> list[Lowering]:
        biased = split_bias(view, source, used)
        if biased is None:
            return []
        inputs = [biased.value, biased.bias]
        lowering_id = LoweringId(op, () if "Bias" in op else ("bias",))
        return [Lowering(lowering_id, lambda out: out.define(op, inputs, [result]), (op,), [biased.node])]

    if is_like(_GELU):
        return [*with_bias("com.microsoft.BiasGelu"), plain("Gelu"), plain("com.microsoft.Gelu")]
    if is_like(_TANH_GELU):
        fast = "com.microsoft.FastGelu"
        return [*with_bias(fast), plain(fast), plain("Gelu", approximate="tanh")]
    slope = _slope(view, source, used)
    if slope and is_like(_GRID * _sigmoid(slope * _GRID)):
        return [plain("Swish", alpha=slope), plain("com.microsoft.QuickGelu", alpha=slope)]
    return []


def _slope(view: View, source: str, nodes: list[Node]) -> float | None:
    """The factor between the source and a Sigmoid."""
    sigmoid = next((node for node in nodes if node.op == "Sigmoid"), None)
    if sigmoid is None or sigmoid.inputs[0] == source:
        return 1.0 if sigmoid else None
    factor = made_by(view, sigmoid.inputs[0], "Mul")
    return scalar(view, other_input(factor, source)) if factor else None
