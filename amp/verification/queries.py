"""Detectors like DETR, which give a box and class scores for each of a fixed number of queries.

Most queries detect nothing, and nobody reads their boxes. So a query's error counts as far as its score does, in
either model.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from amp.choices import OutputKind
from amp.model.formats import Array
from amp.samples.spool import Values
from amp.verification.detections import BOX, SAME_ROW, Pairing, least_confident
from amp.verification.kinds import Reading
from amp.verification.scales import LEAST_CHANCE


def find_queries(values: Values, readings: Mapping[str, Reading], told: Mapping[str, OutputKind]) -> tuple[str, ...]:
    """The outputs that hold the boxes and the scores, or nothing. Boxes come from a Sigmoid, four to a query."""
    tables = {name: array for name, array in values.items() if isinstance(array, np.ndarray) and array.ndim == 3}
    for boxes, array in tables.items():
        is_squashed = all(readings[boxes].probabilities) and not np.allclose(array.sum(-1), 1, atol=1e-3)
        if array.shape[-1] != BOX or not is_squashed or told.get(boxes) not in (None, OutputKind.DETECTIONS):
            continue
        beside = [
            name
            for name, other in tables.items()
            if name != boxes and other.shape[:2] == array.shape[:2] and other.dtype.kind == "f" and other.size
        ]
        beside = [name for name in beside if readings[name].kind is not OutputKind.EMBEDDINGS]
        if beside:
            return boxes, min(beside, key=lambda name: readings[name].kind is OutputKind.TENSOR)
    return ()


class Queries:
    def __init__(self, boxes: str, scores: str, samples: Iterable[Values], *, are_logits: bool) -> None:
        """Learns from the original's results whether the last class means "no object", and the best score."""
        self.names, self._are_logits = (boxes, scores), are_logits
        tables = [values[scores] for values in samples if values[scores].size]
        last_wins = np.mean([np.mean(table.argmax(-1) == table.shape[-1] - 1) for table in tables])
        self._has_background = last_wins > 0.5 and tables[0].shape[-1] > 1
        self._best = max(LEAST_CHANCE, *(float(self._score(table).max()) for table in tables))

    def match(self, expected: Values, actual: Values) -> Pairing | None:
        """With each query's error scaled by its worth. None if the outputs are broken, which other checks tell."""
        boxes, scores = self.names
        for name in self.names:
            if np.shape(actual[name]) != expected[name].shape or not np.isfinite(actual[name]).all():
                return None
        ours, confident = self._score(expected[scores]), least_confident(self._best)
        worth = np.maximum(ours, self._score(actual[scores]))
        weights = np.minimum(worth / confident, 1)[..., None]
        weighed = {name: expected[name] + weights * (actual[name] - expected[name]) for name in self.names}
        moved = np.abs(actual[boxes] - expected[boxes]).max(-1)
        is_kept = (moved <= SAME_ROW) & (actual[scores].argmax(-1) == expected[scores].argmax(-1))
        return Pairing(
            expected=expected,
            actual=actual | weighed,
            lost=float((moved * np.minimum(worth / self._best, 1)).max(initial=0)),
            boxes=int(np.count_nonzero(ours >= confident)),
            matched_boxes=int(np.count_nonzero(is_kept[ours >= confident])),
        )

    def _score(self, table: Array) -> Array:
        """For each query, the probability of its likeliest object."""
        probabilities = table.astype(np.float64)
        if self._are_logits and self._has_background:
            probabilities = np.exp(probabilities - np.logaddexp.reduce(probabilities, -1, keepdims=True))
        elif self._are_logits:
            probabilities = np.exp(-np.logaddexp(0, -probabilities))
        return np.asarray((probabilities[..., :-1] if self._has_background else probabilities).max(-1))
