"""Finding layer and RMS norms that are decomposed in elementary ops."""

from __future__ import annotations

from dataclasses import dataclass

from amp.graph.nodes import Node
from amp.graph.ops import VIEWS
from amp.graph.patterns.notation import Pattern, op, value
from amp.graph.patterns.steps import only_reader, scalar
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


def _is_fp32(view: View, name: str) -> bool:
    return view.types.get(name) == FP32


def _is_vector_weight(view: View, name: str) -> bool:
    shape = view.shapes.get(name)
    given = name in view.constants or name not in view.producer
    return given and shape is not None and sum(axis != 1 for axis in shape) <= 1


def _formula() -> Pattern:
    uncentred, epsilon = value("uncentred"), value("epsilon")
    gamma, beta = value("gamma", where=_is_vector_weight), value("beta", where=_is_vector_weight)

    x = value("x", uncentred - op("ReduceMean", uncentred), _is_fp32) | value("x", where=_is_fp32)
    variance = value("variance", op("ReduceMean", x**2 | x * x))
    guarded = variance + epsilon | variance
    root = op("Sqrt", guarded)
    normalised = x / root | x * (op("Reciprocal", root) | 1 / root | guarded**-0.5)
    scaled = (normalised | value("recast", op("Cast Identity", normalised), _is_fp32)) * gamma
    return scaled + beta | scaled | normalised


_NORM = _formula()


def find_norms(view: View) -> list[Norm]:
    return view.once(_search)


def _search(view: View) -> list[Norm]:
    found = (_match(view, node) for node in view.nodes if node.op == "ReduceMean")
    return [norm for norm in found if norm]


def after_statistic(view: View, reduction: Node) -> list[Node]:
    """The reduction and the arithmetic that follows it, each node as the only reader of the one before."""
    chain, ops = [reduction], ("Add", "Sub", "Max", "Clip", "Sqrt", "Pow", "Reciprocal", "Div", "Mul", "Cast", *VIEWS)
    while len(chain) < 8 and (reader := only_reader(view, chain[-1], *ops)):
        chain.append(reader)
    return chain


def _match(view: View, variance: Node) -> Norm | None:
    """The longest norm along the nodes that follow a mean of squares."""
    chain = after_statistic(view, variance)
    for last in reversed(chain[1:]):
        for values, nodes in _NORM.bindings(view, last.outputs[0]):
            centred = "uncentred" in values
            if values["variance"] == variance.outputs[0] and (centred or "beta" not in values):
                source = values["uncentred" if centred else "x"]
                epsilon = scalar(view, values["epsilon"]) if "epsilon" in values else 0.0
                over_last = all(_over_last_axis(view, node, source) for node in nodes if node.op == "ReduceMean")
                return Norm(source, nodes, centred, epsilon, over_last, values.get("gamma"), values.get("beta"))
    return None


def _over_last_axis(view: View, mean: Node, source: str) -> bool:
    last = [[-1], [len(view.shapes[source]) - 1]] if source in view.shapes else [[-1]]
    return mean_axes(view, mean) in last


def mean_axes(view: View, mean: Node) -> list[int] | None:
    """The axes of a ReduceMean that keeps them."""
    axes = view.small_constant(mean.inputs[1]) if len(mean.inputs) > 1 else attribute(mean.proto, "axes")
    return list(axes) if axes is not None and attribute(mean.proto, "keepdims", 1) == 1 else None
