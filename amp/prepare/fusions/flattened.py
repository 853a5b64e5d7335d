"""A Softmax over the last axis between a Flatten and a Reshape, as raising the opset past 12 leaves it."""

from __future__ import annotations

from collections.abc import Iterator

from amp.graph.nodes import Node
from amp.graph.patterns.steps import only_reader
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model.builder import attribute
from amp.prepare.editing import Emitter
from amp.prepare.match import Kind, Lowering, Match
from amp.prepare.record import LoweringId

FORM = LoweringId("Softmax", ("no_flatten",))


def find(view: View) -> Iterator[Match]:
    for flatten in view.nodes:
        softmax = only_reader(view, flatten, "Softmax") if flatten.op == "Flatten" else None
        reshape = only_reader(view, softmax, "Reshape") if softmax else None
        if softmax and reshape and _changes_nothing(view, flatten, softmax, reshape):
            source, result = flatten.inputs[0], reshape.outputs[0]
            yield Match(Kind.SHORTCUT, result, [softmax, flatten, reshape], [_form(softmax, source, result)])


def _changes_nothing(view: View, flatten: Node, softmax: Node, reshape: Node) -> bool:
    shapes = symbolic(view).shapes
    shape = shapes.get(flatten.inputs[0])
    if not shape or shapes.get(reshape.outputs[0]) != shape or attribute(softmax.proto, "axis", -1) not in (1, -1):
        return False
    return attribute(flatten.proto, "axis", 1) in (-1, len(shape) - 1) and view.model.opset >= 13


def _form(softmax: Node, source: str, result: str) -> Lowering:
    def build(out: Emitter) -> None:
        out.op("Softmax", source, axis=-1)
        out.name_last(result, after=softmax)

    return Lowering(FORM, build)
