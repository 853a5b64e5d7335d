"""Edits that change no result, and get a model past the limits of onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import TensorProto, TypeProto, helper

from amp.graph.types import tensor_type_of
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
    exotic = [value.name for value in values if value.type.tensor_type.elem_type >= TensorProto.BFLOAT16]
    return with_interface_types(model, dict.fromkeys(exotic, FLOAT))


def with_interface_types(model: Model, outer_types: Mapping[str, int]) -> Model:
    """The named inputs and outputs, tensors or sequences of them, get other element types. Casts lead in and out."""
    if not outer_types:
        return model
    model = model.copy()
    graph = model.proto.graph
    out = Builder(model.proto, graph, Names(graph))
    inner = {name: out.names.fresh(name) for name in outer_types}
    rename_everywhere(graph, inner)
    outer = {new: name for name, new in inner.items()}
    nodes, inner_types = out.take_nodes(), {}
    for value in (*graph.input, *graph.output):
        if value.name in outer and (tensor := tensor_type_of(value.type)) is not None:
            value.name = outer[value.name]
            inner_types[value.name], tensor.elem_type = tensor.elem_type, outer_types[value.name]
    inputs = {value.name: value for value in graph.input if value.name in outer_types}
    outputs = {value.name: value for value in graph.output if value.name in outer_types and value.name not in inputs}
    for name, value in inputs.items():
        _cast(out, value.type, (name, outer_types[name]), (inner[name], inner_types[name]))
    graph.node.extend(nodes)
    for name, value in outputs.items():
        _cast(out, value.type, (inner[name], inner_types[name]), (name, outer_types[name]))
    return model


def _cast(out: Builder, declared: TypeProto, source: tuple[str, int], result: tuple[str, int]) -> None:
    """`source` and `result` are each a name and an element type."""
    (name, elem), (to_name, to_elem) = source, result
    if declared.HasField("tensor_type"):
        out.cast(name, to_elem, to_name)
        return
    member, cast_member = out.names.fresh("amp_member"), out.names.fresh("amp_member")
    takes, gives = (
        helper.make_tensor_value_info(member, elem, None),
        helper.make_tensor_value_info(cast_member, to_elem, None),
    )
    body = helper.make_graph([helper.make_node("Cast", [member], [cast_member], to=to_elem)], "cast", [takes], [gives])
    out.op("SequenceMap", name, to_name=to_name, body=body)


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
