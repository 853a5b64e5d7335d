"""The matmuls and biases that make the queries, keys and values, where a fused op can take them in."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from onnx import helper

from amp.graph.nodes import Node
from amp.graph.ops import DOT_PRODUCTS, SHAPE_READERS
from amp.graph.ops.moves import slices
from amp.graph.patterns.steps import is_read_only_by, made_by, readers_of
from amp.graph.shapes.layouts import REARRANGING
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import Step, View
from amp.model.builder import attribute
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention.arranging import FLAT
from amp.prepare.fusions.attention.heads import Operand
from amp.prepare.fusions.attention.packing import side_by_side, stacked
from amp.prepare.fusions.biases import split_bias

QUANTISED = "com.microsoft.MatMulNBits"
_GROUP_INDEX = 4  # the one input of MatMulNBits that does not have a row for each column of the result


class Projection(NamedTuple):
    unbiased: str
    bias: str
    """Empty if there is none."""
    width: int
    nodes: tuple[Node, ...]


def projection(view: View, operand: Operand) -> Projection | None:
    """The operand, before any rotary embedding, apart from its bias. None unless it was made in the op's layout."""
    if not operand.stop.layout.is_as(operand.axes) or operand.repeats > 1 or not operand.stop.is_private:
        return None
    name, sizes = operand.stop.name, operand.stop.layout.sizes
    width, biased = sizes["H"] * sizes["D"], split_bias(view, name, readers_of(view, name))
    assert isinstance(width, int)
    return Projection(biased.value, biased.bias, width, (biased.node,)) if biased else Projection(name, "", width, ())


def matmul_of(view: View, part: Projection) -> Node | None:
    """The matmul with stored weights that makes this projection and nothing else."""
    matmul = made_by(view, part.unbiased, "MatMul", QUANTISED)
    if matmul is None or not _has_stored_weights(view, matmul):
        return None
    return matmul if not part.nodes or is_read_only_by(view, part.unbiased, part.nodes) else None


def sole_matmul(view: View, operand: Operand) -> Node | None:
    """The matmul that makes the operand, with at most a bias after it, if it goes once the operand is made anew."""
    part = projection(view, operand) if operand.axes == FLAT and not operand.rotary else None
    return matmul_of(view, part) if part and part.unbiased not in view.once(_measured) else None


def _measured(view: View) -> set[str]:
    """The values that stay computed for the sake of a size, read from them or from their heads."""
    sized = [node.inputs[0] for node in view.nodes if node.op in SHAPE_READERS]
    return view.upstream(sized, lambda edge: edge.node.op in REARRANGING or edge.node.op == "Add")


def nearest_matmul(view: View, name: str) -> Node | None:
    """The one matmul that the value is made from, by way of biases, norms and reshapes."""

    def is_after_a_matmul(edge: Step) -> bool:
        is_sum_of_tensors = edge.node.op == "Add" and not any(read in view.constants for read in edge.node.inputs)
        return edge.node.op not in DOT_PRODUCTS and not is_sum_of_tensors

    makers = {view.producer.get(value) for value in view.upstream([name], is_after_a_matmul)}
    matmuls = [node for node in makers if node and node.op in DOT_PRODUCTS]
    return matmuls[0] if len(matmuls) == 1 else None


def cut_from(view: View, parts: Sequence[Projection]) -> str:
    """The tensor that is these parts side by side, if a Split or Slices cut them from it; otherwise empty."""
    known = symbolic(view)
    cuts = [cut for part in parts if not part.bias and (cut := made_by(view, part.unbiased, "Split", "Slice"))]
    if not cuts or len(cuts) < len(parts) or len({cut.inputs[0] for cut in cuts}) > 1:
        return ""
    whole, widths = cuts[0].inputs[0], [part.width for part in parts]
    if known.shapes.get(whole) != (*known.shapes[parts[0].unbiased][:-1], sum(widths)):
        return ""
    if cuts[0].outputs == tuple(part.unbiased for part in parts):
        return whole
    for cut, start in zip(cuts, accumulate([0, *widths]), strict=False):
        values = [known.value(name) for name in cut.inputs]
        if cut.op != "Slice" or any(value is None for value in values[1:]):
            return ""
        if [(first, step) for axis, first, _, step in slices(cut, values) if axis in (-1, 2)] != [(start, 1)]:
            return ""
    return whole


def packable(view: View, candidates: Sequence[Node | None]) -> tuple[Node, ...]:
    """The matmuls, if they can be one: they read the same tensor, and weights that differ only in their width."""
    matmuls = tuple(node for node in dict.fromkeys(candidates) if node and _has_stored_weights(view, node))
    if len(matmuls) < len(candidates):
        return ()

    def kind(node: Node) -> tuple[object, ...]:
        settings = sorted(given.SerializeToString() for given in node.proto.attribute if given.name != "N")
        stored = [view.constants[name] for name in node.inputs[1:] if name]
        layouts = [(tensor.data_type, len(tensor.dims)) for tensor in stored]
        return node.op, node.inputs[0], node.scope, *map(bool, node.inputs), *settings, *layouts

    return matmuls if len(set(map(kind, matmuls))) == 1 else ()


