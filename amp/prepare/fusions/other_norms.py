"""Spelled-out norms for which amp has no form. They are found so that the report can say why they stay."""

from __future__ import annotations

from collections.abc import Iterator

from amp.graph.nodes import Node
from amp.graph.ops import ELEMENTWISE, VIEWS
from amp.graph.patterns.norms import find_norms
from amp.graph.patterns.notation import op, value
from amp.graph.patterns.steps import readers_of, scalar
from amp.graph.view import View
from amp.prepare.match import Kind, Match

_GROUP_NORM = op("Reshape", op("InstanceNormalization", op("Reshape", value("x"))))
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceSumSquare")
_MOST_STEPS = 6  # from a reduction to its root: a mean's square, a correction, a clip and an epsilon


def find(view: View) -> Iterator[Match]:
    known = {node for norm in find_norms(view) for node in norm.nodes}
    for node in view.nodes:
        if node.op == "InstanceNormalization":
            for reader in readers_of(view, node.outputs[0]):
                if found := next(_GROUP_NORM.bindings(view, reader.outputs[0]), None):
                    why = "it is a group norm, and onnxruntime has no op for one that runs on both a GPU and a CPU"
                    yield Match(Kind.NORM, reader.outputs[0], [node, *found.nodes], obstacle=why)
        elif node not in known and _is_root(view, node) and (reduction := _reduction_behind(view, node)):
            why = "it is not spelled as x / sqrt(mean(x²) + epsilon), with or without its mean taken off"
            yield Match(Kind.NORM, node.outputs[0], [node, reduction], obstacle=why)


def _is_root(view: View, node: Node) -> bool:
    return node.op == "Sqrt" or (node.op == "Pow" and scalar(view, node.inputs[1]) in (0.5, -0.5))


def _reduction_behind(view: View, root: Node) -> Node | None:
    """The sum or mean of which the node takes the root, if something is then divided by that."""
    if root.op == "Sqrt" or scalar(view, root.inputs[1]) == 0.5:
        near = _next(view, root)
        near += [reader for node in near for reader in _next(view, node)]
        if not any(node.op in ("Div", "Reciprocal") for node in near):
            return None
    makers = [root]
    for _ in range(_MOST_STEPS):
        makers = [view.producer[name] for node in makers for name in node.inputs if name in view.producer]
        if reduction := next((node for node in makers if node.op in _REDUCTIONS), None):
            return reduction
        makers = [node for node in dict.fromkeys(makers) if node.op in ELEMENTWISE | VIEWS or node.op == "Clip"]
    return None


def _next(view: View, node: Node) -> list[Node]:
    return [reader for name in node.outputs[:1] for reader in readers_of(view, name)]
