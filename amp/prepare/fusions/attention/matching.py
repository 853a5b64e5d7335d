"""Recognising attention: Softmax(Q K' * scale + mask) V, however its heads are split and joined."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

from amp.graph.nodes import Node
from amp.graph.ops import NORMS, SHAPE_READERS
from amp.graph.patterns.steps import is_read_only_by, made_by, readers_of
from amp.graph.shapes.dims import Dim, Dims, divided
from amp.graph.shapes.layouts import REARRANGING, Layout
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import Step, View
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention.arranging import FLAT, can_be_rearranged, needs_transpose, rearranged
from amp.prepare.fusions.attention.heads import Heads, Stop, follow
from amp.prepare.fusions.attention.matmuls import Labelled, queries_and_keys, values_and_result
from amp.prepare.fusions.attention.stretching import Pooling, stretch
from amp.prepare.fusions.masking import Mask
from amp.prepare.fusions.scores import MATMULS, RESHAPES, Scores, has_same_matrices, scale_factor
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

    def arranged_result(self, out: Emitter, name: str, axes: str) -> str:
        """Take what a fused op gives, with these axes, to the layout of `result`."""
        sizes, pooling = self.result.layout.sizes, self.queries.pooling
        if pooling:
            seen = {**sizes, **pooling.sizes}
            name = pooling.parted(out, rearranged(out, name, Layout.of(axes, seen), Layout.of(FLAT, seen)))
        return rearranged(out, name, Layout.of(FLAT if pooling else axes, sizes), self.result.layout)


def lies_between_matmuls(view: View, softmax: Node) -> bool:
    """Whether it is meant as attention. Between two layers of weights, as in a router or a codebook, it is not."""

    def within_layer(step: Step) -> bool:
        return step.node.op not in (*MATMULS, *NORMS)

    weights = view.downstream(softmax.outputs, within_layer)
    after = [node for name in weights for node in readers_of(view, name) if node.op in MATMULS]
    scores = view.upstream(softmax.inputs, within_layer) if after else ()
    before = [node for name in scores if (node := made_by(view, name, *MATMULS))]
    return bool(before) and any(takes_no_weight(view, node) for node in (*before, *after))


def core_nodes(view: View, scores: Scores) -> list[Node]:
    """From the first matmul to the second, in order."""
    matmul = view.producer.get(scores.source)
    if matmul is None or matmul.op not in MATMULS:
        raise Obstacle(
            f"no fused op does the {_beyond_biases(view, scores.source)} between its first matmul and its Softmax"
        )
    steps = [step.node for step in (*scores.capping, *scores.steps)]
    nodes = [matmul, *steps, *scores.shift, scores.softmax, *scores.guard]
    weights = reshaped = scores.weights
    while view_of := next((node for node in readers_of(view, reshaped) if node.op in RESHAPES), None):
        reshaped = view_of.outputs[0]
        if has_same_matrices(view, weights, reshaped):
            nodes.append(view_of)
            weights = reshaped
            break
    readers = readers_of(view, weights)
    weighings = [node for node in readers if node.op == "Einsum" or (node.op == "MatMul" and node.inputs[0] == weights)]
    if not weighings:
        ops = " and the ".join(dict.fromkeys(node.op for node in readers if node.op not in SHAPE_READERS))
        raise Obstacle(f"no fused op does the {ops} between its Softmax and its second matmul")
    weighing = next((node for node in weighings if takes_no_weight(view, node)), None)
    if weighing is None or not takes_no_weight(view, matmul):
        raise Obstacle("one of its matmuls is with a matrix of weights, or has more than two operands")
    return [*nodes, weighing]


def _beyond_biases(view: View, name: str) -> str:
    """The op at which the way back from the scores ends. A bias is no obstacle, but what lies beyond it."""
    matmuls = (node.outputs[0] for node in view.nodes if node.op in MATMULS and takes_no_weight(view, node))
    scores = view.downstream(matmuls, lambda step: step.node.op not in MATMULS) if made_by(view, name, "Add") else ()
    while (add := made_by(view, name, "Add")) and len(terms := [term for term in add.inputs if term in scores]) == 1:
        name = terms[0]
    return view.producer[name].op if name in view.producer else "input"


def takes_no_weight(view: View, matmul: Node) -> bool:
    """Whether it has two operands, and neither is a layer's matrix. Learned queries are stored with their heads."""
    stored = [view.constants[name] for name in matmul.inputs if name in view.constants]
    return len(matmul.inputs) == 2 and all(len(tensor.dims) > 2 for tensor in stored)


