"""Caches that onnxruntime would try to grow in place, which throws as soon as they grow.

Its shape inference gives GroupQueryAttention's new cache the shape of the old one, and its CUDA and WebGPU kernels
may write over the old one. Where both are inner tensors, as between two Casts, they thus get one buffer, unless the
graph declares another shape for the new one.
"""

from __future__ import annotations

from collections.abc import Iterator

from onnx import GraphProto

from amp.model import walk

_PORTS = {3: 1, 4: 2}  # the old keys and values among the inputs, and the new ones among the outputs


def caches_in_one_buffer(graph: GraphProto) -> Iterator[tuple[str, str]]:
    """Each old and new cache of this graph, without its subgraphs, that would share a buffer."""
    nodes = [node for node in graph.node if walk.op_name(node) == "com.microsoft.GroupQueryAttention"]
    if not nodes:
        return
    made = {name for node in graph.node for name in node.output if name}
    outputs = {value.name for value in graph.output}
    shapes = {value.name: value.type.tensor_type.shape for value in graph.value_info}
    for node in nodes:
        for port, result in _PORTS.items():
            old, new = "".join(node.input[port : port + 1]), "".join(node.output[result : result + 1])
            is_declared = new in shapes and len(shapes[new].dim) and shapes[new] != shapes.get(old)
            if old in made and new and outputs.isdisjoint((old, new)) and not is_declared:
                yield old, new
