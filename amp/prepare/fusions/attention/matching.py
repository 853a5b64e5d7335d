"""Recognising attention: Softmax(Q K' * scale + mask) V, however its heads are split and joined."""

from __future__ import annotations

import math
from dataclasses import dataclass

from amp.graph.nodes import Node
from amp.graph.ops import SHAPE_READERS
from amp.graph.patterns.steps import is_read_only_by, made_by, readers_of
from amp.graph.shapes.dims import Dim, Dims, divided
from amp.graph.shapes.layouts import REARRANGING, Layout
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.prepare.fusions.attention.arranging import FLAT, can_be_rearranged, needs_transpose
from amp.prepare.fusions.attention.heads import Heads, Stop, follow
from amp.prepare.fusions.masking import Mask
from amp.prepare.fusions.scores import Scores, scale_factor
from amp.prepare.match import Obstacle


@dataclass(frozen=True)
class Attention:
    queries: Heads
    keys: Heads
    values: Heads
    scale: float
    mask: Mask
    zeroes_infinite_rows: bool
    result: Stop
    node: Node
    """The Softmax."""
    softcap: float = 0.0
    """If not 0, each scaled score s becomes softcap * tanh(s / softcap), before the mask is added."""


def core_nodes(view: View, scores: Scores) -> list[Node]:
    """From the first product to the second, in order; nothing if the Softmax does not lie between two."""
    product = made_by(view, scores.source, "MatMul")
    if product is None or any(name in view.constants for name in product.inputs):
        return []
    nodes, weights = [product, *(step.node for step in scores.steps), scores.softmax, *scores.guard], scores.weights
    shapes = symbolic(view).shapes
    for reader in readers_of(view, weights):
        if reader.op == "Reshape" and shapes.get(reader.outputs[0], ())[-2:] == shapes.get(weights, (None,))[-2:]:
            nodes.append(reader)
            weights = reader.outputs[0]
            break
    for reader in readers_of(view, weights):
        if reader.op == "MatMul" and reader.inputs[0] == weights and reader.inputs[1] not in view.constants:
            return [*nodes, reader]
    return []


def match(view: View, scores: Scores, nodes: list[Node]) -> Attention:
    product, weighing, shapes = nodes[0], nodes[-1], symbolic(view).shapes
    if any(node.scope is not weighing.scope for node in nodes):
        raise Obstacle("it lies in more than one graph")
    for node in nodes[:-1]:
        if not is_read_only_by(view, node.outputs[0], nodes):
            raise Obstacle(f"its inner tensor {node.outputs[0]!r} is read elsewhere")
    inner = [shapes.get(node.outputs[0], ()) for node in nodes[:-1]]
    operands = (*product.inputs, weighing.inputs[1])
    if any(len(shape) not in (3, 4) for shape in (*inner, *(shapes.get(name, ()) for name in operands))):
        raise Obstacle("its tensors are not known to have three or four axes")
    batch, heads = _batch_and_heads(view, inner, product.inputs[0])
    if not isinstance(heads, int):
        raise Obstacle("its number of heads is not fixed")
    if any(_grows(shape, inner[0], batch, heads) for shape in inner):
        raise Obstacle("its mask is larger than its scores")

    def operand(name: str, reader: Node, last_axes: str) -> Heads:
        sizes = {"B": batch, "H": heads, **dict(zip(last_axes.split(), shapes[name][-2:], strict=True))}
        if shapes[name][:-2] not in ((batch, heads), (batch * heads,)) or len(shapes[name]) != len(
            shapes[reader.inputs[0]]
        ):
            raise Obstacle("its keys and values are not known to have the batch and the heads of its queries")
        if not isinstance(sizes["D"], int):
            raise Obstacle("the size of its heads is not fixed")
        layout = Layout.of(f"{'B H' if len(shapes[name]) == 4 else 'BH'} {last_axes}", sizes)
        return follow(view, Stop(name, layout), (reader,), may_scale=reader is product)

    queries, keys = operand(product.inputs[0], product, "S D"), operand(product.inputs[1], product, "D S")
    values = operand(weighing.inputs[1], weighing, "S D")
    mask = Mask(view, scores.steps, heads)
    if None in mask.term_shapes():
        raise Obstacle("the shape of its mask is not known")
    sizes = {**queries.sizes, "D": values.sizes["D"]}
    made = Layout.of("B H S D" if len(inner[-1]) == 4 else "BH S D", sizes)
    scale = math.prod(step.factor for step in scores.steps)
    result = _best_result(view, Stop(weighing.outputs[0], made))
    return Attention(queries, keys, values, scale, mask, bool(scores.guard), result, scores.softmax)


def _batch_and_heads(view: View, inner: list[Dims], queries: str) -> tuple[Dim, Dim]:
    for shape in inner:
        if len(shape) == 4:
            return (inner[0] if len(inner[0]) == 4 else shape)[:2]
    # The first axis holds both. Any split of it is right, and the one that the queries were made with is cheapest.
    shapes, both = symbolic(view).shapes, inner[0][0]
    size, source = shapes[queries][-1], queries
    while source in view.producer:
        node = view.producer[source]
        scaling = scale_factor(view, node)
        if not scaling and node.op not in REARRANGING:
            break
        source = scaling[0] if scaling else node.inputs[0]
    heads = divided((size, *shapes.get(source, ()))[-1], size)
    if isinstance(heads, int) and heads > 0 and divided(both, heads) * heads == both:
        return divided(both, heads), heads
    return both, 1


def _grows(shape: Dims, first: Dims, batch: Dim, heads: int) -> bool:
    """Whether broadcasting has repeated the scores."""
    expected = (batch, heads, *first[-2:]) if len(shape) == 4 else (batch * heads, *first[-2:])
    pairs = zip(expected, shape, strict=True)
    return any(
        before != now and (before == 1 or (isinstance(before, int) and isinstance(now, int))) for before, now in pairs
    )


def _best_result(view: View, stop: Stop) -> Stop:
    """Of the tensors on the way to the next layer, the last that a fused op gives without a Transpose."""
    shapes, wanted, stops = symbolic(view).shapes, Layout.of(FLAT, stop.layout.sizes), [stop]
    scope = view.producer[stop.name].scope
    while stop.name not in view.outputs:
        readers = [reader for reader in readers_of(view, stop.name) if reader.op not in SHAPE_READERS]
        if len(readers) != 1 or readers[0].op not in REARRANGING or readers[0].scope is not scope:
            break
        name = readers[0].outputs[0]
        layout = stop.layout.across(readers[0], shapes[name], forwards=True) if name in shapes else None
        if layout is None:
            break
        stop = Stop(name, layout)
        if can_be_rearranged(layout):
            stops.append(stop)
    return min(reversed(stops), key=lambda stop: (needs_transpose(stop.layout, wanted), not stop.layout.is_as(FLAT)))
