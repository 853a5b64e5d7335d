"""Finding layer and RMS norms that are spelled out in elementary ops."""

from __future__ import annotations

from dataclasses import dataclass

from amp.graph.nodes import Node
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
    found = (_match(view, node) for node in view.nodes if node.op == "ReduceMean")
    return [norm for norm in found if norm]


def _match(view: View, variance: Node) -> Norm | None:
    """Grow the pattern outwards from the mean of squares."""
    square = view.producer.get(variance.inputs[0])
    if square is None or not _squares(view, square) or view.types.get(square.inputs[0]) != FP32:
        return None
    centred = source = square.inputs[0]
    nodes, means = [square, variance], [variance]
    if (subtract := view.producer.get(centred)) and subtract.op == "Sub":
        mean = view.producer.get(subtract.inputs[1])
        if mean and mean.op == "ReduceMean" and mean.inputs[0] == subtract.inputs[0]:
            source, nodes, means = mean.inputs[0], [mean, subtract, *nodes], [mean, variance]

    epsilon: float | None = 0.0
    if add := _next(view, variance, "Add"):
        epsilon = _scalar(view, _other_input(add, variance))
        nodes.append(add)
    division = _division(view, nodes[-1], centred)
    if not division:
        return None
    nodes += division
    affine: list[str | None] = [None, None]
    for position, op in enumerate(("Mul", "Add") if source != centred else ("Mul",)):
        passing = _next(view, nodes[-1], "Cast") or _next(view, nodes[-1], "Identity")
        if passing and view.types.get(passing.outputs[0]) != FP32:
            break
        node = _next(view, passing or nodes[-1], op)
        if node is None or not _is_vector_weight(view, weight := _other_input(node, passing or nodes[-1])):
            break
        nodes += filter(None, (passing, node))
        affine[position] = weight
    last_axis_only = all(_over_last_axis(view, mean, source) for mean in means)
    return Norm(source, tuple(nodes), source != centred, epsilon, last_axis_only, *affine)


def _division(view: View, before: Node, numerator: str) -> list[Node]:
    """The nodes that divide `numerator` by the square root of what `before` gives."""
    if root := _next(view, before, "Sqrt"):
        divide = _next(view, root, "Div")
        if divide and divide.inputs == (numerator, root.outputs[0]):
            return [root, divide]
        is_inverse = divide and divide.inputs[1] == root.outputs[0] and _scalar(view, divide.inputs[0]) == 1
        inverse = divide if is_inverse else _next(view, root, "Reciprocal")
        steps = [root, inverse] if inverse else []
    else:
        power = _next(view, before, "Pow")
        steps = [power] if power and _scalar(view, power.inputs[1]) == -0.5 else []
    multiply = _next(view, steps[-1], "Mul") if steps else None
    return [*steps, multiply] if multiply and _other_input(multiply, steps[-1]) == numerator else []


def _next(view: View, node: Node, op: str) -> Node | None:
    """The only reader of the node's output, if it is such an op."""
    readers = view.readers.get(node.outputs[0], [])
    alone = len(readers) == 1 and node.outputs[0] not in view.outputs
    return readers[0] if alone and readers[0].op == op and readers[0].scope is node.scope else None


def _other_input(node: Node, known: Node) -> str:
    return node.inputs[1] if node.inputs[0] == known.outputs[0] else node.inputs[0]


def _scalar(view: View, name: str) -> float | None:
    value = view.small_constant(name)
    return float(value.item()) if value is not None and value.size == 1 and value.ndim <= 1 else None


def _squares(view: View, node: Node) -> bool:
    if node.op == "Pow":
        return _scalar(view, node.inputs[1]) == 2
    return node.op == "Mul" and node.inputs[0] == node.inputs[1]


def _is_vector_weight(view: View, name: str) -> bool:
    shape = view.shapes.get(name)
    given = name in view.constants or name not in view.producer
    return given and shape is not None and sum(axis != 1 for axis in shape) <= 1


def _over_last_axis(view: View, mean: Node, source: str) -> bool:
    axes = view.small_constant(mean.inputs[1]) if len(mean.inputs) > 1 else attribute(mean.proto, "axes")
    last = [[-1], [len(view.shapes[source]) - 1]] if source in view.shapes else [[-1]]
    return axes is not None and list(axes) in last and attribute(mean.proto, "keepdims", 1) == 1
