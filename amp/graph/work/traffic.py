"""What a GPU pays for one run of a graph as it is written: kernels started, and bytes moved."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from onnx import helper

from amp.graph.nodes import Node
from amp.graph.ops import LOOKUPS, SHAPE_READERS, VIEWS
from amp.graph.shapes.dims import estimated
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.graph.work.costs import GUESSED_AXIS
from amp.model.formats import FLOAT

_FREE = VIEWS | SHAPE_READERS | {"Constant"}
_READ_IN_PART = LOOKUPS | {"Slice", "com.microsoft.EmbedLayerNormalization"}


@dataclass(frozen=True)
class Traffic:
    kernels: int
    """One for each node that touches memory, though a fused op may start a few. A loop's body counts once."""
    bytes_moved: int
    """What those nodes read and write, weights included."""


def count_traffic(view: View, input_shapes: Mapping[str, tuple[int, ...]]) -> Traffic:
    """The axes of inputs that have no shape here are guessed."""
    known, sizes = symbolic(view), _bytes(view, input_shapes)
    folded = set(view.constants)  # by the runtime, when it loads the model
    kernels = moved = 0
    for node in view.nodes:
        if node.inputs and not node.bodies and folded.issuperset(filter(None, node.inputs)):
            folded.update(node.outputs)
        elif node.op not in _FREE and not node.bodies and node.outputs and known.value(node.outputs[0]) is None:
            kernels += 1
            moved += _moved(node, sizes)
    return Traffic(kernels, moved)


def _moved(node: Node, sizes: Mapping[str, int]) -> int:
    written = sum(sizes.get(name, 0) for name in node.outputs)
    read = [sizes.get(name, 0) for name in set(node.inputs)]
    return written + sum(min(size, written) if node.op in _READ_IN_PART else size for size in read)


def _bytes(view: View, input_shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    shapes = symbolic(view).shapes
    axes = {}
    for name, shape in input_shapes.items():
        for dim, size in zip(shapes.get(name, ()), shape, strict=False):
            if not isinstance(dim, int):
                axes[dim.terms[0][0][0].name] = size
    by_shape = {shape: math.prod(estimated(dim, axes, GUESSED_AXIS) for dim in shape) for shape in set(shapes.values())}
    counts = {name: by_shape[shape] for name, shape in shapes.items()}
    for node in view.nodes:  # a result of unknown shape is taken to be as large as the data that it is made from
        for name in filter(None, node.outputs):
            if name not in counts:
                data = [counts.get(read, 0) for read in node.inputs if read not in view.constants]
                counts[name] = max(data, default=0)
    return {
        name: count * helper.tensor_dtype_to_np_dtype(view.elem(name) or FLOAT).itemsize
        for name, count in counts.items()
    }
