"""Giving the dynamic axes of a sample other sizes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

import networkx as nx
import numpy as np

from amp.graph.assumptions import Assumed, Assumption
from amp.graph.roles import roles_of
from amp.graph.view import View
from amp.model.formats import Array
from amp.samples.padding import cache_length
from amp.samples.spool import Values


class Axis(NamedTuple):
    input: str
    number: int


Group = tuple[Axis, ...]
"""Axes that change their size together."""


class Resizer:
    def __init__(self, view: View, assumptions: Collection[Assumption]) -> None:
        self._roles = roles_of(view)
        self._ties = [_axes(found) for found in assumptions if found.kind is Assumed.SAME_SIZE]
        self._sums = [_axes(found) for found in assumptions if found.kind is Assumed.SUM_OF_SIZES]
        self._names = {
            Axis(value.name, number): dim.dim_param
            for value in view.root.graph.input
            for number, dim in enumerate(value.type.tensor_type.shape.dim)
            if value.name not in view.defaults and not (dim.HasField("dim_value") and dim.dim_value >= 0)
        }

    def by_name(self, feeds: Values) -> list[Group]:
        """The axes that an exporter has given one name, and that have one size here."""
        return self._groups(feeds, self._sums_in(feeds), lambda axis: self._names[axis] or axis)

    def by_size(self, feeds: Values) -> list[Group]:
        return self._groups(feeds, self._sums_in(feeds), lambda axis: axis.number == 0)

    def apart(self, feeds: Values) -> list[Group]:
        """Each axis on its own, as far as the assumptions allow. The layers of a cache go together."""
        kinds = {pair.input: pair.input in self._roles.caches for pair in self._roles.state}
        return self._groups(feeds, self._sums, lambda axis: (kinds.get(axis.input, axis.input), axis.number))

    def resized(self, feeds: Values, sizes: Mapping[Group, int]) -> Values:
        """With nothing padded, and with positions that count on from the cache."""
        shapes = {name: list(value.shape) for name, value in feeds.items() if isinstance(value, np.ndarray)}
        for group, size in sizes.items():
            for name, number in group:
                shapes[name][number] = size
        for total, *parts in self._sums_in(feeds):
            if total in self._names and not any(total in group for group in sizes):
                shapes[total.input][total.number] = sum(shapes[name][number] for name, number in parts)
        random = np.random.default_rng(0)
        made = dict(feeds)
        for name, shape in shapes.items():
            made[name] = _refilled(feeds[name], shape, random, is_mask=name in self._roles.masks)
        for name in self._roles.padding_masks:
            made[name] = np.ones_like(made[name])
        for name in self._roles.positions:
            if made[name].ndim == 2:
                counted = cache_length(self._roles, made) + np.arange(made[name].shape[1])
                made[name] = np.broadcast_to(counted, made[name].shape).astype(made[name].dtype)
        return made

    def _sums_in(self, feeds: Values) -> list[list[Axis]]:
        """Assumed or not, a mask is usually as long as the cache and the new tokens together."""
        roles, usual = self._roles, []
        if roles.tokens:
            parts = [Axis(*next(iter(roles.caches.items()))), Axis(roles.tokens, 1)]
            length = sum(size_of(feeds, (part,)) for part in parts)
            own = [name for name in roles.padding_masks if name not in roles.context]
            masks = [name for name in own if feeds[name].shape[1] == length]
            usual = [[Axis(name, 1), *parts] for name in masks]
        return [*self._sums, *usual]

    def _groups(self, feeds: Values, sums: list[list[Axis]], kind: Callable[[Axis], Hashable]) -> list[Group]:
        """The largest axes come first. One that is the sum of others follows them, and is in no group."""
        totals = {total for total, *_ in sums}
        axes = [axis for axis in self._names if isinstance(feeds.get(axis.input), np.ndarray) and axis not in totals]
        tied: nx.Graph[Axis] = nx.Graph()
        first: dict[Hashable, Axis] = {}
        for axis in axes:
            tied.add_edge(axis, first.setdefault((kind(axis), size_of(feeds, (axis,))), axis))
        # onnxruntime joins an empty cache to new tokens of any batch, which ONNX does not allow.
        empty = [Axis(name, 0) for name in self._roles.caches if not np.size(feeds[name])]
        batch = [Axis(self._roles.tokens, 0)] if self._roles.tokens else []
        for tie in (*self._ties, [*batch, *empty]):
            nx.add_path(tied, [axis for axis in tie if axis in tied])
        groups = [tuple(sorted(members)) for members in nx.connected_components(tied)]
        return sorted(groups, key=lambda group: (-size_of(feeds, group), group))


def size_of(feeds: Values, group: Group) -> int:
    return int(feeds[group[0].input].shape[group[0].number])


def _axes(assumption: Assumption) -> list[Axis]:
    return list(map(Axis, assumption.inputs, assumption.axes))


def _refilled(array: Array, shape: Iterable[int], random: np.random.Generator, *, is_mask: bool) -> Array:
    """The array, cut or extended. New places hold values that it has elsewhere, or in a mask its highest."""
    shape = tuple(shape)
    if shape == array.shape:
        return array
    if not array.size:
        made = random.standard_normal(shape) if array.dtype.kind == "f" else np.ones(shape)
    else:
        made = np.full(shape, array.max()) if is_mask else random.choice(array.ravel(), shape)
    common = tuple(slice(min(sizes)) for sizes in zip(shape, array.shape, strict=True))
    made[common] = array[common]
    return np.asarray(made, array.dtype)
