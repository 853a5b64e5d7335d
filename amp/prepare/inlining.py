"""Opening a model: local functions are inlined before anything looks at it."""

from __future__ import annotations

from dataclasses import replace

import onnx
import onnx.inliner
from onnx import ModelProto, helper

from amp.errors import InputError, one_line
from amp.graph.view import View
from amp.model import walk
from amp.model.checker import ONNX_ERRORS
from amp.model.load import ModelSource, load
from amp.model.model import Model
from amp.model.structure import check_and_sort, make_names_unique
from amp.prepare.freezing import without_weights_as_inputs


def open_model(source: ModelSource) -> View:
    return View(_flatten(load(source)))


def _flatten(model: Model) -> Model:
    """Inline local functions, since each call may need its own precision, and reach IR version 4."""
    if model.proto.functions:
        try:
            proto = _inlined(model)
        except ONNX_ERRORS as error:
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
        model = without_weights_as_inputs(model)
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
