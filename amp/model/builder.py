"""Appending nodes to a graph, under names that collide with nothing."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, helper, numpy_helper

from amp.model import walk
from amp.model.formats import Array


class Names:
    """Hands out names that no value or node of the graph has."""

    def __init__(self, graph: GraphProto) -> None:
        self._taken = walk.value_names(graph) | {node.name for node in walk.nodes(graph)}
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


class Builder:
    """Appends to one graph, in forms that suit the model's opset."""

    def __init__(self, model: ModelProto, graph: GraphProto, names: Names) -> None:
        self.model, self.graph, self.names = model, graph, names
        self.opset = walk.opsets(model).get("", 0)
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}
        if not self.opset:
            self.opset = 13
            model.opset_import.add(domain="", version=self.opset)

    def inside(self, graph: GraphProto) -> Builder:
        return Builder(self.model, graph, self.names)

    def take_nodes(self) -> list[NodeProto]:
        """Empty the graph, so that its nodes can be put back with others between them."""
        nodes = list(self.graph.node)
        self.graph.ClearField("node")
        return nodes

    def keep(self, node: NodeProto) -> NodeProto:
        kept: NodeProto = self.graph.node.add()
        kept.CopyFrom(node)
        return kept

    def op(self, op: str, *inputs: str, to_name: str = "", **attributes: Any) -> str:
        """Append a node with one output, and return the output's name. `op` is spelt as in the lists."""
        domain, _, op_type = op.rpartition(".")
        output = to_name or self.names.fresh(f"amp_{op_type}")
        node = self.graph.node.add(op_type=op_type, input=inputs, output=[output])
        while node.input and not node.input[-1]:
            node.input.pop()
        if to_name:
            node.name = self.names.fresh(f"{to_name}_{op_type}")
        if domain:
            node.domain = domain
            if domain not in walk.opsets(self.model):
                self.model.opset_import.add(domain=domain, version=1)
        for key, value in attributes.items():
            if type(value) is int:  # the common case, five times faster than the helper
                node.attribute.add(name=key, type=AttributeProto.INT, i=value)
            else:
                node.attribute.append(helper.make_attribute(key, value))
        return output

    def cast(self, name: str, elem_type: int, to_name: str = "") -> str:
        return self.op("Cast", name, to_name=to_name, to=int(elem_type))

    def constant(self, value: Array | float | list[int] | list[float], dtype: type = np.float32) -> str:
        array: Array = np.asarray(value, dtype)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.names.fresh("amp_constant")
            self.graph.initializer.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

    def ints(self, value: int | list[int]) -> str:
        return self.constant(value, np.int64)

    def reshape(self, name: str, shape: list[int]) -> str:
        return self.op("Reshape", name, self.ints(shape))

    def reduce(self, op_type: str, name: str, axes: list[int] | None = None, *, keepdims: int = 0) -> str:
        """ReduceMin or ReduceMax, by default over all axes."""
        if axes is None:
            return self.op(op_type, name, keepdims=keepdims)
        if self.opset < 18:
            return self.op(op_type, name, axes=axes, keepdims=keepdims)
        return self.op(op_type, name, self.ints(axes), keepdims=keepdims)

    def on_axes(self, op_type: str, name: str, axes: list[int]) -> str:
        """Squeeze or Unsqueeze."""
        return self.op(op_type, name, axes=axes) if self.opset < 13 else self.op(op_type, name, self.ints(axes))

    def slice(self, name: str, axis: int, start: int, end: int) -> str:
        if self.opset < 10:
            return self.op("Slice", name, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", name, self.ints([start]), self.ints([end]), self.ints([axis]))

    def sizes(self, name: str, axes: int | list[int]) -> str:
        """The sizes of some of a tensor's axes, at run time."""
        return self.op("Gather", self.op("Shape", name), self.ints(axes))

    def positions(self, count: str) -> str:
        """0, 1, ... up to `count`. onnxruntime's own Range serves the opsets that have none."""
        return self.op("Range" if self.opset >= 11 else "com.microsoft.Range", self.ints(0), count, self.ints(1))


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    for candidate in node.attribute[:]:
        if candidate.name == name:
            return helper.get_attribute_value(candidate)
    return default


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    made = helper.make_attribute(name, value)
    for candidate in node.attribute:
        if candidate.name == name:
            candidate.CopyFrom(made)
            return
    node.attribute.append(made)
