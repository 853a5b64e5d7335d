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
from amp.graph.roles import Roles, roles_of
from amp.graph.view import View
from amp.model.formats import FLOAT_TYPES, Array
from amp.samples.axes import CannotMakeUp, Lengths, choose_shapes
from amp.samples.samples import Samples, required_inputs

MAX_ELEMENTS = 1 << 28
_COUNT = 3
_LENGTHS = (16, 64, 224, 1)  # for dynamic axes: a sentence, images that survive strides, a single step


def candidates(view: View, shapes: Mapping[str, Sequence[int]]) -> Iterator[Samples]:
    """Sets of samples, likeliest first, for the caller to try until the model runs on one."""
    inputs = required_inputs(view.model)
    for name in shapes:
        if name not in (value.name for value in inputs):
            raise unknown("input", name, (value.name for value in inputs), where="--shape")
    roles = roles_of(view)
    tried: list[object] = []
    for lengths in _schedules(bool(roles.caches)):
        chosen = [choose_shapes(inputs, roles, shapes, one) for one in lengths]
        total = max(sum(map(math.prod, shaped.values())) for shaped in chosen)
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
            for index, shaped in enumerate(chosen):
                cached = next((shaped[name][axis] for name, axis in roles.caches.items()), 0)
                maker = _Maker(roles, random, positive, lengths[index].usual, index, cached)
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
    roles: Roles
    random: np.random.Generator
    positive: bool
    length: int
    index: int
    cached: int
    """The length of the cache."""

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
        random, roles, rows = self.random, self.roles, self.roles.ids.get(name)
        if name in roles.switches:
            return np.full(shape, self.cached > 0)
        if name in roles.masks:
            return np.ones(shape)
        if elem == TensorProto.BOOL:  # a single one is tried both ways
            return np.full(shape, math.prod(shape) > 1 or self.index % 2 == 0)
        if elem in FLOAT_TYPES:
            return random.uniform(0.1, 1, shape) if self.positive else random.standard_normal(shape, np.float32)
        if name in roles.positions:
            positions = np.broadcast_to(self.cached + (np.arange(shape[-1]) if shape else 0), shape)
            return positions % rows if rows else positions
        if rows:
            return random.integers(0, min(rows, np.iinfo(helper.tensor_dtype_to_np_dtype(elem)).max), shape)
        if elem in (TensorProto.UINT8, TensorProto.INT8):
            return random.integers(0, 128, shape)
        return np.full(shape, self.length if name in roles.lengths and not self.positive else 1)
