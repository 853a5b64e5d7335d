"""Nodes that a runtime merges with the quantising nodes around them. A Cast in between would prevent that."""

from __future__ import annotations

from collections.abc import Iterator

from amp.graph.nodes import Node
from amp.graph.ops import SCALABLE, SHAPE_READERS
from amp.graph.patterns.steps import made_by
from amp.graph.sites import Site
from amp.graph.view import View
from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule


def find(facts: Facts) -> Iterator[Finding]:
    view = facts.view
    if not any(node.proto.op_type == "DequantizeLinear" for node in view.nodes):
        return
    for key, site in facts.sites.all.items():
        if site.node.op in SHAPE_READERS or not any(_is_dequantised(view, name) for name in site.reads):
            continue
        activations = _way_to_quantising(view, site.node)
        is_between = activations is not None and all(
            _is_dequantised(view, name) or name in view.constants for name in site.reads
        )
        if is_between or _is_quantised_matmul(view, site):
            yield Finding(key, "a Cast would keep the runtime from merging it with its DequantizeLinear")
            for node in activations or ():
                yield Finding(node.outputs[0], "a Cast would keep the runtime from merging it with its QuantizeLinear")


def _is_dequantised(view: View, name: str) -> bool:
    """Runtimes move a DequantizeLinear past a Transpose, towards its reader."""
    while transpose := made_by(view, name, "Transpose"):
        name = transpose.inputs[0]
    return made_by(view, name, "DequantizeLinear", "com.microsoft.DequantizeLinear") is not None


def _is_quantised_matmul(view: View, site: Site) -> bool:
    """Matmuls have kernels for quantised weights alone. A convolution needs both operands quantised."""
    if site.node.op not in SCALABLE:
        return False
    data, weights = (_is_dequantised(view, name) for name in site.node.inputs[:2])
    return weights and (data or site.node.op in ("MatMul", "Gemm"))


def _way_to_quantising(view: View, node: Node) -> list[Node] | None:
    """The activations between a node and the QuantizeLinear that takes its result; None if none does."""
    readers = [reader for reader in view.readers.get(node.outputs[0], []) if reader.op not in SHAPE_READERS]
    if readers and all(reader.proto.op_type == "QuantizeLinear" for reader in readers):
        return []
    if len(readers) == 1 and readers[0].op in ("Relu", "Clip"):
        rest = _way_to_quantising(view, readers[0])
        return None if rest is None else [readers[0], *rest]
    return None


HAZARD = Hazard(Rule.QUANTISED, find, precedence=5, exact_weights=True)
