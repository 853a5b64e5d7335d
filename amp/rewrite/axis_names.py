"""Keeping onnxruntime from believing an axis name that the model gives to sizes which may differ.

onnxruntime hands the names of the inputs' axes on through the graph, and lets tensors whose axes have the same names
share a buffer. If an encoder's and a decoder's batch are both "batch", a run on which they differ may then throw, and
whether it does depends on the nodes, which a conversion changes. A name that an inner tensor declares wins over one
that is handed on. The inputs and outputs keep theirs, since applications read them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping

from onnx import GraphProto, helper

from amp.graph.nodes import Scope
from amp.graph.patterns.guarded import has_placeholders
from amp.graph.shapes.dims import Dim, origins
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View


def name_inner_axes(view: View, scope: Scope, graph: GraphProto, versions: Callable[[str], Mapping[str, int]]) -> None:
    """Edits `graph`, which was made from the scope. `versions` gives a value's names there, with their types."""
    ambiguous = view.once(_ambiguous_names)
    if not ambiguous:
        return
    shapes, doubted = symbolic(view).shapes, origins(*(size for sizes in ambiguous.values() for size in sizes))
    declared = {value.name: value for value in graph.value_info}
    for value in declared.values():
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in ambiguous:
                dim.ClearField("dim_param")
    inner = {name for node in graph.node for name in node.output} - {value.name for value in graph.output}
    made = (name for node in scope.nodes if not has_placeholders(node) for name in node.outputs)
    values = [*(value.name for value in view.root.graph.input), *made]
    for original in values:
        shape = shapes.get(original, ())
        if doubted.isdisjoint(origins(*shape)):
            continue
        for name, elem in versions(original).items():
            if name in inner:
                own = helper.make_tensor_value_info(name, elem, [_spelt(size) for size in shape])
                (declared.get(name) or graph.value_info.add()).CopyFrom(own)


def _ambiguous_names(view: View) -> dict[str, set[Dim]]:
    """The names that stand for several sizes among the inputs' axes, with those sizes."""
    axes = [
        (dim.dim_param, value.name, axis)
        for value in view.root.graph.input
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if dim.dim_param
    ]
    if len({name for name, _, _ in axes}) == len(axes):
        return {}  # and no shapes need to be worked out
    sizes: dict[str, set[Dim]] = {}
    for name, owner, axis in axes:
        sizes.setdefault(name, set()).add(symbolic(view).shapes[owner][axis])
    return {name: found for name, found in sizes.items() if len(found) > 1}


def _spelt(size: Dim) -> int | str:
    """Equal sizes get one name, so that their tensors still share buffers."""
    return size if isinstance(size, int) else f"amp_{hashlib.sha256(str(size).encode()).hexdigest()[:10]}"