def match(view: View, scores: Scores, nodes: list[Node]) -> Attention:
    matmul, weighing, shapes = nodes[0], nodes[-1], symbolic(view).shapes
    _check_the_inside(view, nodes)
    given_queries, given_keys = queries_and_keys(view, matmul)
    given_values, given_result = values_and_result(view, weighing, nodes[-2].outputs[0])
    inner = [shapes[node.outputs[0]] for node in nodes[:-1] if node not in scores.shift]
    heads = _heads(view, inner, given_queries, given_result)

    def operand(given: Labelled, reader: Node) -> Heads:
        layout = Layout.of(given.axes, _sizes(given, heads))
        found = follow(view, Stop(given.name, layout), (reader,), may_scale=reader is matmul)
        return found if isinstance(found.sizes["H"], int) else found.with_heads(heads)

    queries, keys, values = (
        operand(given_queries, matmul),
        operand(given_keys, matmul),
        operand(given_values, weighing),
    )
    if queries.sizes["H"] != heads or queries.sizes["D"] != keys.sizes["D"]:
        raise Obstacle("its queries have fewer heads than its scores, or heads of another size than its keys")
    if inner[-1][-1] != 1 and 1 in (keys.sizes["S"], values.sizes["S"]):
        raise Obstacle("its mask is larger than its scores")
    mask = Mask(view, scores.steps, heads)
    if None in mask.term_shapes():
        raise Obstacle("the shape of its mask is not known")

    # An axis that holds several heads is never 1, so nothing is broadcast along it.
    is_joined = heads > 1 and all(len(shape) == 3 for shape in inner)
    batch = queries.sizes["B"] if is_joined else _batch(given_result, inner, heads)
    queries = _at_sizes(view, queries, weighing, B=batch, S=inner[-1][-2])
    made = Layout.of(given_result.axes, {**queries.sizes, "D": values.sizes["D"]})
    if not is_joined and _can_pool(queries, keys, values, mask.unexpanded()):
        mask = mask if _can_pool(queries, keys, values, mask) else mask.unexpanded()
        batch = keys.sizes["B"]
        queries = _pooled(view, queries, batch, weighing)
    keys, values = (
        _at_sizes(view, each, weighing, B=each.sizes["B"] if is_joined and each.sizes["H"] == heads else batch, H=heads)
        for each in (keys, values)
    )
    after_cap = math.prod(step.factor for step in scores.steps)
    return Attention(
        queries,
        keys,
        values,
        scale=math.prod(step.factor for step in scores.capping) * after_cap,
        mask=mask,
        zeroes_infinite_rows=bool(scores.guard),
        result=_best_result(view, Stop(given_result.name, made)),
        node=scores.softmax,
        softcap=after_cap if scores.capping else 0.0,
    )


def _at_sizes(view: View, operand: Heads, reader: Node, **wanted: Dim) -> Heads:
    """The operand, stretched along each axis on which it is not proved to have the wanted size."""
    for letter, size in wanted.items():
        if operand.sizes[letter] != size:
            operand = operand.stretched_by(stretch(view, letter, operand.sizes[letter], size, reader))
    return operand


