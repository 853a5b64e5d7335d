"""The cosines and sines that GroupQueryAttention takes for a rotary embedding: a row for every position so far.

The graph has them only for the new tokens. The tables are made at run time, so that they set no limit to the length.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from amp.graph.ops import VIEWS
from amp.graph.patterns.steps import made_by, other_input, scalar
from amp.graph.shapes.dims import Dim
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model.formats import FLOAT, INTEGERS, Array
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention.sizes import OpSizes
from amp.prepare.fusions.rotary import Rotary

_ARRANGING = VIEWS | {"Cast", "Expand", "Transpose", "Concat"}


class Wave(NamedTuple):
    """gain * op(position * frequencies)"""

    op: str
    frequencies: str
    gain: float


def angle_tables(out: Emitter, rotary: Rotary, sizes: OpSizes, keys: Dim) -> list[str]:
    half = int(rotary.shape[3]) // 2  # type: ignore[arg-type]

    def angles(frequencies: str) -> str:
        end = out.cast(out.reshape(sizes.key_count(), []), FLOAT)
        positions = out.op("Range", out.constant(0), end, out.constant(1))
        stored: Array = out.view.model.array(out.view.constants[frequencies])
        return out.op("Mul", out.reshape(positions, [-1, 1]), out.constant(stored.ravel()))

    def from_wave(wave: Wave) -> str:
        table = out.op(wave.op, out.shared(("angles", wave.frequencies, keys), lambda: angles(wave.frequencies)))
        return table if wave.gain == 1 else out.op("Mul", table, out.constant(wave.gain))

    def after_empty_rows(table: str) -> str:
        """The first sequence's rows, behind one for each cached key. Those are rotated already, so any value serves."""
        if out.shape(table)[-2] != rotary.shape[2]:
            table = out.op("Expand", table, out.op("Concat", sizes.query_count(), out.ints([1]), axis=0))
        rows = out.slice(out.reshape(table, [-1, 2 * half]), 1, 0, half)
        new = out.op("Slice", rows, out.ints([0]), sizes.query_count())
        cached = out.op("Sub", sizes.key_count(), sizes.query_count())
        return out.op("Pad", new, out.op("Concat", cached, out.ints([0, 0, 0]), axis=0))

    def whole(table: str) -> str:
        wave = _wave(out.view, table, half)
        if wave:
            return out.shared((wave, keys), lambda: from_wave(wave))
        return out.shared(("whole table", table, keys), lambda: after_empty_rows(table))

    return [whole(rotary.cos), whole(rotary.sin)]


def position_inputs(view: View, rotary: Rotary, masks: Collection[str]) -> tuple[str, ...] | None:
    """The inputs that must count on from the cache's length for these tables to be right; None if that is not enough.

    A table that is computed from the masks alone has the same rows for every sequence, once nothing is padded.
    """
    shapes, (batch, _, tokens, size) = symbolic(view).shapes, rotary.shape
    has_one_row = (1, 1, *shapes[rotary.cos])[-4] == 1
    if has_one_row and not any(_wave(view, table, int(size) // 2) for table in (rotary.cos, rotary.sin)):  # type: ignore[arg-type]
        return ()
    sources = view.upstream([rotary.cos, rotary.sin]).difference(masks)
    given = tuple(value.name for value in view.root.graph.input if value.name in sources)
    fitting = ((batch, tokens), (1, tokens), (tokens,))
    return given if all(view.elem(name) in INTEGERS and shapes.get(name) in fitting for name in given) else None


def _wave(view: View, table: str, count: int) -> Wave | None:
    """None unless the table is the cosine or sine of plain positions times stored frequencies."""
    name, gain = _before_arranging(view, table), 1.0
    scaling = made_by(view, name, "Mul")
    if scaling and (factor := scalar(view, scaling.inputs[1])) is not None:
        name, gain = _before_arranging(view, scaling.inputs[0]), factor
    function = made_by(view, name, "Cos", "Sin")
    matmul = made_by(view, _before_arranging(view, function.inputs[0]), "MatMul", "Mul") if function else None
    if function is None or matmul is None:
        return None
    for factor_name in matmul.inputs:
        frequencies = _before_arranging(view, factor_name)
        positions = _before_arranging(view, other_input(matmul, factor_name))
        is_given = any(value.name == positions for value in view.root.graph.input)
        if is_given and frequencies in view.constants and np.prod(view.constants[frequencies].dims) == count:
            return Wave(function.op, frequencies, gain)
    return None


def _before_arranging(view: View, name: str) -> str:
    while (node := made_by(view, name, *_ARRANGING)) and (node.op != "Concat" or len(set(node.inputs)) == 1):
        name = node.inputs[0]
    return name
