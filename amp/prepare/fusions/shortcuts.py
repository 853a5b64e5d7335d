"""Nodes that change nothing, or that compute again what is already there.

Exporters leave many of both inside attention, where they would hide its pattern, or keep alive a tensor of
which only the size is read. Models without a Softmax or a norm are left as they are.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping
from functools import partial

import numpy as np

from amp.graph.nodes import Node
from amp.graph.ops import NORMS, RANDOM
from amp.graph.ops.moves import slices
from amp.graph.patterns.steps import made_by, only_reader, scalar
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model.builder import attribute
from amp.prepare.editing import Emitter
from amp.prepare.match import Kind, Lowering, Match
from amp.prepare.record import LoweringId

ID = LoweringId("bypass")
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def find(view: View, same: Mapping[str, str]) -> Iterator[Match]:
    for name, other in same.items():
        # The others go by themselves, once their readers have gone.
        if any(reader.outputs[0] not in same for reader in view.readers.get(name, []) if reader.outputs):
            yield Match(Kind.SHORTCUT, name, [view.producer[name]], [_bypass(name, other)])


def flattened_softmaxes(view: View) -> Iterator[Match]:
    """A Softmax over the last axis between a Flatten and a Reshape, as raising the opset past 12 leaves it."""
    for flatten in view.nodes if view.model.opset >= 13 else ():
        softmax = only_reader(view, flatten, "Softmax") if flatten.op == "Flatten" else None
        reshape = only_reader(view, softmax, "Reshape") if softmax else None
        shape = symbolic(view).shapes.get(flatten.inputs[0]) if reshape else None
        if not (softmax and reshape and shape) or symbolic(view).shapes.get(reshape.outputs[0]) != shape:
            continue
        axes = attribute(flatten.proto, "axis", 1), attribute(softmax.proto, "axis", -1)
        if axes[0] in (-1, len(shape) - 1) and axes[1] in (-1, 1):
            build = partial(_softmax_alone, softmax, flatten.inputs[0], reshape.outputs[0])
            yield Match(Kind.SHORTCUT, reshape.outputs[0], [softmax, flatten, reshape], [Lowering(ID, build)])


def _softmax_alone(softmax: Node, source: str, result: str, out: Emitter) -> None:
    out.op("Softmax", source, axis=-1)
    out.name_last(result, after=softmax)


def equals(view: View, kept: Collection[str]) -> dict[str, str]:
    """For each value that equals an earlier one on every input, and that need not be kept, that one."""
    same: dict[str, str] = {}
    if not any(node.op in NORMS or node.op in ("Softmax", "ReduceMean") for node in view.nodes):
        return same
    first: dict[Hashable, str] = {}
    for node in view.nodes:
        if len(node.outputs) != 1 or node.bodies or node.op == "Constant" or node.signature is None:
            continue
        name = node.outputs[0]
        other = passed_on(view, node) or first.setdefault(_identity(view, node, same), name)
        if other != name and name not in view.outputs and name not in kept:
            same[name] = same.get(other, other)
    return same


def _bypass(name: str, other: str) -> Lowering:
    def build(out: Emitter) -> None:
        out.aliases[name] = other

    return Lowering(ID, build)


def passed_on(view: View, node: Node) -> str | None:
    """The input that the node gives out unchanged."""
    known, source = symbolic(view), next(iter(node.inputs), "")
    if node.op == "Identity" or (node.op == "Dropout" and len(node.inputs) == 1):
        return source if view.model.opset >= 7 else None
    if node.op == "Dropout":
        is_training = view.small_constant(node.inputs[2]) if any(node.inputs[2:]) else np.array(False)
        return source if is_training is not None and not is_training.any() else None
    if node.op == "Concat":
        filled = [name for name in node.inputs if 0 not in known.shapes.get(name, ())]
        return filled[0] if len(filled) == 1 else None
    if node.op == "Cast":
        return source if source in view.types and view.types[source] == view.types.get(node.outputs[0]) else None
    if node.op in _NEUTRAL and scalar(view, node.inputs[1]) != _NEUTRAL[node.op]:
        return None
    if node.op == "Slice":
        values = [known.value(name) for name in node.inputs]
        if any(value is None for value in values[1:]) or any(step != 1 for *_, step in slices(node, values)):
            return None
    elif node.op == "Reshape" and made_by(view, source, "Cast"):
        return None  # it may be amp's own guard against onnxruntime's optimiser
    elif node.op not in ("Reshape", "Expand", *_NEUTRAL):
        return None
    shape = known.shapes.get(source)
    return source if shape is not None and shape == known.shapes.get(node.outputs[0]) else None


def _identity(view: View, node: Node, same: dict[str, str]) -> Hashable:
    """Equal for two nodes of one graph that give the same result."""
    name = node.outputs[0]
    if node.op in RANDOM:
        return name
    value = symbolic(view).value(name)
    if value is not None and None not in value.flat:
        return node.scope, view.elem(name), value.shape, tuple(value.flat)
    attributes = tuple(given.SerializeToString() for given in node.proto.attribute)
    return node.scope, node.op, attributes, tuple(_operand(view, same.get(read, read)) for read in node.inputs)


def _operand(view: View, name: str) -> Hashable:
    tensor = view.constants.get(name)
    if tensor is None or not 0 < len(tensor.raw_data) <= 64:  # larger constants are told apart by name
        return name
    return tensor.data_type, tuple(tensor.dims), tensor.raw_data
