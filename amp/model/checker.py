"""onnx's full checker, made usable on models that it rejects from the start."""

from __future__ import annotations

import re

import onnx
from onnx import ModelProto, defs, version_converter

from amp.errors import one_line
from amp.model import walk
from amp.model.model import Model

HIDDEN_DOMAIN = "amp.hidden"
ONNX_ERRORS = (
    RuntimeError,
    ValueError,
    IndexError,
    version_converter.ConvertError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)
"""What onnx's tools raise on a model that they cannot handle."""


def new_fault(original: Model, converted: Model) -> str | None:
    """What the checker finds in `converted`, unless it finds the same in `original`."""
    fault = _first_fault(converted)
    if fault is None:
        return None
    known = _first_fault(original)
    return None if known is not None and _kinds(fault) <= _kinds(known) else one_line(fault)


def hide_unregistered_ops(proto: ModelProto) -> None:
    """Move ops that only onnxruntime has in the default domain to one that onnx's tools pass over."""
    strangers = [node for node in walk.nodes(proto.graph) if not node.domain and not defs.has(node.op_type)]
    if walk.opsets(proto).get("", 0) < 17:
        strangers += [n for n in walk.nodes(proto.graph) if walk.op_name(n) == "LayerNormalization"]
    for node in strangers:
        node.domain = HIDDEN_DOMAIN
    if strangers:
        proto.opset_import.add(domain=HIDDEN_DOMAIN, version=1)


def _first_fault(model: Model) -> str | None:
    # The checker stops at its first fault, so those that runtimes forgive are taken out of its way.
    proto = model.copy().proto
    hide_unregistered_ops(proto)
    _hide_sparse_weights(proto)
    proto.graph.name = proto.graph.name or "graph"
    for value in (*proto.graph.input, *proto.graph.output):
        if value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape"):
            _hide_unknown_rank(proto, value)
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return str(error)
    return None


def _hide_sparse_weights(proto: ModelProto) -> None:
    """Runtimes make them dense at loading, but to the checker they have a type that almost no op takes."""
    for graph in list(walk.graphs(proto.graph)):
        inputs = {value.name for value in graph.input}
        for weight in graph.sparse_initializer:
            name = weight.values.name
            if name not in inputs:
                graph.value_info.append(onnx.helper.make_tensor_value_info(name, weight.values.data_type, weight.dims))
                graph.node.insert(0, onnx.helper.make_node("Input", [], [name], domain=HIDDEN_DOMAIN))
                if HIDDEN_DOMAIN not in walk.opsets(proto):
                    proto.opset_import.add(domain=HIDDEN_DOMAIN, version=1)
        graph.ClearField("sparse_initializer")


def _hide_unknown_rank(proto: ModelProto, value: onnx.ValueInfoProto) -> None:
    """The checker wants a rank for each input and output of the main graph; value_info may lack one."""
    if value in proto.graph.output:
        proto.graph.value_info.append(value)
        proto.graph.output.remove(value)
    elif not any(tensor.name == value.name for tensor in proto.graph.initializer):
        proto.graph.value_info.append(value)
        source = onnx.helper.make_node("Input", [], [value.name], domain=HIDDEN_DOMAIN)
        proto.graph.node.insert(0, source)
        proto.graph.input.remove(value)
        if HIDDEN_DOMAIN not in walk.opsets(proto):
            proto.opset_import.add(domain=HIDDEN_DOMAIN, version=1)


def _kinds(fault: str) -> set[str]:
    """A fault's lines without names and numbers, which a conversion changes."""
    lines = fault.split("==> Context")[0].replace("Inference error(s):", "\n").splitlines()
    return {re.sub(r"'[^']*'|, node name: [^)]*|\d+|\s", "", line) for line in lines}
