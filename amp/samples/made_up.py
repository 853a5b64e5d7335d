"""Seeded inputs for a model that comes without samples."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, ValueInfoProto, helper

from amp.choices import Origin
from amp.errors import InputError, unknown
from amp.graph.ops import MOVES
from amp.graph.view import Step, View
from amp.model.builder import attribute
from amp.model.formats import FLOAT_TYPES, Array
from amp.samples.samples import Samples, describe, required_inputs

MAX_ELEMENTS = 1 << 28
_COUNT = 3
_LENGTHS = (16, 64, 224, 1)  # for dynamic axes: a sentence, images that survive strides, a single step
# For ops that look things up: the position of each input of ids, and of its table.
_TABLES = {"Gather": {1: 0}, "com.microsoft.EmbedLayerNormalization": {0: 2, 1: 4}}


def candidates(view: View, shapes: Mapping[str, Sequence[int]]) -> Iterator[Samples]:
    """Sets of samples, likeliest first, for the caller to try until the model runs on one."""
    inputs = required_inputs(view.model)
    for name in shapes:
        if name not in (value.name for value in inputs):
            raise unknown("input", name, (value.name for value in inputs), where="--shape")
    tried: list[dict[str, list[int]]] = []
    for length in _LENGTHS:
        chosen = _shapes(inputs, shapes, length)
        total = sum(map(math.prod, chosen.values()))
        if total > MAX_ELEMENTS and not tried:
            raise InputError(
                f"{view.model.label}: made-up inputs would hold {total} elements, and the limit is "
                f"{MAX_ELEMENTS}; pass --data, a smaller --shape, or --no-verify"
            )
        if chosen in tried or total > MAX_ELEMENTS:
            continue
        tried.append(chosen)
        for positive in (False, True):
            samples, random = Samples(view.model, Origin.MADE_UP), np.random.default_rng(0)
            for index in range(_COUNT):
                maker = _Maker(view, random, positive, length, index)
                samples.add("a made-up input", {v.name: maker.value(v.name, v.type, chosen[v.name]) for v in inputs})
            yield samples


def _shapes(inputs: list[ValueInfoProto], given: Mapping[str, Sequence[int]], length: int) -> dict[str, list[int]]:
    """Axes that share a name share a size, also with those that the user gave."""
    named: dict[str, int] = {}
    shapes = {}
    for value in sorted(inputs, key=lambda value: value.name not in given):
        declared = value.type
        while declared.WhichOneof("value") in ("sequence_type", "optional_type"):
            declared = getattr(declared, str(declared.WhichOneof("value"))).elem_type
        dims = declared.tensor_type.shape.dim
        if value.name in given:
            shapes[value.name] = list(given[value.name])
            named.update(
                {dim.dim_param: size for dim, size in zip(dims, given[value.name], strict=False) if dim.dim_param}
            )
            continue
        if not declared.tensor_type.HasField("shape"):
            raise InputError(f"cannot make up a value for {describe(value)}; pass --shape {value.name}=... or --data")
        shapes[value.name] = []
        for axis, dim in enumerate(dims):
            guess = 1 if axis == 0 else length
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                guess = dim.dim_value
            elif dim.dim_param:
                guess = named.setdefault(dim.dim_param, guess)
            shapes[value.name].append(guess)
    return shapes


class _Maker:
    def __init__(self, view: View, random: np.random.Generator, positive: bool, length: int, index: int) -> None:
        self._view, self._random, self._positive, self._length, self._index = (
            view,
            random,
            positive,
            length,
            index,
        )

    def value(self, name: str, declared: TypeProto, shape: list[int]) -> Any:
        if declared.HasField("optional_type"):
            return self.value(name, declared.optional_type.elem_type, shape)
        if declared.HasField("sequence_type"):
            return [self.value(name, declared.sequence_type.elem_type, shape) for _ in range(2)]
        elem = declared.tensor_type.elem_type
        if elem == TensorProto.STRING:
            return np.full(shape, "a", object)
        return np.asarray(self._numbers(name, elem, shape)).astype(helper.tensor_dtype_to_np_dtype(elem))

    def _numbers(self, name: str, elem: int, shape: list[int]) -> Array:
        random = self._random
        if elem == TensorProto.BOOL:  # a mask is all true; a switch is tried both ways
            return np.full(shape, math.prod(shape) > 1 or self._index % 2 == 0)
        if "mask" in name.lower():
            return np.ones(shape)
        if elem in FLOAT_TYPES:
            return random.uniform(0.1, 1, shape) if self._positive else random.standard_normal(shape, np.float32)
        if rows := self._table_rows(name):
            return random.integers(0, min(rows, np.iinfo(helper.tensor_dtype_to_np_dtype(elem)).max), shape)
        if elem in (TensorProto.UINT8, TensorProto.INT8):
            return random.integers(0, 128, shape)
        return np.full(shape, self._length if "len" in name.lower() and not self._positive else 1)

    def _table_rows(self, name: str) -> int | None:
        """The size of the smallest table in which this input looks things up."""
        view, sizes = self._view, []

        def carries_ids(step: Step) -> bool:
            return step.node.op in (*MOVES, "Cast") and step.source == step.node.inputs[0]

        for ids in view.downstream([name], carries_ids):
            for node in view.readers.get(ids, []):
                position = _TABLES.get(node.op, {}).get(node.inputs.index(ids))
                if position is not None and node.inputs[position] in view.shapes:
                    sizes.append(view.shapes[node.inputs[position]][attribute(node.proto, "axis", 0)])
        return min(filter(None, sizes), default=None)
