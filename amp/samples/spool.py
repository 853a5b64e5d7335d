"""Keeping samples and outputs on disk, so that memory does not grow with their number."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from amp.model.blobs import Computed, Scratch

Values = dict[str, Any]
"""By name: an array, a list of values (a sequence), a dict (a map) or None (an empty optional)."""


class _Kept(NamedTuple):
    content: Computed
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Spool:
    """A list of `Values` whose arrays lie on disk."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        self._items: list[Values] = []

    def __len__(self) -> int:
        return len(self._items)

    def append(self, values: Mapping[str, Any]) -> None:
        self._items.append({name: self._store(value) for name, value in values.items()})

    def __getitem__(self, index: int) -> Values:
        return {name: self._fetch(stored) for name, stored in self._items[index].items()}

    def _store(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._store(member) for member in value]
        if not isinstance(value, np.ndarray) or value.dtype == object:
            return value
        return _Kept(self._scratch.keep(value.tobytes()), value.dtype, value.shape)

    def _fetch(self, stored: Any) -> Any:
        if isinstance(stored, list):
            return [self._fetch(member) for member in stored]
        if not isinstance(stored, _Kept):
            return stored
        return np.frombuffer(b"".join(stored.content.chunks()), stored.dtype).reshape(stored.shape)
