"""What a GPU pays for one run of a graph as it is written: kernels started, and bytes moved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from onnx import helper

from amp.graph.ops import SHAPE_READERS, VIEWS, having
from amp.graph.ops.record import Flow
from amp.graph.patterns.guarded import guarded_ifs, ways
from amp.graph.shapes.dims import estimated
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
    bytes_moved: int | None
    """What those nodes read and write, weights included. None if that rests on a guess."""


def count_traffic(view: View, input_shapes: Mapping[str, tuple[int, ...]], *, guess: bool = False) -> Traffic:
    """With `guess`, the bytes are given even where sizes do not follow from these shapes."""
    known, costs = symbolic(view), Costs(view, Measures(input_shapes=dict(input_shapes)))
    width = cache(lambda elem: helper.tensor_dtype_to_np_dtype(elem or FLOAT).itemsize)
    sizes = {name: costs.size(name) * width(kind.elem) for name, kind in view.types.items()}
    folded = set(view.constants)  # by the runtime, when it loads the model
    lengths, settled = known.lengths(input_shapes), set[str]()
    for shape, names in known.likely_shapes.items():
        if all(dim is not None and estimated(dim, lengths, 1) == estimated(dim, lengths, 1000) for dim in shape or ()):
            settled.update(names if shape is not None else ())
    kernels, moved, is_guessed = 0, 0, False
    fallbacks = {ways(node)[1] for node in guarded_ifs(view)}
    for node in (node for node in view.nodes if node.scope not in fallbacks):
        if node.inputs and not node.bodies and folded.issuperset(filter(None, node.inputs)):
            folded.update(node.outputs)
        elif node.op not in _FREE and not node.bodies and node.outputs and known.value(node.outputs[0]) is None:
            kernels += 1
            is_guessed = is_guessed or node.outputs[0] not in settled
            written = sum([sizes.get(name, 0) for name in node.outputs])
            read = [sizes.get(name, 0) for name in set(node.inputs)]
            moved += written + sum([min(size, written) for size in read] if node.op in _READ_IN_PART else read)
    return Traffic(kernels, None if is_guessed and not guess else moved)
