"""Taking a model to a later opset with onnx's converter, and making up for what that gets wrong."""

from __future__ import annotations

from dataclasses import replace

from onnx import GraphProto, NodeProto, helper, version_converter

from amp.errors import InputError, one_line
from amp.model import walk
from amp.model.builder import attribute, set_attribute
from amp.model.checker import HIDDEN_DOMAIN, ONNX_ERRORS, hide_unregistered_ops, new_fault
from amp.model.model import Model
from amp.model.structure import make_names_unique


class UpgradeRefused(InputError):
    """The model cannot be taken to that opset."""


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
    except ONNX_ERRORS as error:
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
