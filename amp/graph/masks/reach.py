"""Where a mask can get to with its huge value, and where the size of that value makes no difference."""

from __future__ import annotations

from amp.graph.nodes import Node
from amp.graph.ops import POLES, SCALABLE, having
from amp.graph.ops.record import Flow
from amp.graph.patterns.steps import readers_of
from amp.graph.view import View

MASKING = -5000.0
"""A key whose score gets this or less added has no weight, unless its whole row is masked."""
_KEEP_HUGE = having(Flow.KEEPS_HUGE)


def stays_huge(node: Node, name: str) -> bool:
    """Whether the node's result may be huge because its input `name` is."""
    if node.op in SCALABLE:
        return name in node.inputs[2:]
    return node.op in _KEEP_HUGE and not (node.op in POLES and name == node.inputs[POLES[node.op]])


def mask_fills(view: View, node: Node) -> list[str]:
    """The negative constants that a Where puts in place of scores, on their way into a Softmax.

    Such a score gets a weight of exactly 0, or an equal weight where all are replaced, so a fill may saturate.
    """
    readers = readers_of(view, node.outputs[0]) if node.op == "Where" and node.outputs[0] not in view.outputs else []
    if not readers or any(reader.op != "Softmax" for reader in readers):
        return []
    values = {name: view.small_constant(name) for name in node.inputs[1:]}
    return [name for name, value in values.items() if value is not None and value.size == 1 and value.item() < 0]
