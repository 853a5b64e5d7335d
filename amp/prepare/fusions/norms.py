"""Layer and RMS norms as one op, with the residual sum or the embedding look-ups before them.

One op takes its statistics in fp32 inside the kernel, so it needs no fence of Casts.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from amp.graph.nodes import Node
from amp.graph.ops import LAYER_NORMS
from amp.graph.patterns.norms import Norm, after_statistic, find_norms, mean_axes
from amp.graph.patterns.steps import is_read_only_by, made_by, readers_of, scalar
from amp.graph.shapes.dims import Dims
from amp.graph.shapes.symbolic import symbolic
from amp.graph.types import FP32
from amp.graph.view import View
from amp.model.builder import attribute
from amp.model.formats import FLOAT
from amp.prepare.editing import Emitter
from amp.prepare.fusions.biases import split_bias
from amp.prepare.fusions.embeddings import embedding_lowerings
from amp.prepare.fusions.norm_spellings import REDUCTIONS, norm_around
from amp.prepare.match import Kind, Lowering, Match, Obstacle
from amp.prepare.record import LoweringId


def find(view: View) -> Iterator[Match]:
    whole = [_as_norm(view, node) for node in view.nodes if node.op in LAYER_NORMS]
    yield from (_match(view, norm) for norm in (*find_norms(view), *filter(None, whole)))

    known = {node for norm in find_norms(view) for node in norm.nodes}
    for node in view.nodes:
        if node.op == "InstanceNormalization" and (reshape := made_by(view, node.inputs[0], "Reshape")):
            why = "it is a group norm, and onnxruntime has no op for one that runs on both a GPU and a CPU"
            yield Match(Kind.NORM, node.outputs[0], [node, reshape], obstacle=why)
        elif node.op not in (*REDUCTIONS, "ReduceSumSquare") or node in known:
            continue
        elif norm := norm_around(view, node):
            known.update(norm.nodes)
            yield _match(view, norm)
        elif _divides_by_root(view, chain := after_statistic(view, node)):
            why = "it is not x / sqrt(mean(x²) + epsilon) along the last axis, with or without the mean taken off"
            yield Match(Kind.NORM, node.outputs[0], chain, obstacle=why)


def _match(view: View, norm: Norm) -> Match:
    try:
        return Match(Kind.NORM, norm.result, norm.nodes[::-1], _lowerings(view, norm))
    except Obstacle as obstacle:
        return Match(Kind.NORM, norm.result, norm.nodes[::-1], obstacle=str(obstacle))


def _divides_by_root(view: View, chain: list[Node]) -> bool:
    powers = [
        0.5 if node.op == "Sqrt" else scalar(view, node.inputs[1]) for node in chain if node.op in ("Sqrt", "Pow")
    ]
    return -0.5 in powers or (0.5 in powers and any(node.op in ("Div", "Reciprocal") for node in chain))


def _as_norm(view: View, node: Node) -> Norm | None:
    """A norm that is one op already may still take in the sum before it."""
    source, gamma, beta = (*node.inputs, "")[:3]
    rank = len(symbolic(view).shapes.get(source, ()))
    is_plain = not any(node.outputs[1:]) and attribute(node.proto, "stash_type", FLOAT) == FLOAT
    if not is_plain or any(view.types.get(name) != FP32 for name in (source, gamma)):
        return None
    last_axis_only = attribute(node.proto, "axis", -1) in (-1, rank - 1)
    epsilon = attribute(node.proto, "epsilon", 1e-5)
    return Norm(source, (node,), node.op == "LayerNormalization", epsilon, last_axis_only, gamma, beta or None)


def _lowerings(view: View, norm: Norm) -> list[Lowering]:
    width = _checked_width(view, norm)
    lowerings = [*embedding_lowerings(view, norm), *_with_sum(view, norm, width)]
    if len(norm.nodes) > 1:
        lowerings += [_alone(norm, width), _added_to_itself(view, norm, width)]
    return lowerings


def _checked_width(view: View, norm: Norm) -> int:
    if norm.epsilon is None:
        raise Obstacle("its epsilon is no constant")
    shapes = symbolic(view).shapes
    if not norm.last_axis_only and not _ends_at_last_axis(view, norm):
        raise Obstacle("it is not taken over the last axis alone")
    for node in norm.nodes[:-1]:
        name = node.outputs[0]
        if not is_read_only_by(view, name, norm.nodes):
            raise Obstacle(f"its inner tensor {name!r} is read elsewhere")
    weights = [view.shapes.get(name) for name in (norm.gamma, norm.beta) if name]
    widths = [shape[-1] for shape in (view.shapes.get(norm.source), shapes.get(norm.source)) if shape]
    widths += [shape[-1] for shape in weights[:1] if shape and shape[-1] != 1]
    width = next((size for size in widths if isinstance(size, int)), None)
    rank = len(shapes.get(norm.source, (width,)))
    if not width or any(shape not in [(1,) * ones + (width,) for ones in range(rank)] for shape in weights):
        raise Obstacle("its weights are no vectors of a known length")
    return width


def _ends_at_last_axis(view: View, norm: Norm) -> bool:
    """The axis is given from the front, and onnx's inference did not know the rank."""
    last = [len(symbolic(view).shapes.get(norm.source, ())) - 1]
    means = [node for node in norm.nodes if node.op == "ReduceMean"]
    return bool(means) and all(mean_axes(view, mean) == last for mean in means)


