"""Outputs that are choices, such as an ArgMax's classes, and by what margin the original made each.

A choice may fall the other way where the original's own scores nearly tie, and nowhere else.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from amp.graph.nodes import Node
from amp.graph.ops import VIEWS
from amp.graph.patterns.steps import made_by
from amp.graph.view import View
from amp.model.builder import attribute
from amp.model.formats import FLOAT_TYPES, Array
from amp.verification.kinds import holds_probabilities
from amp.verification.masks import far_values
from amp.verification.rules import CLEAR_LEAD, log_odds
from amp.verification.scales import MANY

_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")


@dataclass(frozen=True)
class Choice:
    node: Node
    scores: tuple[str, ...]
    """What it chooses among, or the two sides that it compares."""
    are_probabilities: bool
    labels: Array | None
    """The table in which the chosen positions are looked up."""

    def unit(self, samples: Iterable[list[Array]]) -> float:
        """What a clear lead is, from the scores of all samples."""
        sums = np.zeros(3)
        for scores in samples:
            values = self._values(scores).ravel()
            if values.size and (far := far_values(values)) is not None:
                values = values[~far]
            sums += np.array([values.size, values.sum(), np.square(values).sum()])
        mean, square = sums[1:] / max(sums[0], 1)
        return CLEAR_LEAD * float(np.sqrt(max(square - mean**2 * (sums[0] >= MANY), 0))) or 1.0

    def margin(self, scores: list[Array], want: Array, got: Array) -> float:
        """The largest lead in the original's scores that a changed choice has overturned."""
        values, changed = self._values(scores), (want != got).ravel()
        if self.node.op in _COMPARISONS:
            is_valid = np.isin(got, (0, 1)).all()
            return float(np.abs(values.ravel()[changed]).max(initial=0)) if is_valid else np.inf
        axis = attribute(self.node.proto, "axis", -1 if self.node.op == "TopK" else 0) % values.ndim
        shape = (*values.shape[:axis], -1, *values.shape[axis + 1 :])
        ours, theirs = (np.moveaxis(each.reshape(shape), axis, -1) for each in (want, got))
        if self.labels is None and (np.diff(np.sort(theirs), axis=-1) == 0).any():
            return np.inf  # a TopK names no position twice
        *places, _ = where = np.nonzero(ours != theirs)
        rows = np.moveaxis(values, axis, -1)[tuple(places)]
        labels = np.arange(values.shape[axis]) if self.labels is None else self.labels
        lost, won = (np.where(labels == each[where][:, None], rows, -np.inf).max(-1) for each in (ours, theirs))
        return float(np.nan_to_num(np.abs(lost - won), nan=np.inf).max(initial=0))

    def _values(self, scores: list[Array]) -> Array:
        first, *second = (log_odds(each) if self.are_probabilities else each.astype(np.float64) for each in scores)
        return np.asarray(first - second[0]) if second else first


def find_choice(view: View, output: str) -> Choice | None:
    """The choice that an output holds, in any shape and type, and perhaps as labels."""
    name, labels = output, None
    while node := made_by(view, name, *VIEWS, "Cast", "Not", "Gather", "ai.onnx.ml.ArrayFeatureExtractor"):
        is_lookup = node.op.endswith(("Gather", "Extractor"))
        if is_lookup and (labels is not None or len(view.shapes.get(node.inputs[0], ())) != 1):
            return None
        if is_lookup and node.inputs[0] not in view.constants:
            return None
        labels = view.model.array(view.constants[node.inputs[0]]) if is_lookup else labels
        name = node.inputs[is_lookup]
    node = made_by(view, name, "ArgMax", "ArgMin", "TopK", *_COMPARISONS * (labels is None))
    if node is None or name != node.outputs[-1] or view.elem(node.inputs[0]) not in FLOAT_TYPES:
        return None
    scores = node.inputs if node.op in _COMPARISONS else node.inputs[:1]
    return Choice(node, scores, any(holds_probabilities(view, each) for each in scores), labels)