def _can_pool(queries: Heads, keys: Heads, values: Heads, mask: Mask) -> bool:
    """Whether the keys may have one row for all, and every query that reads a row gets the same mask."""
    rows = keys.sizes["B"]
    is_shared = all(shape and shape[0] in (1, rows) and shape[2] == 1 for shape in mask.term_shapes())
    return rows != queries.sizes["B"] and rows == values.sizes["B"] and is_shared


def _pooled(view: View, queries: Heads, rows: Dim, reader: Node) -> Heads:
    tokens = stretch(view, "S", 1, queries.sizes["S"], reader)
    pooling = Pooling(queries.sizes["B"], tokens, stretch(view, "B", 1, rows, reader))
    return Heads(queries.stops, stretches=queries.stretches, pooling=pooling)


def _check_the_inside(view: View, nodes: list[Node]) -> None:
    shapes, matmul, weighing = symbolic(view).shapes, nodes[0], nodes[-1]
    if any(node.scope is not weighing.scope for node in nodes):
        raise Obstacle("it lies in more than one graph")
    reshaped = view.upstream((node.outputs[0] for node in nodes), lambda step: step.node.op in RESHAPES)
    inside = [*nodes, *(view.producer[name] for name in reshaped if made_by(view, name, *RESHAPES))]
    for node in nodes[:-1]:
        if not is_read_only_by(view, node.outputs[0], inside):
            raise Obstacle(f"its inner tensor {node.outputs[0]!r} is read elsewhere")
    ranks = [len(shapes.get(node.outputs[0], ())) for node in nodes]
    operands = [shapes.get(name, ()) for name in (*matmul.inputs, *weighing.inputs)]
    if not set(ranks) <= {3, 4} or any(len(shape) < 2 for shape in operands):
        raise Obstacle("its tensors are not known to have three or four axes")
    for (before, after), node in zip(pairwise(ranks), nodes[1:], strict=True):
        if before != after and node.op not in RESHAPES:
            raise Obstacle("its mask or its values have more axes than its scores")


def _heads(view: View, inner: list[Dims], queries: Labelled, result: Labelled) -> int:
    counts = {shape[1] for shape in inner if len(shape) == 4}
    counts.update(size for axis, size in result.sizes.items() if axis == "H")
    if len(counts) > 1:
        raise Obstacle("its number of heads changes on the way")
    heads = counts.pop() if counts else _joined_heads(view, queries)
    if not isinstance(heads, int) or not heads:
        raise Obstacle("its number of heads is not fixed")
    return heads


def _joined_heads(view: View, queries: Labelled) -> int:
    """One axis holds the batch and the heads. Any split is right, and the one that made the queries is cheapest."""
    shapes, source = symbolic(view).shapes, queries.name
    while source in view.producer:
        node = view.producer[source]
        scaling = scale_factor(view, node)
        if not scaling and node.op not in REARRANGING:
            break
        source = scaling[0] if scaling else node.inputs[0]
    made = shapes.get(source) or (1,)
    side_by_side, apart = divided(made[-1], queries.sizes["D"]), made[1] if len(made) == 4 else 1
    both = queries.sizes.get("BH", 1)
    for heads in (side_by_side, apart):
        if isinstance(heads, int) and heads > 1 and divided(both, heads) * heads == both:
            return heads
    return 1


def _batch(result: Labelled, inner: list[Dims], heads: int) -> Dim:
    """What the batches of the queries, the keys, the mask and the values broadcast to."""
    if "B" in result.sizes or heads == 1:
        return result.sizes["B" if "B" in result.sizes else "BH"]
    return next(shape[0] for shape in reversed(inner) if len(shape) == 4)


def _sizes(given: Labelled, heads: int) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {"B": 1, "H": 1, **given.sizes}
    both = sizes.pop("BH", 1)
    if both != 1:
        sizes.update(B=divided(both, heads), H=heads)
    if both not in (1, sizes["B"] * heads):
        raise Obstacle("its queries, keys and values are not known to have the heads of its scores")
    if not isinstance(sizes["D"], int):
        raise Obstacle("the size of its heads is not fixed")
    return sizes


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
