"""Attention as one op. `runtime/insides/attention.py` has the inside of its kernels."""

from __future__ import annotations

from amp.graph.nodes import Node
from amp.graph.ops.record import Call, Flow, Holds, Op, Sizes
from amp.graph.shapes.dims import Dims, divided

_FLOW = Flow.ATTENTION | Flow.PRODUCT


def _projecting(call: Call) -> Dims:
    source, weight = call.shapes[:2]
    return (*source[:2], call.attribute("qkv_hidden_sizes", [divided(weight[1], 3)])[-1])


def _multi_head(call: Call) -> Dims:
    queries, _, values = call.shapes[:3]
    return (*queries[:2], values[2] if len(values) == 3 else values[1] * values[3])


def _work(node: Node, sizes: Sizes) -> int:
    """Two products, each over the keys, which are the axis before the last."""
    return 2 * sizes.size(node.outputs[0]) * sizes.axis(node.inputs[1], -2)


def _projecting_work(node: Node, sizes: Sizes) -> int:
    source, weight = node.inputs[:2]
    return sizes.size(source) * sizes.axis(weight, -1) + 2 * sizes.size(node.outputs[0]) * sizes.axis(source, -2)


RECORDS = (
    Op("Attention", _FLOW, work=_work, holds=Holds.SCORES),
    Op("com.microsoft.Attention", _FLOW, _projecting, work=_projecting_work, holds=Holds.SCORES),
    Op("com.microsoft.MultiHeadAttention", _FLOW, _multi_head, work=_work, holds=Holds.SCORES),
    Op("com.microsoft.GroupQueryAttention", _FLOW, work=_work),
)
