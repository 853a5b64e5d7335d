"""Keeping samples and outputs on disk, so that memory does not grow with their number."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from amp.errors import InputError

Values = dict[str, Any]
"""By name: an array, a list of values (a sequence), a dict (a map) or None (an empty optional)."""


class Spool:
    """A list of `Values` whose arrays lie in a file without a name, which nothing can leave behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._items: list[Values] = []

    def __len__(self) -> int:
        return len(self._items)

    def append(self, values: Mapping[str, Any]) -> None:
        try:
            self._items.append({name: self._store(value) for name, value in values.items()})
            self._file.flush()
        except OSError as error:
            raise InputError(f"{tempfile.gettempdir()}: cannot write: {error.strerror}; set TMPDIR") from error

    def __getitem__(self, index: int) -> Values:
        return {name: self._fetch(stored) for name, stored in self._items[index].items()}

    def _store(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._store(member) for member in value]
        if not isinstance(value, np.ndarray) or value.dtype == object:
            return value
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(value.tobytes())
        return (offset, value.nbytes, value.dtype, value.shape)

    def _fetch(self, stored: Any) -> Any:
        if isinstance(stored, list):
            return [self._fetch(member) for member in stored]
        if not isinstance(stored, tuple):
            return stored
        offset, length, dtype, shape = stored
        self._file.seek(offset)
        return np.frombuffer(self._file.read(length), dtype).reshape(shape)
