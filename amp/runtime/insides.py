"""The products inside a fused op, computed beside it from the body that ONNX defines for it."""

from __future__ import annotations

from typing import Any

from onnx import FunctionProto, NodeProto, TypeProto, defs, helper

from amp.graph.nodes import Node
from amp.graph.ops import DOT_PRODUCTS, SCALABLE
from amp.graph.view import View
from amp.model import walk
from amp.model.builder import Builder
from amp.model.formats import FLOAT, LOW_TYPES


def inner_products(view: View, node: Node, inputs: list[str], out: Builder) -> list[str]:
    """Append the body up to its last inner MatMul, on `inputs`, and return those MatMuls' results."""
    body = _body(view, node)
    if body is None:
        return []
    # The last product is the op's result, which is watched anyway.
    products = [inner.output[0] for inner in body.node if inner.op_type == "MatMul"][:-1]
    needed, steps = set(products), list[NodeProto]()
    for inner in reversed(body.node):
        if not needed.isdisjoint(inner.output):
            needed.update(inner.input)
            steps.insert(0, inner)
    if any(any(walk.subgraphs(inner)) for inner in steps):
        return []
    names = dict(zip(body.input, inputs, strict=False))
    for inner in steps:
        names.update({name: out.names.fresh("amp_inside") for name in inner.output})
        new = out.keep(inner)
        new.input[:] = [names.get(name, "") for name in inner.input]
        new.output[:] = [names[name] for name in inner.output]
        _bind_attributes(new, node.proto)
    return [names[name] for name in products]


def _body(view: View, node: Node) -> FunctionProto | None:
    opset = view.model.opset
    if node.op not in DOT_PRODUCTS - SCALABLE or not defs.has(node.op, opset):
        return None
    schema: Any = defs.get_schema(node.op, opset)
    versions = [version for version in schema.context_dependent_function_opset_versions if version <= opset]
    if not versions:
        return None
    types = [_widened_type(view, name).SerializeToString() for name in node.inputs]
    content = schema.get_context_dependent_function_with_opset_version(
        max(versions), node.proto.SerializeToString(), types
    )
    return FunctionProto.FromString(content) if content else None


def _widened_type(view: View, name: str) -> TypeProto:
    elem = view.elem(name)
    if elem is None:
        return TypeProto()
    return helper.make_tensor_type_proto(FLOAT if elem in LOW_TYPES else elem, view.shapes.get(name))


def _bind_attributes(inner: NodeProto, caller: NodeProto) -> None:
    given = {attribute.name: attribute for attribute in caller.attribute}
    for attribute in [attribute for attribute in inner.attribute if attribute.ref_attr_name]:
        name = attribute.name
        if attribute.ref_attr_name in given:
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        else:
            inner.attribute.remove(attribute)
