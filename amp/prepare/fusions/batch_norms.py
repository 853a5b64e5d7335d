"""A batch norm after a convolution, folded into its weights. A frozen one is exported as a Mul and an Add."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from amp.graph.nodes import Node
from amp.graph.patterns.steps import made_by, only_reader, other_input
from amp.graph.types import FP32
from amp.graph.view import View
from amp.model.blobs import Computed
from amp.model.builder import attribute
from amp.model.formats import Array
from amp.prepare.editing import Emitter
from amp.prepare.match import Kind, Lowering, Match
from amp.prepare.record import LoweringId

_STEPS = ("BatchNormalization", "Mul", "Add", "Sub", "Div")


class Affine(NamedTuple):
    """x * scale + shift, with one number of each for every channel."""

    scale: Array
    shift: Array


def find(view: View) -> Iterator[Match]:
    for conv in view.nodes:
        if conv.op in ("Conv", "ConvTranspose") and _has_own_weights(view, conv):
            # The longest run comes first. A shorter one serves if the user has named one of its nodes.
            yield from reversed(list(_runs(view, conv)))


def _has_own_weights(view: View, conv: Node) -> bool:
    """A weight that something else reads would be stored twice."""
    weight, bias = (*conv.inputs, "")[1:3]
    is_stored = (
        weight in view.constants and view.types[weight] == FP32 and (not bias or _stored(view, bias) is not None)
    )
    return is_stored and weight not in view.outputs and len(view.readers[weight]) == 1


def _runs(view: View, conv: Node) -> Iterator[Match]:
    dims = view.constants[conv.inputs[1]].dims
    channels = dims[0] if conv.op == "Conv" else dims[1] * attribute(conv.proto, "group", 1)
    bias = _stored(view, (*conv.inputs, "")[2])
    nodes, total = [conv], Affine(np.ones(channels), np.zeros(channels) if bias is None else bias)
    while (node := only_reader(view, nodes[-1], *_STEPS)) is not None:
        with np.errstate(all="ignore"):
            step = _as_affine(view, node, nodes[-1].outputs[0], (1, channels, *[1] * (len(dims) - 2)))
        if step is None or not np.isfinite(step).all():
            return
        nodes, total = [*nodes, node], Affine(total.scale * step.scale, total.shift * step.scale + step.shift)
        yield Match(Kind.BATCH_NORM, node.outputs[0], nodes, [_lowering(nodes, total)])


def _as_affine(view: View, node: Node, source: str, by_channel: tuple[int, ...]) -> Affine | None:
    if node.op == "BatchNormalization":
        stored = [found for name in node.inputs[1:] if (found := _stored(view, name)) is not None]
        is_training = any(node.outputs[1:]) or attribute(node.proto, "training_mode", 0)
        if is_training or [array.shape for array in stored] != [by_channel[1:2]] * 4:
            return None
        gamma, beta, mean, variance = stored
        scale = gamma / np.sqrt(variance + attribute(node.proto, "epsilon", 1e-5))
        return Affine(scale, beta - mean * scale)
    operand = _stored(view, other_input(node, source))
    if operand is None or (node.op in ("Sub", "Div") and node.inputs[0] != source) or node.proto.attribute:
        return None
    padded = (1,) * (len(by_channel) - operand.ndim) + operand.shape
    if padded not in (by_channel, (1,) * len(by_channel)):
        return None
    amount, ones = np.broadcast_to(operand.ravel(), by_channel[1]), np.ones(by_channel[1])
    if node.op in ("Add", "Sub"):
        return Affine(ones, amount if node.op == "Add" else -amount)
    return Affine(amount if node.op == "Mul" else 1 / amount, 0 * ones)


def _stored(view: View, name: str) -> Array | None:
    """PyTorch stores equal weights once, and the others as an Identity of that one."""
    copy = made_by(view, name, "Identity")
    tensor = view.constants.get(copy.inputs[0] if copy else name)
    is_vector = tensor is not None and sum(size > 1 for size in tensor.dims) <= 1
    return view.model.array(tensor).astype(np.float64) if tensor is not None and is_vector else None


def _lowering(nodes: list[Node], total: Affine) -> Lowering:
    conv, result = nodes[0], nodes[-1].outputs[0]

    def build(out: Emitter) -> None:
        name = conv.inputs[1]
        tensor, shift = out.view.constants[name], total.shift.astype(np.float32).tobytes()
        scaled = Computed(4 * math.prod(tensor.dims), lambda: _scaled(out.view, conv, tensor, total.scale))
        weight = out.weight(out.names.fresh(f"{name}_folded"), tensor.dims, scaled)
        bias = out.weight(
            out.names.fresh(f"{name}_bias"), total.shift.shape, Computed(len(shift), lambda: iter([shift]))
        )
        made = out.keep(conv.proto)
        made.input[1:] = [weight, bias]
        made.output[0] = result

    return Lowering(LoweringId(conv.op, ("batch_norm",)), build)


def _scaled(view: View, conv: Node, tensor: TensorProto, scale: Array) -> Iterator[bytes]:
    """The weights, a chunk at a time, each times the scale of the channel that it writes to."""
    if conv.op == "Conv":
        by_row, row = scale, math.prod(tensor.dims[1:])
    else:  # [inputs, outputs of one group, ...]
        groups = attribute(conv.proto, "group", 1)
        by_row = np.repeat(scale.reshape(groups, -1), tensor.dims[0] // groups, axis=0).ravel()
        row = math.prod(tensor.dims[2:])
    done = 0
    for chunk in view.model.float_chunks(tensor):
        yield (chunk * by_row[np.arange(done, done + chunk.size) // row]).astype(np.float32).tobytes()
        done += chunk.size
