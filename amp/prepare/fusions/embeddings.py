"""The sum of word, position and segment embeddings, with its layer norm."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from amp.graph.assumptions import Assumed, Assumption
from amp.graph.nodes import Node
from amp.graph.ops import MOVES
from amp.graph.patterns.norms import Norm
from amp.graph.patterns.steps import made_by, readers_of
from amp.graph.shapes.dims import Dims, broadcast
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model.builder import attribute
from amp.prepare.editing import Emitter
from amp.prepare.match import Lowering
from amp.prepare.record import LoweringId

_OP = "com.microsoft.EmbedLayerNormalization"


def embedding_lowerings(view: View, norm: Norm) -> Iterator[Lowering]:
    nodes = _sum_of_lookups(view, norm.source, list(norm.nodes))
    lookups = sorted((node for node in nodes if node.op == "Gather"), key=lambda node: -_rows(view, node))
    if len(lookups) not in (2, 3) or any(len(view.shapes.get(name or "", ())) != 1 for name in (norm.gamma, norm.beta)):
        return
    shapes = symbolic(view).shapes
    full, width = shapes.get(norm.source, ())[:-1], shapes[lookups[0].inputs[0]][1]
    # Only the position ids may be one row for the whole batch. Apart from that, the three roles are alike.
    partial = [node for node in lookups if shapes.get(node.inputs[1]) != full]
    position = partial[0] if partial else lookups[1]
    others = [node for node in lookups if node is not position]
    if len(full) != 2 or len(partial) > 1 or not _fits(shapes.get(position.inputs[1]), full):
        return
    if any(shapes[node.inputs[0]][1] != width for node in lookups):
        return

    def build(out: Emitter) -> None:
        def ids(lookup: Node) -> str:
            name = lookup.inputs[1]
            return name if view.elem(name) == TensorProto.INT32 else out.cast(name, TensorProto.INT32)

        word, segment = others[0], others[1] if len(others) > 1 else None
        inputs = [ids(word), ids(segment) if segment else "", word.inputs[0], position.inputs[0]]
        inputs += [segment.inputs[0] if segment else "", norm.gamma or "", norm.beta or "", ""]
        inputs.append("" if _counts_from_zero(view, position.inputs[1]) else ids(position))
        # The op does not load without its second output.
        out.define(_OP, inputs, [norm.result, out.names.fresh("amp_unused")], epsilon=norm.epsilon)

    # Gather counts a negative id from the table's end, and the op does not.
    copied = view.upstream((node.inputs[1] for node in lookups), lambda step: step.node.op in (*MOVES, "Cast"))
    given = tuple(value.name for value in view.root.graph.input if value.name in copied)
    yield Lowering(
        LoweringId(_OP), build, (_OP,), nodes, assumes=(Assumption(Assumed.NO_NEGATIVE_IDS, given),) * bool(given)
    )


def _sum_of_lookups(view: View, name: str, readers: list[Node], adds: int = 2) -> list[Node]:
    """The Adds and Gathers that make the value; none if anything else takes part, or reads a part."""
    node = made_by(view, name, "Add", "Gather")
    if node is None or name in view.outputs or not set(readers_of(view, name)) <= set(readers):
        return []
    if node.op == "Gather":
        table = view.constants.get(node.inputs[0])
        return [node] if table and len(table.dims) == 2 and attribute(node.proto, "axis", 0) == 0 else []
    parts = [_sum_of_lookups(view, term, [node], adds - 1) if adds else [] for term in node.inputs]
    return [node, *parts[0], *parts[1]] if all(parts) else []


def _rows(view: View, lookup: Node) -> int:
    return int(view.constants[lookup.inputs[0]].dims[0])


def _fits(positions: Dims | None, full: Dims) -> bool:
    if positions is None or len(positions) != 2 or positions[0] not in (1, full[0]):
        return False
    return positions[1] == full[1] or (positions[1] != 1 and broadcast(positions[1], full[1]) == full[1])


def _counts_from_zero(view: View, name: str) -> bool:
    """Whether the ids are the start of a stored 0, 1, 2, ..., which is what the op assumes without any."""
    part = made_by(view, name, "Slice")
    if part is None or len(part.inputs) < 4 or part.inputs[0] not in view.constants:
        return False
    start, axes, *steps = (symbolic(view).numbers(read) for read in (part.inputs[1], *part.inputs[3:]))
    stored = view.model.array(view.constants[part.inputs[0]])
    is_prefix = np.all(start == 0) and np.all(axes == 1) and all(np.all(step == 1) for step in steps)
    return bool(is_prefix) and np.array_equal(stored, np.arange(stored.size)[None])
