"""Changes that keep what a model computes: inlined functions, a later opset, frozen defaults."""

from __future__ import annotations

from dataclasses import replace

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, helper, version_converter

from amp.errors import InputError, one_line
from amp.model import walk
from amp.model.builder import attribute, set_attribute
from amp.model.checker import HIDDEN_DOMAIN, hide_unregistered_ops, new_fault
from amp.model.model import Model
from amp.model.structure import check_and_sort, make_names_unique

_ONNX_ERRORS = (
    RuntimeError,
    ValueError,
    IndexError,
    version_converter.ConvertError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


class UpgradeRefused(InputError):
    """The model cannot be taken to that opset."""


def flatten(model: Model) -> Model:
    """Inline local functions, since each call may need its own precision, and reach IR version 4."""
    if model.proto.functions:
        try:
            proto = _inlined(model)
        except _ONNX_ERRORS as error:
            raise InputError(f"{model.label}: its functions cannot be inlined: {one_line(error)}") from error
        imported = walk.opsets(proto)
        for function in model.proto.functions:
            for entry in function.opset_import:
                if entry.domain not in imported:
                    imported[entry.domain] = entry.version
                    proto.opset_import.append(entry)
        check_and_sort(proto.graph, model.label)
        model = replace(model, proto=proto, renamed={**model.renamed, **make_names_unique(proto.graph)})
    if model.proto.ir_version < 4:
        # Before version 4 every weight had to be listed as an input, and none could be overridden.
        model = freeze_defaults(model)
        model.proto.ir_version = 4
    return model


def _inlined(model: Model) -> ModelProto:
    imports = (entry for function in model.proto.functions for entry in function.opset_import)
    if all(entry.domain or entry.version == model.opset for entry in imports):
        return onnx.inliner.inline_local_functions(model.proto)
    # To convert a function's opset, the inliner has to be told the types of all that is passed to it.
    proto = model.copy().proto
    for graph in walk.graphs(proto.graph):
        declared = {value.name for value in (*graph.input, *graph.output, *graph.value_info)}
        weights = (tensor for tensor in graph.initializer if tensor.name not in declared)
        graph.value_info.extend(helper.make_tensor_value_info(t.name, t.data_type, list(t.dims)) for t in weights)
    return onnx.inliner.inline_local_functions(onnx.shape_inference.infer_shapes(proto), convert_version=True)


def freeze_defaults(model: Model) -> Model:
    """Take the initializers off the list of inputs, which makes them plain weights."""
    model = model.copy()
    graph = model.proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    graph.ClearField("input")
    graph.input.extend(inputs)
    return model


def upgrade_opset(model: Model, opset: int) -> Model:
    """The model at a later opset. Only nodes and new constants are taken from onnx's converter."""
    if opset == model.opset:
        return model
    source = model.copy().proto
    hide_unregistered_ops(source)
    for sparse in source.graph.sparse_initializer:  # the converter rejects them
        source.graph.input.append(
            helper.make_tensor_value_info(sparse.values.name, sparse.values.data_type, list(sparse.dims))
        )
    source.graph.ClearField("sparse_initializer")
    try:
        converted = version_converter.convert_version(source, opset)
    except _ONNX_ERRORS as error:
        cause = one_line(str(error).rpartition("failed: ")[2], 160)
        raise UpgradeRefused(f"onnx's version converter refuses: {cause}") from error

    result = model.copy()
    graph = result.proto.graph
    graph.ClearField("node")
    graph.node.extend(converted.graph.node)
    known = {tensor.name for tensor in graph.initializer}
    graph.initializer.extend(tensor for tensor in converted.graph.initializer if tensor.name not in known)
    _restore_annotations(model.proto.graph, graph)
    if model.opset < 11 <= opset:
        _keep_old_resizing(result)
    for entry in result.proto.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = opset
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    result.proto.ir_version = max(result.proto.ir_version, needed)
    result = replace(result, renamed={**model.renamed, **make_names_unique(graph)})
    if fault := new_fault(model, result):
        raise UpgradeRefused(f"onnx's version converter breaks the model: {one_line(fault, 160)}")
    return result


def _restore_annotations(before: GraphProto, after: GraphProto) -> None:
    originals: dict[tuple[str, ...], NodeProto] = {tuple(node.output): node for node in walk.nodes(before)}
    for node in walk.nodes(after):
        if node.domain == HIDDEN_DOMAIN:
            node.domain = ""
        original = originals.get(tuple(node.output))
        if original is not None and original.op_type == node.op_type:
            node.name = original.name
            if not node.metadata_props:
                node.metadata_props.extend(original.metadata_props)


def _keep_old_resizing(model: Model) -> None:
    """Opset 11 changed where Resize samples by default, and onnx's converter does not make up for it."""
    graphs = list(walk.graphs(model.proto.graph))
    stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    nodes = [node for graph in graphs for node in graph.node]
    stored |= {node.output[0]: attribute(node, "value") for node in nodes if node.op_type == "Constant"}
    for node in (node for node in nodes if walk.op_name(node) == "Resize"):
        set_attribute(node, "coordinate_transformation_mode", "asymmetric")
        set_attribute(node, "nearest_mode", "floor")
        scales = stored.get(node.input[2])
        # Scales that are computed are nearly always those of an Upsample; verification has the last word.
        if attribute(node, "mode", b"nearest") == b"nearest" and scales is not None and model.array(scales).min() < 1:
            raise UpgradeRefused("no later Resize picks the same neighbours when it shrinks")
