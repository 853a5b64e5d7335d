"""The twin as it stands in for a 16-bit file in an application: it takes and gives what the file does."""

from __future__ import annotations

from onnx import AttributeProto, ModelProto, TensorProto

from amp.errors import InputError
from amp.graph.types import TYPE_ATTRIBUTES, tensor_type_of
from amp.graph.view import View
from amp.model import walk
from amp.model.builder import attribute
from amp.model.formats import LOW_TYPES
from amp.model.model import Model
from amp.policy.targets import Arithmetic
from amp.runtime.adapters import with_captured_casts_shielded, with_interface_types
from amp.runtime.twin import make_twin

_SEQUENCE_MAP_SINCE = 17


def low_formats_in(proto: ModelProto) -> list[str]:
    """The names of the 16-bit formats that a model uses. Nothing else is asked of it, as it may be fp32."""
    nodes = [*walk.nodes(proto.graph), *(node for function in proto.functions for node in function.node)]
    used = {tensor.data_type for tensor in walk.tensors(proto)}
    if any(attribute(node, "accuracy_level") for node in nodes):
        # Only the real kernel rounds its activations. Where 16 bits are mere storage, it shows more than a twin.
        computed_on = {name for node in nodes if node.op_type != "Cast" for name in node.input}
        used = {tensor.data_type for tensor in walk.tensors(proto) if tensor.name in computed_on}
    used.update(tensor.elem_type for value in proto.graph.input if (tensor := tensor_type_of(value.type)) is not None)
    for node in nodes:
        used.update(
            each.i for each in node.attribute if each.type == AttributeProto.INT and each.name in TYPE_ATTRIBUTES
        )
    return [fmt.name for elem, fmt in LOW_TYPES.items() if elem in used]


def stand_in(view: View, arithmetic: Arithmetic) -> Model:
    """Run it with graph optimisation off. Its random ops stay random."""
    twin = with_interface_types(make_twin(view, arithmetic), _low_interface(view.model))
    _restore_defaults(twin, view.model)
    return with_captured_casts_shielded(twin)


def _low_interface(model: Model) -> dict[str, int]:
    types = {}
    for value in (*model.proto.graph.input, *model.proto.graph.output):
        tensor = tensor_type_of(value.type)
        if tensor is None or tensor.elem_type not in LOW_TYPES:
            continue
        is_sequence = value.type.sequence_type.elem_type.HasField("tensor_type")
        if not (value.type.HasField("tensor_type") or (is_sequence and model.opset >= _SEQUENCE_MAP_SINCE)):
            raise InputError(
                f"{model.label}: it cannot be emulated, since {value.name!r} is a 16-bit optional, or a 16-bit "
                f"sequence before opset {_SEQUENCE_MAP_SINCE}; convert it with --io {value.name}=keep"
            )
        types[value.name] = tensor.elem_type
    return types


def _restore_defaults(twin: Model, original: Model) -> None:
    """A weight that is also a 16-bit input belongs before the Cast that now follows that input."""
    graph = twin.proto.graph
    inputs = {value.name for value in graph.input}
    stored: dict[str, TensorProto] = {tensor.name: tensor for tensor in original.proto.graph.initializer}
    defaults = {
        node.output[0]: node.input[0] for node in graph.node if node.op_type == "Cast" and node.input[0] in inputs
    }
    for tensor in graph.initializer:
        if tensor.name in defaults:
            tensor.CopyFrom(stored[defaults[tensor.name]])
