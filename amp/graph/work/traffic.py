"""What a GPU pays for one run of a graph as it is written: kernels started, and bytes moved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from onnx import helper

from amp.graph.ops import SHAPE_READERS, VIEWS, having
from amp.graph.ops.record import Flow
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.graph.work.costs import Costs, Measures
from amp.model.formats import FLOAT

_FREE = VIEWS | SHAPE_READERS | {"Constant"}
_READ_IN_PART = having(Flow.READS_PART)


@dataclass(frozen=True)
class Traffic:
    kernels: int
    """One for each node that touches memory, though a fused op may start a few. A loop's body counts once."""
    bytes_moved: int
    """What those nodes read and write, weights included."""


def count_traffic(view: View, input_shapes: Mapping[str, tuple[int, ...]]) -> Traffic:
    """The axes of inputs that have no shape here are guessed."""
    known, costs = symbolic(view), Costs(view, Measures(input_shapes=dict(input_shapes)))
    width = cache(lambda elem: helper.tensor_dtype_to_np_dtype(elem or FLOAT).itemsize)
    sizes = {name: costs.size(name) * width(kind.elem) for name, kind in view.types.items()}
    folded = set(view.constants)  # by the runtime, when it loads the model
    kernels = moved = 0
    for node in view.nodes:
        if node.inputs and not node.bodies and folded.issuperset(filter(None, node.inputs)):
            folded.update(node.outputs)
        elif node.op not in _FREE and not node.bodies and node.outputs and known.value(node.outputs[0]) is None:
            kernels += 1
            written = sum([sizes.get(name, 0) for name in node.outputs])
            read = [sizes.get(name, 0) for name in set(node.inputs)]
            moved += written + sum([min(size, written) for size in read] if node.op in _READ_IN_PART else read)
    return Traffic(kernels, moved)
