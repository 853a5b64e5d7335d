"""Fused ops that begin with a sum: of a residual, of embeddings, or of a bias."""

from __future__ import annotations

from onnx import NodeProto

from amp.graph.ops import SKIP_NORMS, having
from amp.graph.ops.record import Holds
from amp.model import walk
from amp.model.builder import attribute
from amp.runtime.intermediates.kernel import Kernel

_EMBEDDING = "com.microsoft.EmbedLayerNormalization"
_WITH_BIAS = {"com.microsoft.BiasGelu": "com.microsoft.Gelu", "com.microsoft.FastGelu": "com.microsoft.FastGelu"}
_WITH_SUM = having(Holds.SUM)
_EMBEDDING_EPSILON = 1e-12


def begins_with_sum(node: NodeProto) -> bool:
    return walk.op_name(node) in _WITH_SUM and any(node.input[1:])


def write_with_sum(kernel: Kernel, node: NodeProto) -> str:
    """Write the op with its sum taken first, and return the sum."""
    out, op = kernel.out, walk.op_name(node)
    if op == _EMBEDDING:
        return _embedding(kernel, node)
    if op in _WITH_BIAS:
        total = _sum(kernel, list(node.input))
        out.op(_WITH_BIAS[op], total, to_name=node.output[0])
        return total
    ports = [port for port in SKIP_NORMS[op] if port < len(node.input) and node.input[port]]
    total = _sum(kernel, [node.input[port] for port in ports])
    half = out.op("Mul", total, out.constant(0.5))  # the op insists on two terms
    kept = out.keep(node)
    kept.input[:] = [half, half, *node.input[2 : SKIP_NORMS[op][-1]]]
    return total


def _sum(kernel: Kernel, terms: list[str]) -> str:
    total = terms[0]
    for term in terms[1:]:
        total = kernel.out.op("Add", total, term)
    return kernel.hold(total)


def _embedding(kernel: Kernel, node: NodeProto) -> str:
    out = kernel.out
    words, segments, word_table, position_table, segment_table, gamma, beta, _, positions = [*node.input, "", ""][:9]
    lookups = [(word_table, words), (position_table, positions or out.positions(out.sizes(words, 1)))]
    if segments:
        lookups.append((segment_table, segments))
    total = _sum(kernel, [out.op("Gather", table, ids) for table, ids in lookups])
    half, epsilon = out.op("Mul", total, out.constant(0.5)), attribute(node, "epsilon", _EMBEDDING_EPSILON)
    out.op("com.microsoft.SkipLayerNormalization", half, half, gamma, beta, to_name=node.output[0], epsilon=epsilon)
    out.keep(node).output[0] = out.names.fresh("amp_unused")  # for its other outputs
    return total
