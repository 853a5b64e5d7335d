"""Keeping onnxruntime from giving a cache that a Cast makes, and the longer one that follows, the same buffer."""

from __future__ import annotations

from onnx import helper

from amp.graph.patterns.cache_buffers import caches_in_one_buffer
from amp.model import walk
from amp.model.builder import attribute
from amp.model.model import Model


def declare_longer_caches(model: Model) -> None:
    """Edits the model: each such cache gets a length that no other tensor has."""
    for graph in walk.graphs(model.proto.graph):
        for old, new in list(caches_in_one_buffer(graph)):
            maker = next(node for node in graph.node if old in node.output)
            if maker.op_type == "Cast":
                declared = next((value for value in graph.value_info if value.name == new), None)
                longer = helper.make_tensor_value_info(new, attribute(maker, "to"), [None, None, f"{new}_length", None])
                (declared or graph.value_info.add()).CopyFrom(longer)
