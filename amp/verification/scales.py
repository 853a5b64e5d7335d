"""What an error is held against, learnt from the original's results on all samples.

A part of an output is held against its own size, or its own spread, with three exceptions. A few values may be
near zero by chance, so they borrow from what is usual. Values that are zero, or only fp32's own noise, take the
usual size outright. And what the user calls sound, a picture or a probability, and a stream, has a floor.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from amp.choices import OutputKind
from amp.model.formats import FP32_WHOLE, Array
from amp.verification.kinds import Reading

MANY = 16
"""So many values are not all near zero by chance, and a vector of so many is read as one thing."""
LEAST_PROBABILITY = 0.01
"""Probabilities that never reach this all mean "no"."""
NOISE = 1e-6
"""Of a value's size: what fp32 itself may get wrong."""
_FLOOR = 1e-4  # of the size on the loudest sample
_SILENCE = 0.03  # the same for sound and pictures; also how much of a fixed pattern a change must be to matter
_BEHIND_NORM = 0.02  # a norm gives values of size 1, so a smaller change in them drowns in any 16-bit model


def by_channel(tensor: Array, axis: int | None, *, squared: bool = False) -> Array:
    """The sum of each channel along the axis. With none, the tensor is one channel."""
    if squared:
        axes = list(range(tensor.ndim))
        return np.atleast_1d(np.einsum(tensor, axes, tensor, axes, [] if axis is None else [axis]))
    return np.atleast_1d(tensor.sum(tuple(other for other in range(tensor.ndim) if other != axis)))


