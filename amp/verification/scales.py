"""The scale on which each part of an output is judged, learnt from the original's results on all samples.

A part (a piece, a row of the batch or a channel) is judged on its own size, with three exceptions.
A few values may be near zero by chance, so they borrow from what is usual for their like. Values that are
zero, or only fp32's own noise, take the usual size outright. And a probability matters in absolute terms.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from amp.choices import OutputKind
from amp.model.formats import Array
from amp.verification.kinds import Reading
from amp.verification.masks import far_values
from amp.verification.parts import Parts, Sums

_FLOOR = 1e-4  # of a piece's size on its loudest sample
_SILENCE = 0.03  # the same for sound and pictures: nobody notices an error 60 dB below the signal
_NOISE = 1e-6  # of the output's size
_LEAST_CHANCE = 0.01  # probabilities that never reach this all mean "no"
_MANY = 16  # values; more are not all near zero by chance
_CHANNEL_SPREAD = 2  # channels within this factor of the usual size are of one kind
_LARGEST_ID = 2**23  # beyond this, every fp32 value is whole
_COLUMNS = 16  # a table of boxes, scores and ids has at most this many


class Scales:
    """It learns all samples before it is asked. Sizes are root mean squares, in arrays with a row for each piece."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.pieces = reading, len(reading.chances)
        self._sizes: dict[int | None, list[Array]] = {None: [], 0: []}
        self._channels: dict[int, Sums] = {}
        self._seen: set[bytes] = set()
        self._peaks = np.zeros((self.pieces, 1))
        self._all_whole = np.ones(self.pieces, bool)
        self._whole_columns: Array | None = None
        self._column_peaks: Array | float = 0.0
        self._column_lows: Array | float = np.inf
        self._shape: tuple[int, ...] | None = None
        self.sums_to_one = all(reading.chances)
        """Whether the last axis holds a distribution."""
        self.chances = np.array(reading.chances)[:, None]

    def learn(self, values: Array, labels: Array | None = None, *, is_sample: bool = True) -> None:
        """Take in one of the original's tensors: of a sample, or of a later step that follows from the samples."""
        if values.size and values.dtype.kind == "f":
            with np.errstate(all="ignore"):
                self._learn(np.atleast_1d(values.astype(np.float64)), labels, is_sample)

    @cached_property
    def largest_chance(self) -> float:
        return max(float(self._peaks[self.chances].max(initial=0)), _LEAST_CHANCE)

    @cached_property
    def _loudest(self) -> Array:
        return np.asarray(np.hstack([np.zeros_like(self._peaks), *self._sizes[None]]).max(1, keepdims=True))

    @cached_property
    def _noise(self) -> float:
        return _NOISE * min(float(self._loudest.max()), 10)

    @cached_property
    def _usual(self) -> dict[int | None, Array]:
        return {axis: self._median(sizes) for axis, sizes in self._sizes.items()}

    @property
    def peak(self) -> float:
        """The largest magnitude on any sample."""
        return float(self._peaks.max())

    @property
    def floor(self) -> Array:
        is_signal = self.reading.kind in (OutputKind.AUDIO, OutputKind.IMAGE)
        return np.asarray(self._loudest * (_SILENCE if is_signal else _FLOOR))

    def channel_axes(self, shape: tuple[int, ...]) -> list[int]:
        """Lost detections leave an axis shorter than it was learnt; its positions then mean nothing."""
        if self.sums_to_one or len(shape) != len(self._shape or ()):
            return []
        return [axis for axis, pooled in self._channels.items() if pooled.count.shape[1] == shape[axis]]

    def exact(self, shape: tuple[int, ...], labels: Array | None) -> Array | None:
        """Where the output holds whole numbers, such as class ids; None if it holds none."""
        reading, peaks = self.reading, self._peaks[:, 0]
        computed = np.array(reading.chances) | np.array(reading.quantised)
        by_value = self._all_whole & (peaks > 1) & (peaks < _LARGEST_ID) & ~computed & ~np.array(reading.summed)
        is_exact = by_value | np.array(reading.from_integers)
        if labels is not None:
            return is_exact[labels] if is_exact.any() else None
        if is_exact[0]:
            return np.ones(shape, bool)
        if self._whole_columns is None or computed[0] or shape[-1:] != self._whole_columns.shape:
            return None
        columns = self._whole_columns & (self._column_peaks > 1) & (self._column_peaks < _LARGEST_ID)
        if reading.summed[0]:  # ids may still be among its columns, but one value, or all columns, prove nothing
            columns &= (self._column_peaks > self._column_lows) & ~self._all_whole[0]
        return np.broadcast_to(columns, shape) if columns.any() else None

    def of_slices(self, sums: Sums, axis: int | None) -> Array:
        """The scale of each piece (with no axis), or of each row of the batch (axis 0)."""
        own, usual = sums.rms, self._usual[axis]
        by_chance = np.where(sums.nonzero < _MANY, _by_chance(sums.nonzero, own.shape[1]), 1)
        scale = np.maximum(own, np.minimum(usual, own * by_chance))
        return np.asarray(np.maximum(np.where(own > self._noise, scale, usual), self.floor))

    def of_channels(self, sums: Sums, axis: int, of_pieces: Array) -> Array:
        """A channel is as large, beside the rest of its piece, as it is over all samples."""
        pooled = self._channels[axis]
        whole = Sums(*(total.sum(1, keepdims=True) for total in pooled)).rms
        spread = 1 + _CHANNEL_SPREAD * pooled.rms / whole  # the usual size at half of it, and no favour far below
        own = pooled.rms * spread * _by_chance(pooled.nonzero, pooled.nonzero.shape[1])
        share = np.where(pooled.rms > self._noise, np.minimum(own / whole, 1), 1)
        return np.asarray(np.maximum(np.maximum(sums.rms, share * np.maximum(whole, of_pieces)), self.floor))

    def _learn(self, values: Array, labels: Array | None, is_sample: bool) -> None:
        far = far_values(values)
        if far is not None:
            values = np.where(far, 0, values)
        parts, squares = Parts(values.shape, labels, self.pieces), np.square(values)
        pieces = parts.sums(values, squares, None).rms
        # A channel that is small by chance stays so when a sample repeats, which must not pass for evidence.
        is_news = is_sample and pieces.tobytes() not in self._seen
        self._seen.add(pieces.tobytes())
        self._sizes[None].append(pieces)
        self._sizes[0].append(_thinned(parts.sums(values, squares, 0).rms) if values.ndim > 1 else pieces)
        if is_news:
            self._learn_channels(parts, values, squares)
        for piece in range(self.pieces):
            own = parts.select(values, piece)
            self._peaks[piece] = max(self._peaks[piece, 0], own.max(initial=0), -own.min(initial=0))
            self._all_whole[piece] = self._all_whole[piece] and _is_whole(own)
        self._learn_columns(values)
        self.sums_to_one = self.sums_to_one and values.shape[-1] > 1 and np.allclose(values.sum(-1), 1, atol=1e-3)
        self._shape = values.shape if is_news else self._shape

    def _learn_channels(self, parts: Parts, values: Array, squares: Array) -> None:
        """An axis whose size differs between samples is a length, and has no channels."""
        if self._shape is None:
            self._channels = {axis: parts.sums(values, squares, axis) for axis in self._candidate_axes(values.shape)}
            return
        for axis, known in list(self._channels.items()):
            if values.ndim == len(self._shape) and values.shape[axis] == self._shape[axis]:
                self._channels[axis] = Sums(*map(np.add, known, parts.sums(values, squares, axis)))
            else:
                del self._channels[axis]

    def _candidate_axes(self, shape: tuple[int, ...]) -> list[int]:
        reading, last = self.reading, len(shape) - 1
        if reading.is_state or reading.kind in (OutputKind.LOGITS, OutputKind.EMBEDDINGS, OutputKind.AUDIO):
            return []  # each vector is read as one thing
        if len(shape) < 3:
            axes = [last]
        elif any(reading.chances):  # classes are fewer than places, and a map's rows are no channels
            axes = [1 if shape[1] <= shape[last] else last]
        elif len(shape) == 3:
            axes = [1, last]
        else:  # a picture's channels come first or last, and its width has none
            axes = [1, last] if shape[last] < max(shape[1], _COLUMNS) else [1]
        return [axis for axis in axes if shape[axis] > 1]

    def _learn_columns(self, values: Array) -> None:
        width = values.shape[-1]
        if self._shape is None and width <= _COLUMNS:
            self._whole_columns = np.ones(width, bool)
        if self._whole_columns is None or len(self._whole_columns) != width:
            self._whole_columns = None
            return
        rows = values.reshape(-1, width)
        self._whole_columns &= (rows == np.rint(rows)).all(0)
        self._column_peaks = np.maximum(self._column_peaks, np.abs(rows).max(0))
        self._column_lows = np.minimum(self._column_lows, np.abs(rows).min(0))

    def _median(self, sizes: list[Array]) -> Array:
        """For each piece, the middle one of the sizes that are more than noise."""
        usual = []
        for row in np.hstack([np.zeros_like(self._peaks), *sizes]):
            real = np.sort(row[row > self._noise])
            usual.append(real[(len(real) - 1) // 2] if len(real) else min(self._loudest.max() or 1, 1))
        return np.array(usual)[:, None]


def _thinned(sizes: Array) -> Array:
    """A few that stand for all, so that memory does not grow with the rows of every sample."""
    count = sizes.shape[1]
    return np.sort(sizes)[:, np.linspace(0, count - 1, min(count, _MANY)).round().astype(int)]


def _by_chance(values: Array, slices: int) -> Array:
    """The factor by which so few values, in one of so many slices, may all fall short of their usual size."""
    return np.asarray((100.0 * slices) ** (1 / np.maximum(values, 1)))


def _is_whole(values: Array) -> bool:
    first = values.flat[:64]  # most tensors are ruled out at once
    return bool((first == np.rint(first)).all() and (values == np.rint(values)).all())
