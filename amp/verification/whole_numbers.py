"""Whole numbers that travel as floats, such as class ids, and that must stay exact."""

from __future__ import annotations

import numpy as np

from amp.model.formats import Array
from amp.verification.kinds import Reading
from amp.verification.scales import MANY

_LARGEST_ID = 2**23  # beyond this, every fp32 value is whole


class WholeNumbers:
    """Of one piece of an output. A table is looked at column by column, and anything wider as a whole."""

    def __init__(self, reading: Reading, piece: int) -> None:
        self._from_integers, self._is_summed = reading.from_integers[piece], reading.summed[piece]
        self._is_computed = reading.chances[piece] or reading.quantised[piece]
        self._whole: Array | None = None
        self._lows: Array = np.array(np.inf)
        self._peaks: Array = np.array(0.0)

    def learn(self, tensor: Array) -> None:
        if self._is_computed or (self._whole is not None and not self._whole.any()):
            return
        width = tensor.shape[-1] if tensor.shape[-1] <= MANY else 1
        if self._whole is not None and len(self._whole) != width:  # the last axis is a length
            self._whole, self._lows, self._peaks, width = (
                np.array([self._whole.all()]),
                self._lows.min(),
                self._peaks.max(),
                1,
            )
        rows = np.abs(tensor).reshape(-1, width)
        self._whole = (rows == np.rint(rows)).all(0) & (True if self._whole is None else self._whole)
        self._lows, self._peaks = np.minimum(self._lows, rows.min(0)), np.maximum(self._peaks, rows.max(0))

    def changes(self, change: Array) -> Array:
        """For each whole number, whether it changed."""
        if self._from_integers:
            return np.asarray(change.ravel() != 0)
        if self._whole is None:
            return np.zeros(0, bool)
        columns = self._whole & (self._peaks > 1) & (self._peaks < _LARGEST_ID)
        if self._is_summed:  # ids may still be among its columns, but one value, or all columns, prove nothing
            columns &= (self._peaks > self._lows) & ~self._whole.all()
        if len(columns) != change.shape[-1]:
            columns = np.array([columns.all()])
        return np.asarray(change.reshape(-1, len(columns))[:, columns].ravel() != 0)
