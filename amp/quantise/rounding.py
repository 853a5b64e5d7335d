"""Rounding a matrix to integers, so that its results on the samples change least.

1. Each block of a row gets the scale, among a few, that loses least. Inputs that are large count for more.
2. The columns are rounded one after the other, those with the largest inputs first. The error of each is handed on to
   the columns that are still to come, as far as their inputs go with its own.

Step 2 is GPTQ (Frantar et al., 2022), in the form that needs no inverse, LDLQ (Chee et al., 2023).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from amp.model.formats import Array, Format
from amp.policy.weight_formats import Storage, WeightFormat

_CLIPPINGS = (1.0, 0.94, 1.06, 1.12, 1.2)  # in 4 bits, finer steps may be worth clipping a block's largest value
_DAMPING = 0.05  # of the usual input's square; it keeps an input that the samples hardly use from taking up errors
_ROWS_AT_ONCE = 2048
_COLUMNS_AT_ONCE = 64


class Moments(NamedTuple):
    """Of the vectors that a weight is multiplied with."""

    gram: Array
    """The sum of their outer products."""
    vectors: int


class Feedback(NamedTuple):
    """How the errors of a matrix's columns are handed on."""

    order: Array
    shares: Array
    """At [j, k], in that order: the share of column j's error that column k takes on."""
    importance: Array
    """The square of each column's input."""
    residual: Array
    """In that order, the part of that square which the later columns cannot make up for."""

    @classmethod
    def of(cls, moments: Moments) -> Feedback | None:
        squares = np.diag(moments.gram).astype(np.float64)
        if not (np.isfinite(moments.gram).all() and squares.any()):
            return None
        # With few vectors for their length, much of what goes together in the samples does so by chance.
        distrust = 0.5 * len(squares) / (len(squares) + moments.vectors) + 0.01
        importance = squares + _DAMPING * np.median(squares[squares > 0])
        last_first = np.argsort(importance, kind="stable")
        gram = moments.gram[np.ix_(last_first, last_first)].astype(np.float64) * (1 - distrust)
        np.fill_diagonal(gram, importance[last_first])
        upper = np.linalg.cholesky(gram)[::-1, ::-1]
        pivots, unit = np.diag(upper), importance.mean()
        shares = np.ascontiguousarray((upper / pivots).T, np.float32).T
        return cls(
            last_first[::-1], shares, (importance / unit).astype(np.float32), (pivots**2 / unit).astype(np.float32)
        )


class Rounding(NamedTuple):
    codes: Array
    scales: Array
    loss: float
    """The squared error of the results, as a share of their square."""


def round_matrix(matrix: Array, stored: WeightFormat, fmt: Format | None, feedback: Feedback | None) -> Rounding:
    """`matrix` has a row for each output, and its scales will be held in `fmt`. Without feedback, it rounds plainly."""
    rows, columns = matrix.shape
    block, top = stored.block or columns, 2 ** (stored.bits - 1)
    importance = feedback.importance if feedback else np.ones(columns, np.float32)
    codes, scales = np.empty((rows, columns), np.int8), np.empty((rows, -(-columns // block)), np.float32)
    lost = whole = 0.0
    for first in range(0, rows, _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        values = np.ascontiguousarray(matrix[part].T)  # from here on, each column lies in one piece
        own = _scales(values, stored, block, importance)
        if fmt:
            own = fmt.round(own).astype(np.float32)
        steps = np.repeat(own, block, 0)[:columns]
        if feedback:
            integers, loss = _with_feedback(values, steps, top, feedback)
        else:
            integers = _nearest(values, _inverse(steps), top)
            loss = float(np.square(values - integers * steps).sum(dtype=np.float64))
        codes[part], scales[part] = integers.T, own.T
        lost, whole = lost + loss, whole + float(importance @ np.square(values).sum(1, dtype=np.float64))
    return Rounding(codes, scales, lost / (whole or 1))


def _scales(values: Array, stored: WeightFormat, block: int, importance: Array) -> Array:
    spare, top = -len(values) % block, 2 ** (stored.bits - 1)
    blocks = np.pad(values, [(0, spare), (0, 0)]).reshape(-1, block, values.shape[1])
    lowest, highest = blocks.min(1), blocks.max(1)
    full = np.maximum(highest, -lowest) / (top - 1)
    if stored.bits == 8:
        return np.asarray(full)
    if stored.storage is Storage.PACKED:  # these take a negative scale, which gives the largest value the longer end
        full = np.where(highest > -lowest, highest, lowest) / -top
    weights = np.pad(importance, (0, spare)).reshape(-1, 1, block)
    losses = np.empty((len(_CLIPPINGS), *full.shape), np.float32)
    for index, (part, scale, weight) in enumerate(zip(blocks, full, weights, strict=True)):
        for choice, clipping in enumerate(_CLIPPINGS):
            step = scale / clipping
            losses[choice, index] = weight @ np.square(_nearest(part, _inverse(step), top) * step - part)
    return np.asarray(full / np.array(_CLIPPINGS, np.float32)[losses.argmin(0)])


def _with_feedback(values: Array, steps: Array, top: int, feedback: Feedback) -> tuple[Array, float]:
    values, steps, shares = values[feedback.order], steps[feedback.order], feedback.shares
    inverse, integers, errors, loss = _inverse(steps), np.empty_like(values), np.empty_like(values), 0.0
    for first in range(0, len(values), _COLUMNS_AT_ONCE):
        part = slice(first, min(first + _COLUMNS_AT_ONCE, len(values)))
        wanted = values[part] + shares[:first, part].T @ errors[:first]
        for column, aim in enumerate(wanted, first):
            aim += shares[first:column, column] @ errors[first:column]
            integers[column] = _nearest(aim, inverse[column], top)
            errors[column] = values[column] - integers[column] * steps[column]
        loss += float(feedback.residual[part] @ np.square(wanted - integers[part] * steps[part]).sum(1))
    return integers[np.argsort(feedback.order)], loss


def _nearest(values: Array, inverse_steps: Array, top: int) -> Array:
    integers = np.rint(values * inverse_steps)
    return np.asarray(np.minimum(np.maximum(integers, -top, out=integers), top - 1, out=integers))


def _inverse(steps: Array) -> Array:
    """A block of zeros has no step."""
    return np.asarray(np.divide(1, steps, out=np.zeros_like(steps), where=np.abs(steps) > np.finfo(np.float32).tiny))