def _vector(out: Emitter, name: str | None) -> str:
    """A weight may be stored with axes of 1 before its own."""
    return out.reshape(name, [-1]) if name and len(out.view.shapes[name]) > 1 else name or ""


def _gamma(out: Emitter, norm: Norm, width: int) -> str:
    return _vector(out, norm.gamma) or out.constant(np.ones(width, np.float32))


def _alone(norm: Norm, width: int) -> Lowering:
    op = "LayerNormalization" if norm.centred else "RMSNormalization"

    def build(out: Emitter) -> None:
        inputs = [norm.source, _gamma(out, norm, width), _vector(out, norm.beta)]
        out.define(op, inputs, [norm.result], axis=-1, epsilon=norm.epsilon)

    return Lowering(LoweringId(op), build, (op,))


def _skip_op(norm: Norm) -> str:
    return "com.microsoft.SkipLayerNormalization" if norm.centred else "com.microsoft.SkipSimplifiedLayerNormalization"


def _weights(out: Emitter, norm: Norm, width: int) -> list[str]:
    return [_gamma(out, norm, width), _vector(out, norm.beta)] if norm.centred else [_gamma(out, norm, width)]


def _with_sum(view: View, norm: Norm, width: int) -> Iterator[Lowering]:
    add = made_by(view, norm.source, "Add")
    if add is None or add.scope is not norm.nodes[-1].scope:
        return
    shapes = symbolic(view).shapes
    orders = [order for order in (add.inputs, add.inputs[::-1]) if _can_skip(*map(shapes.get, order), width=width)]
    stored_weights = all(name in view.constants for name in (norm.gamma, norm.beta) if name)
    if not orders or not stored_weights:
        return
    op = _skip_op(norm)
    is_read = not all(reader in norm.nodes for reader in readers_of(view, norm.source)) or norm.source in view.outputs
    outputs = [norm.result, "", "", norm.source if is_read else ""]

    def lowering(terms: list[str], bias: str, absorbs: list[Node]) -> Lowering:
        def build(out: Emitter) -> None:
            out.define(op, [*terms, *_weights(out, norm, width), bias], outputs, epsilon=norm.epsilon)

        return Lowering(LoweringId(op, ("bias",) if bias else ()), build, (op,), absorbs)

    for position, term in enumerate(orders[0]):
        biased = split_bias(view, term, [add]) if add.inputs[0] != add.inputs[1] else None
        if biased:
            terms = list(orders[0])
            terms[position] = biased.value
            yield lowering(terms, biased.bias, [add, biased.node])
            break
    yield lowering(list(orders[0]), "", [add])


def _can_skip(first: Dims | None, second: Dims | None, *, width: int) -> bool:
    """The kernels broadcast only the second term, and only over the batch. Other shapes give wrong numbers."""
    if first is None or len(first) not in (2, 3) or first[-1] != width:
        return False
    return second == first or (len(first) == 3 and second in (first[1:], (1, *first[1:])))


def _added_to_itself(view: View, norm: Norm, width: int) -> Lowering:
    """Where the opset has no norm, a skip norm serves: x + x has the norm of x, at four times the epsilon."""
    op, source = _skip_op(norm), norm.source

    def build(out: Emitter) -> None:
        weights, epsilon = _weights(out, norm, width), 4 * (norm.epsilon or 0.0)
        if len(symbolic(view).shapes.get(source, ())) in (2, 3):
            out.define(op, [source, source, *weights], [norm.result], epsilon=epsilon)
            return
        rows = out.reshape(source, [-1, width])
        out.define(
            "Reshape", [out.op(op, rows, rows, *weights, epsilon=epsilon), out.op("Shape", source)], [norm.result]
        )

    return Lowering(LoweringId(op, ("no_sum",)), build, (op,), last_resort=True)
