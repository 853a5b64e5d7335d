"""Which inputs of integers are masks, and may be assumed to hold only 0 and 1."""

from __future__ import annotations

from amp.graph.assumptions import Assumed, Assumption
from amp.graph.nodes import Node
from amp.graph.ops import ELEMENTWISE, LOOKUPS, MOVES
from amp.graph.patterns.steps import made_by, other_input, readers_of, scalar
from amp.graph.view import Step, View
from amp.model.formats import BOOL, INTEGERS

_COPYING = MOVES | {"Cast", "CastLike"}
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def flag_inputs(view: View) -> list[str]:
    """Those that the graph uses as a mask directly and never as a number, unless a sample has said otherwise."""
    return view.once(_search)


def _search(view: View) -> list[str]:
    integers = [value.name for value in view.root.graph.input if view.elem(value.name) in INTEGERS]
    unrefuted = [name for name in integers if Assumption(Assumed.FLAGS, (name,)) not in view.model.refuted]
    return [name for name in unrefuted if _is_mask(view, name)]


def _is_mask(view: View, name: str) -> bool:
    def copies(step: Step) -> bool:
        node = step.node
        if node.op == "Mul":  # with another mask
            return _number(view, other_input(node, step.source)) is None
        is_data = node.op == "Concat" or bool(node.bodies) or step.source == node.inputs[0]
        return is_data and node.op in _COPYING and view.elem(step.result) != BOOL

    same = view.downstream([name], copies)
    uses = [(node, value) for value in same for node in readers_of(view, value) if value in node.inputs]
    if any(_reads_a_number(view, node, value, same) for node, value in uses):
        return False
    return any(_reads_flags(view, node, value) for node, value in uses)


def _reads_flags(view: View, node: Node, value: str) -> bool:
    """As in `mask.bool()`, `1 - mask`, `mask - 1` and `causal + mask == 0`."""
    if node.op == "Cast":
        return view.elem(node.outputs[0]) == BOOL
    if node.op not in ("Add", "Sub"):
        return False
    other = _number(view, other_input(node, value))
    if other is not None or node.op == "Sub":
        return other == (1 if node.op == "Sub" else -1)
    tests = [reader for reader in readers_of(view, node.outputs[0]) if reader.op == "Equal"]
    return any(_number(view, other_input(test, node.outputs[0])) == 0 for test in tests)


def _reads_a_number(view: View, node: Node, value: str, same: set[str]) -> bool:
    """As an index, or held against anything but 0 and 1, as positions and the ids of segments are."""
    if node.op in LOOKUPS:
        return value == node.inputs[1]
    if node.op in _COMPARISONS:
        return _number(view, other_input(node, value)) not in (0, 1)
    return node.op in ELEMENTWISE - {"Mul"} and len(node.inputs) > 1 and same.issuperset(node.inputs)


def _number(view: View, name: str) -> float | None:
    cast = made_by(view, name, "Cast", "CastLike")
    return scalar(view, cast.inputs[0] if cast else name)
