"""The weights that an application gives to onnxruntime through its SessionOptions, and not in the model's file."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, field
from typing import Any

import onnxruntime
from onnx import ModelProto, TensorProto, helper
from onnx.external_data_helper import ExternalDataInfo

from amp.errors import InputError
from amp.model import walk
from amp.model.model import embed
from amp.runtime.providers import CPU


@dataclass
class GivenWeights:
    values: dict[str, Any] = field(default_factory=dict)
    """OrtValues, by the name of the initializer that each replaces."""
    files: dict[str, Any] = field(default_factory=dict)
    """Buffers, by the name of the data file that each stands for."""

    def __bool__(self) -> bool:
        return bool(self.values or self.files)

    def put_into(self, proto: ModelProto) -> None:
        for tensor in walk.tensors(proto):
            if (value := self.values.get(tensor.name)) is not None:
                if value.device_name() != "cpu" or value.element_type() == TensorProto.STRING:
                    raise InputError(f"the weight {tensor.name!r} is not given as numbers in the CPU's memory")
                tensor.CopyFrom(TensorProto(name=tensor.name, data_type=value.element_type(), dims=value.shape()))
                embed(tensor, ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()))
            elif tensor.data_location == TensorProto.EXTERNAL:
                place = ExternalDataInfo(tensor)
                if place.location in self.files:
                    content = memoryview(self.files[place.location]).cast("B")[place.offset or 0 :]
                    embed(tensor, bytes(content[: place.length]))


def gives_weights(options: Any, proto: ModelProto) -> bool:
    """Options do not say what they hold. So a model is loaded with them that has only empty weights of these names."""
    empty = [TensorProto(name=each.name, data_type=each.data_type, dims=[0]) for each in proto.graph.initializer]
    shapes = [helper.make_node("Shape", [each.name], [f"{each.name}.shape"]) for each in empty]
    outputs = [helper.make_tensor_value_info(node.output[0], TensorProto.INT64, None) for node in shapes]
    graph = helper.make_graph(shapes, "weights", [], outputs, empty)
    model = helper.make_model(graph, ir_version=proto.ir_version, opset_imports=proto.opset_import)
    quiet = {
        "graph_optimization_level": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
        "optimized_model_filepath": "",
        "enable_profiling": False,
    }
    theirs = {name: getattr(options, name) for name in quiet}
    try:
        for name, setting in quiet.items():
            setattr(options, name, setting)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU]) if empty else None
        return session is not None and any(shape.tolist() != [0] for shape in session.run(None, {}))
    except Exception as error:  # onnxruntime refuses a given weight that does not fit the model's
        return "initializer" in str(error).lower()
    finally:
        for name, setting in theirs.items():
            setattr(options, name, setting)
