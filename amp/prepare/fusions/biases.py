"""The bias that is added to a tensor just before a fused op, which can add it on the way."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from amp.graph.nodes import Node
from amp.graph.patterns.steps import is_read_only_by, made_by
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View


class Biased(NamedTuple):
    node: Node
    value: str
    bias: str


def split_bias(view: View, name: str, readers: Collection[Node]) -> Biased | None:
    """The parts of a value that is a tensor plus a stored vector along its last axis, and that only `readers` read."""
    add = made_by(view, name, "Add")
    if add is None or not is_read_only_by(view, name, readers):
        return None
    shapes = symbolic(view).shapes
    for value, bias in (add.inputs, add.inputs[::-1]):
        shape = shapes.get(value)
        if bias in view.constants and value not in view.constants and shape and shapes[bias] == shape[-1:]:
            return Biased(add, value, bias)
    return None
