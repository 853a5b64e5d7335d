"""Outputs that a Concat packs from several tensors, and which tensor each of their elements comes from.

The ops between the Concat and the output only move data. So the original runs them a second time, on
tensors that hold nothing but the number of their piece. That works for any layout and any dynamic size.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import helper

from amp.graph.nodes import Node
from amp.graph.ops import LOOKUPS, REORDERINGS
from amp.graph.view import Step, View
from amp.model.builder import Builder
from amp.model.formats import FLOAT, FLOAT_TYPES, Array

_MOVE_FIRST_INPUT = REORDERINGS | LOOKUPS | {"Cast", "Slice", "Split", "Expand", "Tile", "Compress"}
_FIRST_OPSET = 8  # which brought Expand


@dataclass(frozen=True)
class Packing:
    sources: tuple[str, ...]
    """The pieces. An output that is not packed is its own only piece."""
    nodes: tuple[Node, ...] = ()
    """Those that lead from the pieces to the output, in graph order."""


def find_packing(view: View, output: str) -> Packing:
    def moves_floats(step: Step) -> bool:
        is_float = view.elem(step.source) in FLOAT_TYPES and view.elem(step.result) in FLOAT_TYPES
        return is_float and step.source in _data_inputs(step.node)

    if view.model.opset < _FIRST_OPSET:
        return Packing((output,))
    makers = {view.producer[name] for name in view.upstream([output], moves_floats) if name in view.producer}
    nodes: list[Node] = []
    packed: set[str] = set()
    sources: dict[str, None] = {}
    for node in view.root.nodes if any(maker.op == "Concat" for maker in makers) else ():
        data = _data_inputs(node)
        if node in makers and (node.op == "Concat" or not packed.isdisjoint(data)):
            nodes.append(node)
            sources.update(dict.fromkeys(name for name in data if name not in packed))
            packed.update(node.outputs)
    if len(sources) < 2 or view.elem(output) not in FLOAT_TYPES:
        return Packing((output,))
    return Packing(tuple(sources), tuple(nodes))


def add_labels(out: Builder, packing: Packing, output: str) -> str:
    """Add an output of the same shape as `output`, which holds each element's position in `packing.sources`."""
    labels = {}
    for position, source in enumerate(packing.sources):
        labels[source] = out.op("Expand", out.constant(float(position)), out.op("Shape", source))
    for node in packing.nodes:
        if node.op == "Cast":
            labels[node.outputs[0]] = labels[node.inputs[0]]
            continue
        labels.update({name: out.names.fresh("amp_labels") for name in node.outputs})
        data = _data_inputs(node)
        mirror = out.keep(node.proto)
        mirror.name = ""
        mirror.input[: len(data)] = [labels[name] for name in data]
        mirror.output[:] = [labels[name] for name in node.outputs]
    out.graph.output.append(helper.make_tensor_value_info(labels[output], FLOAT, None))
    return labels[output]


def cut_up(labels: Array | None, *tensors: Array) -> Iterator[tuple[int, list[Array]]]:
    """Each piece that has values, and its part of each tensor: the block that it fills, or else a column."""
    for piece in [0] if labels is None else np.unique(labels).tolist():
        parts = list(tensors)
        if labels is not None:
            inside, axes = labels == piece, range(labels.ndim)
            block = np.ix_(*(inside.any(tuple(other for other in axes if other != axis)) for axis in axes))
            parts = [tensor[block] if inside[block].all() else tensor[inside] for tensor in tensors]
        yield piece, [part[:, None] if part.ndim == 1 else part for part in parts]


def _data_inputs(node: Node) -> tuple[str, ...]:
    if node.op == "Concat":
        return node.inputs
    return node.inputs[:1] if node.op in _MOVE_FIRST_INPUT else ()
