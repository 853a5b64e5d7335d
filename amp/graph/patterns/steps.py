"""Steps along the flow, from which patterns of nodes are matched."""

from __future__ import annotations

from collections.abc import Collection

from amp.graph.nodes import Node
from amp.graph.ops import SHAPE_READERS
from amp.graph.view import View


def made_by(view: View, name: str, *ops: str) -> Node | None:
    """The node that makes the value, if it is one of these ops."""
    node = view.producer.get(name)
    return node if node is not None and node.op in ops else None


def readers_of(view: View, name: str) -> list[Node]:
    edges = view.flow.succ[name].values() if name in view.flow else ()
    return list(dict.fromkeys(edge["node"] for edge in edges))


def only_reader(view: View, maker: Node, *ops: str) -> Node | None:
    """The node that alone reads the maker's result, if it is one of these ops and lies in the same graph."""
    readers = readers_of(view, maker.outputs[0])
    if len(readers) != 1 or maker.outputs[0] in view.outputs:
        return None
    return readers[0] if readers[0].op in ops and readers[0].scope is maker.scope else None


def is_read_only_by(view: View, name: str, nodes: Collection[Node]) -> bool:
    """Whether no other node needs the value's contents."""
    readers = readers_of(view, name)
    return name not in view.outputs and all(reader in nodes or reader.op in SHAPE_READERS for reader in readers)


def other_input(node: Node, known: str) -> str:
    return node.inputs[1] if node.inputs[0] == known else node.inputs[0]


def scalar(view: View, name: str) -> float | None:
    """The value of a constant with one element, which cannot raise the rank of what it is applied to."""
    value = view.small_constant(name)
    if value is None or value.size != 1 or value.ndim > 1 or value.dtype == object:
        return None
    return float(value.item())