class Scales:
    """Of one output, or one piece of it. It learns all samples before it is asked."""

    def __init__(self, reading: Reading, piece: int, *, varies: bool) -> None:
        """`varies` is False where the samples barely differ, so that their spread tells nothing."""
        self.reading, self._piece, self._varies = reading, piece, varies
        self.is_probability = reading.probabilities[piece]
        self.is_absolute = reading.told is OutputKind.PROBABILITIES
        """Whether a small probability matters only in absolute terms, which is for the user to say."""
        self.peak = self.loudest = 0.0
        self.around = 0.0
        """The size of the loudest piece of the same output."""
        self._sizes: list[float] = []
        """For each sample, the root mean square of the values other than zero."""
        self._channels: dict[int | None, Array] = {}
        """By axis, five rows: each channel's number of values, of nonzero ones, of fractions, its sum and squares."""
        self._shape: tuple[int, ...] = ()

    def learn(self, tensor: Array) -> None:
        if not self._shape:
            self._shape, self._channels = tensor.shape, dict.fromkeys([None, 1, tensor.ndim - 1], np.array(0))
        terms = (np.ones_like(tensor, bool), tensor != 0, tensor != np.rint(tensor), tensor, np.square(tensor))
        self._channels = {
            axis: self._channels[axis] + np.array([by_channel(term, axis) for term in terms])
            for axis in self._steady_axes(tensor.shape)
        }
        self._sizes.append(float(np.sqrt(np.vdot(tensor, tensor) / (np.count_nonzero(tensor) or 1))))
        self.loudest, self.peak = max(self.loudest, self._sizes[-1]), max(self.peak, tensor.max(), -tensor.min())

    @property
    def floor(self) -> float:
        return self.loudest * (_SILENCE if self.reading.told in (OutputKind.AUDIO, OutputKind.IMAGE) else _FLOOR)

    @property
    def negligible(self) -> float:
        """A value this small may be lost."""
        return LEAST_PROBABILITY if self.is_absolute else self._noise

    def channel_axes(self, shape: tuple[int, ...]) -> list[int | None]:
        """A length has no channels. Nor has the longer of two fixed axes in [batch, tokens, features]."""
        reading, axes = self.reading, self._steady_axes(shape)
        lengths = {*reading.lengths, *(reading.open_axes if len(self._sizes) < 2 else ())}
        axes = [axis for axis in axes if axis not in lengths]
        is_sequence = len(shape) == 3 and 2 in axes and shape[1] > shape[2]
        return [axis for axis in axes if not (is_sequence and axis == 1)]

    def _steady_axes(self, shape: tuple[int, ...]) -> list[int | None]:
        same_rank = len(shape) == len(self._shape)
        return [axis for axis in self._channels if axis is None or (same_rank and shape[axis] == self._shape[axis])]

    def of_parts(self, norms: Array, values: int, nonzero: Array) -> Array:
        """The norms to divide by, for parts that have these norms, and so many values each."""
        few = np.minimum(self._usual * np.sqrt(nonzero), norms * _by_chance(nonzero, norms.size))
        scale = np.where(norms > self._noise * values**0.5, np.maximum(norms, few), self._usual * values**0.5)
        floor = float(np.sqrt(np.mean(np.square(self._sizes or [0])))) if self.reading.is_stream else self.floor
        least = max(self.peak, LEAST_PROBABILITY) if self.is_absolute else 0.0
        return np.asarray(np.maximum(scale, max(floor * values**0.5, least)))

    def whole_numbers(self, tensor: Array) -> Array:
        """Those of its values that the original always gives as whole numbers, such as class ids."""
        reading, piece, last = self.reading, self._piece, tensor.ndim - 1
        if reading.from_integers[piece]:
            return tensor.ravel()
        is_table = tensor.shape[-1] <= MANY and last in self._steady_axes(tensor.shape)
        values, nonzero, fractions, total, squares = self._channels[last if is_table else None]
        is_whole = (fractions == 0) & (nonzero < squares) & (squares < values * FP32_WHOLE**2)  # and not only 0 and 1
        if reading.summed[piece]:  # ids may still be among its columns, but one value, or all columns, prove nothing
            is_whole &= (total**2 < values * squares) & fractions.any()
        is_whole &= not reading.quantised[piece]
        return tensor.reshape(-1, len(is_whole))[:, is_whole].ravel()

    def mean(self, axis: int | None) -> Array:
        values, _, _, total, _ = self._channels[axis]
        return np.asarray(total / values)

    @cached_property
    def spreads(self) -> dict[int | None, Array]:
        """By axis, the standard deviation to divide by for each channel."""
        return {axis: self._spread(*sums) for axis, sums in self._channels.items()}

    def _spread(self, values: Array, nonzero: Array, _: Array, total: Array, squares: Array) -> Array:
        mean, size = total / values, np.sqrt(squares / values)
        spread = np.sqrt(np.maximum(size**2 - mean**2, 0))
        spread = np.where(self._varies & (spread > 10 * NOISE * size), spread, size)
        count, is_real = nonzero if self._varies else np.ones(len(size)), size > self._noise
        has_peers = is_real.any() and not self._is_sparse
        usual = np.quantile(spread[is_real], 0.5, method="lower") if has_peers else self._usual
        if len(size) >= MANY:  # they are of one kind, and are read beside each other
            borrowed = np.minimum(max(usual, _SILENCE * mean.std()), size * _by_chance(count, len(size)))
        else:  # each is a quantity of its own
            borrowed = np.minimum(usual, spread * _by_chance(count - 1, len(size)))
        scale = np.where(is_real, np.maximum(spread, borrowed), usual)
        scale = np.where(size < self.floor, np.maximum(scale, self.floor), scale)
        if self.reading.is_behind_norm:
            scale = np.maximum(scale, _BEHIND_NORM * np.minimum(size, 1))
        return np.asarray(np.maximum(scale, LEAST_PROBABILITY * self.is_absolute))

    @property
    def _noise(self) -> float:
        return NOISE * min(max(self.around, self.loudest), 10)

    @cached_property
    def _usual(self) -> float:
        sizes = [size for size in self._sizes if size > self._noise]
        if not sizes:
            return min(self.around or 1, 1)
        return self.loudest if self._is_sparse else float(np.median(sizes))

    @property
    def _is_sparse(self) -> bool:
        """The few values that are not zero may have only just escaped a Relu, and tell little of the scale."""
        values, nonzero = self._channels[None][:2, 0]
        return bool(MANY * nonzero < values)


def _by_chance(values: Array, parts: int) -> Array:
    """The factor by which so few values, in one of so many parts, may all fall short of their usual size."""
    return np.where(values < MANY, (100.0 * parts) ** (1 / np.maximum(values, 1)), 1)
