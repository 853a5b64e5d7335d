"""The kinds of Loop: one that counts its steps, and one whose body works out when to stop. Some do both."""

from __future__ import annotations

from onnx import NodeProto

from amp.graph.nodes import Node
from amp.graph.patterns.steps import scalar
from amp.graph.view import View
from amp.model import walk
from amp.model.formats import ENDLESS


def has_count(view: View, loop: Node) -> bool:
    return bool(loop.inputs[0]) and (scalar(view, loop.inputs[0]) or 0) < ENDLESS


def is_open_loop(node: NodeProto) -> bool:
    """Whether it is a Loop whose body works out when to stop. Exporters give a counted loop a condition too."""
    if node.op_type != "Loop":
        return False
    body = next(iter(walk.subgraphs(node)))
    condition = body.output[0].name
    for inner in reversed(body.node):
        if condition in inner.output:
            if inner.op_type not in ("Identity", "Cast"):
                return inner.op_type != "Constant"
            condition = inner.input[0]
    return any(state.name == condition for state in body.input[2:])
