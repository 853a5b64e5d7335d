"""Learn the WebGPU provider's kernels by offering it one-node models: Python cannot read its registry.

An op counts when its model loads with the CPU fallback off, so a function op whose body has kernels
counts too. An op for which no valid model is built is left out of the table: Loop, Scan, the sequence
ops, and a few com.microsoft ops such as MoE.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import onnx
import onnxruntime
from onnx import helper

PROVIDER = "WebGpuExecutionProvider"
Schema: TypeAlias = Any  # onnxruntime's OpSchema, which has no type stubs

OTHER_TYPES = ("int64", "int32", "uint8", "int8", "bool", "float")  # for indices, masks and scales
BY_ATTRIBUTE_TYPE = {"INT": 1, "INTS": [1, 1], "FLOAT": 1.0, "FLOATS": [1.0], "STRING": "i->i"}
BY_ATTRIBUTE_NAME = {"bits": 4, "block_size": 32, "hidden_size": 1}
# Ops that need inputs which their schemas call optional. Without them the second aborts the process.
INPUT_COUNTS = {"Resize": 3, "EmbedLayerNormalization": 8}


def signature(schema: Schema) -> dict[str, set[str]]:
    """The parameters that can be floats, by type variable and by name, the main one first.

    The main one is the first output or, where that is no float (Shape, Less), the first float input.
    Kernels usually constrain a type variable, but some name a parameter instead.
    """
    floats: dict[str, set[str]] = {}
    for parameter in [*schema.outputs[:1], *schema.inputs]:
        if any("(float)" in t or "(float16)" in t for t in parameter.types):
            floats[parameter.typeStr] = floats[parameter.name] = parameter.types
    return floats


def parameters(schema: Schema) -> tuple[list[Any], list[Any]]:
    """The fewest inputs and outputs that make a node."""
    inputs = INPUT_COUNTS.get(schema.name, max(schema.min_input, 1))
    outputs = len(schema.outputs) if schema.name in INPUT_COUNTS else max(schema.min_output, 1)
    return schema.inputs[:inputs], schema.outputs[:outputs]


def typings(schema: Schema, element: str) -> Iterator[dict[str, int]]:
    """Ways to bind the schema's type variables, with `element` for the main one."""
    main = next(iter(signature(schema)))
    choices = {}
    for parameter in itertools.chain(*parameters(schema)):
        names = [element] if parameter.typeStr == main else [element, *OTHER_TYPES]
        choices[parameter.typeStr] = [name for name in names if f"tensor({name})" in parameter.types]
    for chosen in itertools.product(*choices.values()):
        yield {v: onnx.TensorProto.DataType.Value(n.upper()) for v, n in zip(choices, chosen, strict=True)}


def attributes(schema: Schema, result: int) -> Iterator[tuple[str, Any]]:
    """Values for the attributes that a node needs, to load and to yield the element type `result`."""
    value = helper.make_tensor("value", result, [1], [0])
    for name, attribute in schema.attributes.items():
        if name in ("to", "dtype"):
            yield name, result
        elif attribute.type.name == "TENSOR":
            yield name, value
        elif attribute.type.name == "GRAPH":
            output = helper.make_tensor_value_info("value", result, None)
            yield name, helper.make_graph([], name, [], [output], [value])
        elif name in BY_ATTRIBUTE_NAME:
            yield name, BY_ATTRIBUTE_NAME[name]
        elif attribute.required:
            yield name, BY_ATTRIBUTE_TYPE.get(attribute.type.name)


def one_node_model(schema: Schema, opset: int, types: Mapping[str, int]) -> onnx.ModelProto:
    inputs, outputs = (
        [helper.make_tensor_value_info(f"{side}{i}", types[p.typeStr], None) for i, p in enumerate(group)]
        for side, group in zip("xy", parameters(schema), strict=True)
    )
    node = helper.make_node(
        schema.name,
        [value.name for value in inputs],
        [value.name for value in outputs],
        domain=schema.domain,
        **dict(attributes(schema, outputs[0].type.tensor_type.elem_type)),
    )
    opsets = {"": 21, schema.domain: opset}
    return helper.make_model(
        helper.make_graph([node], "probe", inputs, outputs),
        opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()],
        ir_version=10,
    )


def has_webgpu_kernel(schema: Schema, opset: int, element: str) -> bool:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_session_config_entry("ep.webgpuexecutionprovider.preserveDevice", "1")  # start it once
    for types in typings(schema, element):
        model = one_node_model(schema, opset, types).SerializeToString()
        try:
            onnxruntime.InferenceSession(model, options, [PROVIDER], enable_fallback=False)
        except Exception:  # a refusal; onnxruntime's errors share no narrower base
            continue
        return True
    return False
