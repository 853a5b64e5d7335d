"""What a GPU pays for one run of a graph as it is written: kernels started, and bytes moved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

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

    def bytes_of(name: str) -> int:
        return costs.size(name) * helper.tensor_dtype_to_np_dtype(view.elem(name) or FLOAT).itemsize if name else 0

    folded = set(view.constants)  # by the runtime, when it loads the model
    kernels = moved = 0
    for node in view.nodes:
        if node.inputs and not node.bodies and folded.issuperset(filter(None, node.inputs)):
            folded.update(node.outputs)
        elif node.op not in _FREE and not node.bodies and node.outputs and known.value(node.outputs[0]) is None:
            kernels += 1
            written, read = sum(map(bytes_of, node.outputs)), map(bytes_of, set(node.inputs))
            moved += written + sum(min(size, written) if node.op in _READ_IN_PART else size for size in read)
    return Traffic(kernels, moved)
