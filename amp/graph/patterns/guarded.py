"""The Ifs that amp adds itself: a fast way for inputs that pass a guard, and a fallback that is right for any input."""

from __future__ import annotations

from onnx import TensorProto, helper

from amp.graph.nodes import Node, Scope
from amp.graph.view import View
from amp.model import walk
from amp.model.model import Model

GUARD = "amp_guard"
"""Starts the name of each condition."""
PLACEHOLDER = "amp_placeholder"
"""Starts the name of an empty tensor that the fast way gives for a value that only fallbacks read."""


def is_guarded(node: Node) -> bool:
    return node.op == "If" and node.inputs[0].startswith(GUARD)


def guarded_ifs(view: View) -> list[Node]:
    return list(filter(is_guarded, view.nodes))


def ways(node: Node) -> tuple[Scope, Scope]:
    """The fast branch, and the fallback."""
    first, second = node.bodies
    return (first, second) if node.proto.attribute[0].name == "then_branch" else (second, first)


def has_placeholders(node: Node) -> bool:
    """Then no shape may be declared for its results, since onnxruntime would reuse their memory by that shape."""
    return is_guarded(node) and ways(node)[0].graph.output[0].name.startswith(PLACEHOLDER)


def take_fallbacks(model: Model) -> Model:
    """Make every guard fail, in place, so that any sample runs the fallbacks."""
    for node in walk.nodes(model.proto.graph):
        if node.output and node.output[0].startswith(GUARD):
            false = helper.make_tensor("", TensorProto.BOOL, [], [False])
            node.CopyFrom(helper.make_node("Constant", [], node.output, value=false))
    return model
