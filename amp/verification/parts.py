"""Sums over the parts of a tensor: its pieces, and within each piece its slices along one axis."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from amp.model.formats import Array


class Sums(NamedTuple):
    """Each has a row for each piece and a column for each slice."""

    count: Array  # type: ignore[assignment]
    nonzero: Array
    squares: Array

    @property
    def rms(self) -> Array:
        return np.asarray(np.sqrt(self.squares / np.maximum(self.count, 1)))


class Parts:
    def __init__(self, shape: tuple[int, ...], labels: Array | None, pieces: int) -> None:
        """`labels` gives each element's piece. Without it there is one."""
        self._shape, self._labels, self._pieces = shape, labels, pieces
        self._places: dict[int | None, Array] = {}

    def total(self, values: Array, axis: int | None) -> Array:
        """With no axis, each piece is one slice."""
        if self._labels is None:
            others = tuple(other for other in range(values.ndim) if other != axis)
            return np.reshape(values.sum(others), (1, -1))
        return self._by_piece(values.ravel(), axis)

    def sums(self, values: Array, squares: Array, axis: int | None) -> Sums:
        totals = self.total(squares, axis)
        if self._labels is None:
            count = np.full(totals.shape, values.size // totals.size)
        else:
            count = self._by_piece(None, axis)
        return Sums(count, count if values.all() else self.total(values != 0, axis), totals)

    def select(self, values: Array, piece: int) -> Array:
        return values if self._labels is None else values[self._labels == piece]

    def _by_piece(self, weights: Array | None, axis: int | None) -> Array:
        assert self._labels is not None
        slices = 1 if axis is None else self._shape[axis]
        if axis not in self._places:
            along = np.arange(slices).reshape([-1 if other == axis else 1 for other in range(len(self._shape))])
            self._places[axis] = (self._labels.astype(np.intp) * slices + along).ravel()
        return np.bincount(self._places[axis], weights, self._pieces * slices).reshape(self._pieces, slices)
