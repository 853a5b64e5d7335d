"""Seeded inputs for a model that comes without samples."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, helper

from amp.choices import Origin
from amp.errors import unknown
from amp.graph.ops import MOVES
from amp.graph.view import Step, View
from amp.model.builder import attribute
from amp.model.formats import FLOAT_TYPES, Array
from amp.samples.axes import Axes, CannotMakeUp, Lengths
from amp.samples.samples import Samples, required_inputs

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
    axes = Axes(inputs, shapes)
    tried: list[object] = []
    for lengths in _schedules(axes.has_cache):
        chosen = [axes.shapes(one) for one in lengths]
        total = max(sum(map(math.prod, shaped.values())) for shaped, _ in chosen)
        if total > MAX_ELEMENTS and not tried:
            raise CannotMakeUp(
                f"{view.model.label}: made-up inputs would hold {total} elements, and the limit is "
                f"{MAX_ELEMENTS}; pass --data, a smaller --shape, or --no-verify"
            )
        if chosen in tried or total > MAX_ELEMENTS:
            continue
        tried.append(chosen)
        for positive in (False, True):
            samples, random = Samples(view.model, Origin.MADE_UP), np.random.default_rng(0)
            for index, (shaped, cached) in enumerate(chosen):
                maker = _Maker(view, random, positive, lengths[index].usual, index, cached if axes.has_cache else None)
                samples.add("a made-up input", {v.name: maker.value(v.name, v.type, shaped[v.name]) for v in inputs})
            yield samples


def _schedules(has_cache: bool) -> Iterator[list[Lengths]]:
    """The lengths of each sample in a set."""
    for length in _LENGTHS:
        prompt, step = Lengths(length, cached=0, new=length), Lengths(length, cached=length, new=1)
        if has_cache:
            yield [prompt, step, step]
            yield [step] * _COUNT  # for a model that takes no empty cache
            yield [Lengths(length, cached=length, new=length)] * _COUNT
        yield [prompt] * _COUNT


@dataclass(frozen=True)
class _Maker:
    view: View
    random: np.random.Generator
    positive: bool
    length: int
    index: int
    cached: int | None
    """The length of the cache, if the model has one."""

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
        random = self.random
        if self.cached is not None and name == "use_cache_branch":  # the switch of optimum's merged decoders
            return np.full(shape, self.cached > 0)
        if elem == TensorProto.BOOL:  # a mask is all true; a switch is tried both ways
            return np.full(shape, math.prod(shape) > 1 or self.index % 2 == 0)
        if "mask" in name.lower():
            return np.ones(shape)
        if elem in FLOAT_TYPES:
            return random.uniform(0.1, 1, shape) if self.positive else random.standard_normal(shape, np.float32)
        rows = self._table_rows(name)
        if self.cached is not None and "position" in name.lower() and shape:
            positions = np.broadcast_to(self.cached + np.arange(shape[-1]), shape)
            return positions % rows if rows else positions
        if rows:
            return random.integers(0, min(rows, np.iinfo(helper.tensor_dtype_to_np_dtype(elem)).max), shape)
        if elem in (TensorProto.UINT8, TensorProto.INT8):
            return random.integers(0, 128, shape)
        return np.full(shape, self.length if "len" in name.lower() and not self.positive else 1)

    def _table_rows(self, name: str) -> int | None:
        """The size of the smallest table in which this input looks things up."""
        view, sizes = self.view, []

        def carries_ids(step: Step) -> bool:
            return step.node.op in (*MOVES, "Cast") and step.source == step.node.inputs[0]

        for ids in view.downstream([name], carries_ids):
            for node in view.readers.get(ids, []):
                position = _TABLES.get(node.op, {}).get(node.inputs.index(ids))
                if position is not None and node.inputs[position] in view.shapes:
                    sizes.append(view.shapes[node.inputs[position]][attribute(node.proto, "axis", 0)])
        return min(filter(None, sizes), default=None)
