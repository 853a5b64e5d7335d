"""Edits that change no result, and get a model past the limits of onnxruntime."""

from __future__ import annotations

from onnx import TensorProto

from amp.model import walk
from amp.model.builder import Builder, Names
from amp.model.formats import FLOAT
from amp.model.model import Model
from amp.model.structure import rename_everywhere


def with_numpy_interface(model: Model) -> Model:
    """onnxruntime cannot exchange bf16 or the narrower types with numpy, so those go in and out as fp32."""
    graph = model.proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    values = (*(value for value in graph.input if value.name not in weights), *graph.output)
    exotic = {v.name: elem for v in values if (elem := v.type.tensor_type.elem_type) >= TensorProto.BFLOAT16}
    if not exotic:
        return model
    model = model.copy()
    graph = model.proto.graph
    out = Builder(model.proto, graph, Names(graph))
    inner = {name: out.names.fresh(name) for name in exotic}
    rename_everywhere(graph, inner)
    outer = {new: name for name, new in inner.items()}
    nodes = out.take_nodes()
    for value in (*graph.input, *graph.output):
        if value.name in outer:
            value.name, value.type.tensor_type.elem_type = outer[value.name], FLOAT
    inputs = [value.name for value in graph.input if value.name in exotic]
    for name in inputs:
        out.cast(name, exotic[name], inner[name])
    graph.node.extend(nodes)
    for name in (name for name in exotic if name not in inputs):
        out.cast(inner[name], FLOAT, name)
    return model


def with_captured_casts_shielded(model: Model) -> Model:
    """Even with optimisation off, onnxruntime merges Casts, and forgets subgraphs that read their results."""
    if not walk.has_subgraphs(model.proto.graph):
        return model
    model = model.copy()
    root = Builder(model.proto, model.proto.graph, Names(model.proto.graph))

    def visit(out: Builder) -> None:
        owners = (node for node in out.graph.node if node.attribute and any(walk.subgraphs(node)))
        captured = {name for node in owners for name in walk.reads(node)}
        for node in out.take_nodes() if captured else ():
            kept = out.keep(node)
            if node.op_type == "Cast" and node.output[0] in captured:
                kept.output[0] = out.names.fresh("amp_cast")
                out.op("Identity", kept.output[0], to_name=node.output[0])
            for graph in walk.subgraphs(kept):
                visit(out.inside(graph))

    visit(root)
    return model
