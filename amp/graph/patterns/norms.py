"""Finding layer and RMS norms that are spelled out in elementary ops."""

from __future__ import annotations

from dataclasses import dataclass

from amp.graph.nodes import Node
from amp.graph.patterns.steps import made_by, only_reader, other_input, scalar
from amp.graph.types import FP32
from amp.graph.view import View
from amp.model.builder import attribute


@dataclass(frozen=True)
class Norm:
    source: str
    nodes: tuple[Node, ...]
    """Its last node gives the result."""
    centred: bool
    """Whether the mean is taken off first, as a layer norm does and an RMS norm does not."""
    epsilon: float | None
    """None if it is no constant."""
    last_axis_only: bool
    gamma: str | None
    beta: str | None

    @property
    def result(self) -> str:
        return self.nodes[-1].outputs[0]


def find_norms(view: View) -> list[Norm]:
    return view.once(_search)


def _search(view: View) -> list[Norm]:
    found = (_match(view, node) for node in view.nodes if node.op == "ReduceMean")
    return [norm for norm in found if norm]


def _match(view: View, variance: Node) -> Norm | None:
    """Grow the pattern outwards from the mean of squares."""
    square = view.producer.get(variance.inputs[0])
    if square is None or not _squares(view, square) or view.types.get(square.inputs[0]) != FP32:
        return None
    numerator = square.inputs[0]
    centring = _centring(view, numerator)
    source = centring[0].inputs[0] if centring else numerator
    nodes = [*centring, square, variance]

    epsilon: float | None = 0.0
    add = only_reader(view, variance, "Add")
    if add:
        epsilon = scalar(view, other_input(add, variance.outputs[0]))
        nodes.append(add)
    division = _division(view, nodes[-1], numerator)
    if not division:
        return None
    nodes += division

    scaling, gamma = _with_weight(view, nodes[-1], "Mul")
    nodes += scaling
    shifting, beta = _with_weight(view, nodes[-1], "Add") if gamma and centring else ([], None)
    nodes += shifting
    last_axis_only = all(_over_last_axis(view, node, source) for node in nodes if node.op == "ReduceMean")
    return Norm(source, tuple(nodes), bool(centring), epsilon, last_axis_only, gamma, beta)


def _centring(view: View, name: str) -> list[Node]:
    """The mean and the subtraction, if the value is a tensor less its own mean."""
    subtract = made_by(view, name, "Sub")
    if subtract is None:
        return []
    mean = made_by(view, subtract.inputs[1], "ReduceMean")
    return [mean, subtract] if mean and mean.inputs[0] == subtract.inputs[0] else []


def _division(view: View, before: Node, numerator: str) -> list[Node]:
    """The nodes that divide `numerator` by the square root of what `before` gives."""
    root = only_reader(view, before, "Sqrt", "Pow")
    if root is None or (root.op == "Pow" and scalar(view, root.inputs[1]) != -0.5):
        return []
    steps = [root]
    if root.op == "Sqrt":
        inverse = only_reader(view, root, "Div", "Reciprocal")
        if inverse is None:
            return []
        if inverse.inputs == (numerator, root.outputs[0]):
            return [root, inverse]
        if inverse.op == "Div" and scalar(view, inverse.inputs[0]) != 1:
            return []
        steps.append(inverse)
    multiply = only_reader(view, steps[-1], "Mul")
    return [*steps, multiply] if multiply and other_input(multiply, steps[-1].outputs[0]) == numerator else []


def _with_weight(view: View, before: Node, op: str) -> tuple[list[Node], str | None]:
    """The nodes that apply a vector of weights next, perhaps after a Cast that changes nothing, and that vector."""
    passing = only_reader(view, before, "Cast", "Identity")
    if passing and view.types.get(passing.outputs[0]) != FP32:
        return [], None
    last = passing or before
    node = only_reader(view, last, op)
    if node is None:
        return [], None
    weight = other_input(node, last.outputs[0])
    if not _is_vector_weight(view, weight):
        return [], None
    return [passing, node] if passing else [node], weight


def _squares(view: View, node: Node) -> bool:
    if node.op == "Pow":
        return scalar(view, node.inputs[1]) == 2
    return node.op == "Mul" and node.inputs[0] == node.inputs[1]


def _is_vector_weight(view: View, name: str) -> bool:
    shape = view.shapes.get(name)
    given = name in view.constants or name not in view.producer
    return given and shape is not None and sum(axis != 1 for axis in shape) <= 1


def _over_last_axis(view: View, mean: Node, source: str) -> bool:
    last = [[-1], [len(view.shapes[source]) - 1]] if source in view.shapes else [[-1]]
    return mean_axes(view, mean) in last


def mean_axes(view: View, mean: Node) -> list[int] | None:
    """The axes of a ReduceMean that keeps them."""
    axes = view.small_constant(mean.inputs[1]) if len(mean.inputs) > 1 else attribute(mean.proto, "axes")
    return list(axes) if axes is not None and attribute(mean.proto, "keepdims", 1) == 1 else None
