"""Attention as one op. `runtime/intermediates/attention.py` has the inside of its kernels."""

from __future__ import annotations

from functools import partial

from amp.graph.nodes import Node
from amp.graph.ops.products import integer_work
from amp.graph.ops.record import Call, Flow, Holds, Op, Sizes
from amp.graph.shapes.dims import Dim, Dims, divided

_FLOW = Flow.ATTENTION | Flow.PRODUCT


def _projecting(call: Call) -> Dims:
    source, weight = call.shapes[:2]
    return (*source[:2], call.attribute("qkv_hidden_sizes", [divided(weight[1], 3)])[-1])


def _multi_head(call: Call) -> list[Dims | None]:
    queries, _, values = call.shapes[:3]
    width = values[2] if len(values) == 3 else values[1] * values[3]
    return [(*queries[:2], width), *_presents(call, 6, values[-2])]


def _grouped(call: Call) -> list[Dims | None]:
    """Without keys, the first input holds Q, K and V. A past may be a buffer with room for the new keys."""
    batch, length, width = call.shapes[0]
    heads, key_heads = call.attribute("num_heads"), call.attribute("kv_num_heads")
    size = divided(width, heads if call.node.inputs[1] else heads + 2 * key_heads)
    present = (batch, key_heads, call.fresh(2, output=1), size)
    return [(batch, length, heads * size), present, present]


def _presents(call: Call, first_past: int, new_keys: Dim) -> list[Dims | None]:
    """The caches of keys and of values, unless a later input says that they are buffers of a fixed size."""
    pasts = [] if any(call.node.inputs[first_past + 2 :]) else call.shapes[first_past:]
    return [past and (*past[:2], past[2] + new_keys, past[3]) for past in pasts]


def _work(node: Node, sizes: Sizes) -> int:
    """Two products, each over the keys, which are the axis before the last."""
    return 2 * sizes.size(node.outputs[0]) * sizes.axis(node.inputs[1], -2)


def _grouped_work(node: Node, sizes: Sizes) -> int:
    cached = sizes.axis(node.inputs[3], -2) if node.inputs[3] else 0
    return 2 * sizes.size(node.outputs[0]) * (cached + sizes.axis(node.inputs[0], -2))


def _projecting_work(node: Node, sizes: Sizes) -> int:
    source, weight = node.inputs[:2]
    return sizes.size(source) * sizes.axis(weight, -1) + 2 * sizes.size(node.outputs[0]) * sizes.axis(source, -2)


RECORDS = (
    Op("com.microsoft.QAttention", Flow.INTEGER_PRODUCT, _projecting, work=partial(integer_work, 1)),
    Op("Attention", _FLOW, work=_work, holds=Holds.SCORES),
    Op("com.microsoft.Attention", _FLOW, _projecting, work=_projecting_work, holds=Holds.SCORES),
    Op("com.microsoft.MultiHeadAttention", _FLOW, _multi_head, work=_work, holds=Holds.SCORES),
    Op("com.microsoft.GroupQueryAttention", _FLOW, _grouped, work=_grouped_work, holds=Holds.SCORES),
)
