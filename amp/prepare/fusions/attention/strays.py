"""A Softmax between two products that `matching` does not take for attention, so that the report can say why."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from amp.graph.nodes import Node
from amp.graph.ops import NORMS, SHAPE_READERS
from amp.graph.patterns.steps import readers_of
from amp.graph.types import FP32
from amp.graph.view import View
from amp.prepare.fusions.attention.matching import core_nodes, takes_no_weight
from amp.prepare.fusions.scores import PRODUCTS, Scores, all_scores
from amp.prepare.match import Kind, Match

_FARTHEST = 12  # nodes between the Softmax and a product


def strays(view: View) -> Iterator[Match]:
    followed = {scores.softmax: scores for scores in view.once(all_scores)}

    def makers(node: Node) -> list[Node]:
        return [view.producer[name] for name in node.inputs if name in view.producer]

    def readers(node: Node) -> list[Node]:
        return [reader for name in node.outputs for reader in readers_of(view, name)]

    for softmax in (node for node in view.nodes if node.op == "Softmax"):
        scores = followed.get(softmax)
        if scores and core_nodes(view, scores):
            continue
        before, after = _way_to_product(softmax, makers), _way_to_product(softmax, readers)
        # Between two layers of weights, as in a router or a codebook, a Softmax is no attention.
        if before and after and (takes_no_weight(view, before[-1]) or takes_no_weight(view, after[-1])):
            obstacle = _obstacle(view, softmax, scores, before, after)
            yield Match(Kind.ATTENTION, softmax.outputs[0], (softmax, before[-1], after[-1]), obstacle=obstacle)


def _way_to_product(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The shortest, with the product last; nothing if there is none within the layer."""
    ways: dict[Node, list[Node]] = {start: []}
    reached = [start]
    for node in reached:
        if node.op in PRODUCTS:
            return ways[node]
        for other in neighbours(node) if len(ways[node]) <= _FARTHEST else ():
            if other not in ways and other.op not in NORMS and other.op not in SHAPE_READERS:
                ways[other] = [*ways[node], other]
                reached.append(other)
    return []


def _obstacle(view: View, softmax: Node, scores: Scores | None, before: list[Node], after: list[Node]) -> str:
    if view.types.get(softmax.inputs[0]) != FP32:
        return "it does not compute in fp32"
    if scores is None:
        return "its Softmax is not known to run along the last axis"
    if not (takes_no_weight(view, before[-1]) and takes_no_weight(view, after[-1])):
        return "one of its products is with a matrix of weights, or has more than two operands"
    maker = view.producer.get(scores.source)
    if maker and maker.op == "Add":  # a bias is no obstacle, but what lies beyond it
        beyond = before[before.index(maker) : -1] if maker in before else []
        maker = next((node for node in beyond if node.op != "Add"), maker)
    if maker and maker.op not in PRODUCTS:
        return f"no fused op does the {maker.op} between its first product and its Softmax"
    between = [node for node in after[:-1] if node not in scores.guard]
    if between:
        return f"no fused op does the {between[0].op} between its Softmax and its second product"
    return "its second product does not sum over the axis of its Softmax"
