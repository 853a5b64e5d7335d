"""Keeping a small, varied set out of any number of calls to a model.

Calls are sorted into kinds, such as a prompt on an empty cache and a later step, and within a kind by size.
When there are too many, one goes from where they are most crowded. The extremes go last.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from amp.model.formats import Array

MAX_SAMPLES = 16
MAX_BYTES = 512 << 20
_FEWEST = 2
"""Kept whatever their size, so that a first step has a later one beside it."""


@dataclass(frozen=True, eq=False)
class _Call:
    arrays: Mapping[str, Array]
    kind: Hashable
    size: int
    peak: float
    ticket: float
    """Of calls that are alike, the lowest tickets stay, so that late calls have the same chance as early ones."""


class Selection:
    def __init__(self) -> None:
        self._kept: list[_Call] = []
        self._random = random.Random(0)  # the application's own random numbers must not shift

    @property
    def samples(self) -> list[Mapping[str, Array]]:
        """In the order of the calls."""
        return [call.arrays for call in self._kept]

    def offer(self, arrays: Mapping[str, Array]) -> list[Mapping[str, Array]]:
        """Returns the calls that are dropped, which may include this one."""
        if any(_are_equal(arrays, call.arrays) for call in self._kept):
            return [arrays]
        size, dropped = sum(array.nbytes for array in arrays.values()), []
        self._kept.append(_Call(arrays, _kind_of(arrays), size, _peak_of(arrays), self._random.random()))
        while len(self._kept) > MAX_SAMPLES or (len(self._kept) > _FEWEST and self._bytes() > MAX_BYTES):
            dropped.append(self._kept.pop(self._kept.index(self._most_ordinary())).arrays)
        return dropped

    def _bytes(self) -> int:
        return sum(call.size for call in self._kept)

    def _most_ordinary(self) -> _Call:
        kinds = _grouped(self._kept, lambda call: call.kind)
        largest = [max(calls, key=lambda call: call.size) for calls in kinds]
        extremes = [*largest, *(min(calls, key=lambda call: call.size) for calls in kinds)]
        extremes += [pick(self._kept, key=lambda call: call.peak) for pick in (min, max)]
        spare = (
            [call for call in self._kept if call not in extremes]
            or [call for call in self._kept if call not in largest]
            or self._kept
        )
        crowded_kind = max(_grouped(spare, lambda call: call.kind), key=len)
        crowded_size = max(_grouped(crowded_kind, lambda call: call.size.bit_length()), key=len)
        return max(crowded_size, key=lambda call: call.ticket)


def _grouped(calls: list[_Call], key: Callable[[_Call], Hashable]) -> list[list[_Call]]:
    groups: dict[Hashable, list[_Call]] = {}
    for call in calls:
        groups.setdefault(key(call), []).append(call)
    return list(groups.values())


def _kind_of(arrays: Mapping[str, Array]) -> Hashable:
    """Which axes are empty, single or longer, and how each switch is set."""
    kind = []
    for name, array in arrays.items():
        switch = bool(array.item()) if array.dtype == bool and array.size == 1 else None
        kind.append((name, tuple(min(size, 2) for size in array.shape), switch))
    return frozenset(kind)


def _peak_of(arrays: Mapping[str, Array]) -> float:
    """The largest finite magnitude, which decides what overflows."""
    floats = (array for array in arrays.values() if array.dtype.kind == "f")
    return max((float(np.max(np.abs(array), where=np.isfinite(array), initial=0)) for array in floats), default=0)


def _are_equal(one: Mapping[str, Array], other: Mapping[str, Array]) -> bool:
    if one.keys() != other.keys() or any(one[name].shape != other[name].shape for name in one):
        return False
    return all(np.array_equal(one[name], other[name]) for name in one)