def width_of(view: View, matmul: Node) -> int:
    return int(attribute(matmul.proto, "N") or view.constants[matmul.inputs[1]].dims[1])


def joined_bias(out: Emitter, parts: Sequence[Projection]) -> str:
    return side_by_side(out, [part.bias for part in parts], [part.width for part in parts], ())


def joined_weight(out: Emitter, matmuls: Sequence[Node]) -> str:
    names = [matmul.inputs[1] for matmul in matmuls]
    rows = out.view.constants[names[0]].dims[0]
    return side_by_side(out, names, [width_of(out.view, matmul) for matmul in matmuls], (rows,))


def packed_matmul(out: Emitter, matmuls: Sequence[Node], source: str, parts: Sequence[Projection]) -> str:
    """Their results side by side, from one matmul, with the biases of `parts`. Both branches of an If share it."""
    packed = out.shared(("packed", source, *matmuls), lambda: _one_matmul(out, matmuls, source))
    if not any(part.bias for part in parts):
        return packed
    return out.shared(("biased", packed), lambda: out.op("Add", packed, joined_bias(out, parts)))


def _one_matmul(out: Emitter, matmuls: Sequence[Node], source: str) -> str:
    first = matmuls[0]
    if first.op != QUANTISED:
        return out.op("MatMul", source, joined_weight(out, matmuls))
    ports = zip(*(matmul.inputs[1:] for matmul in matmuls), strict=True)
    weights = [stacked(out, names) if names[0] else "" for names in ports]
    settings = {given.name: helper.get_attribute_value(given) for given in first.proto.attribute}
    settings["N"] = sum(width_of(out.view, matmul) for matmul in matmuls)
    return out.op(QUANTISED, source, *weights, **settings)


def remake_packed(out: Emitter, matmuls: Sequence[Node], *, with_biases: bool) -> None:
    """Make their results anew, with one matmul and a Split. `with_biases` takes along the Adds after them."""
    parts = [_with_its_bias(out.view, matmul) for matmul in matmuls]
    results = [part.nodes[0].outputs[0] if with_biases and part.bias else part.unbiased for part in parts]
    source = matmuls[0].inputs[0]
    out.shared(("remade", *matmuls), lambda: _split(out, matmuls, source, results, with_biases=with_biases))
    out.annotate(*results)


def one_of_packed(out: Emitter, matmul: Node, matmuls: Sequence[Node], source: str, *, with_biases: bool) -> str:
    """What one of the matmuls makes of another tensor. They are all made together, the first time."""

    key = ("packed", source, with_biases, *matmuls)
    results = [out.shared((key, node), lambda: out.names.fresh("amp_projection")) for node in matmuls]
    out.shared(key, lambda: _split(out, matmuls, source, results, with_biases=with_biases))
    return results[matmuls.index(matmul)]


def _split(out: Emitter, matmuls: Sequence[Node], source: str, results: list[str], *, with_biases: bool) -> str:
    parts = [_with_its_bias(out.view, node) for node in matmuls]
    packed = packed_matmul(out, matmuls, source, parts if with_biases else ())
    widths = [part.width for part in parts]
    if out.opset < 13:
        out.define("Split", [packed], results, axis=-1, split=widths)
    else:
        out.define("Split", [packed, out.ints(widths)], results, axis=-1)
    return results[0]


def made_from(out: Emitter, matmul: Node, source: str) -> str:
    """The same matmul, of another tensor."""
    settings = {given.name: helper.get_attribute_value(given) for given in matmul.proto.attribute}
    return out.op(matmul.op, source, *matmul.inputs[1:], **settings)


def _with_its_bias(view: View, matmul: Node) -> Projection:
    name, width = matmul.outputs[0], width_of(view, matmul)
    for add in readers_of(view, name):
        result = add.outputs[0]
        biased = split_bias(view, result, readers_of(view, result))
        if biased and add.scope is matmul.scope and is_read_only_by(view, name, [add]):
            return Projection(name, biased.bias, width, (add,))
    return Projection(name, "", width, ())


def _has_stored_weights(view: View, matmul: Node) -> bool:
    if not all(name in view.constants for name in matmul.inputs[1:] if name):
        return False
    if matmul.op == QUANTISED:
        is_reordered = any(matmul.inputs[_GROUP_INDEX : _GROUP_INDEX + 1])
        return not is_reordered and not attribute(matmul.proto, "weight_prepacked")
    return matmul.op == "MatMul" and len(view.constants[matmul.inputs[1]].dims) == 2
