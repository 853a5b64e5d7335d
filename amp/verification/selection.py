"""Outputs whose rows the graph chooses by their scores, with TopK, NonMaxSuppression or a threshold."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from amp.graph.nodes import Node
from amp.graph.ops import ELEMENTWISE, MOVES
from amp.graph.patterns.steps import scalar
from amp.graph.view import Step, View
from amp.model.builder import attribute
from amp.model.formats import FLOAT_TYPES, Array

_CHOOSERS = ("TopK", "NonMaxSuppression", "NonZero", "Compress")
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_KEEP_ROWS = MOVES | ELEMENTWISE | {*_CHOOSERS, "Clip"}


@dataclass(frozen=True)
class Suppression:
    """How a NonMaxSuppression drops a box that a better one covers."""

    overlap: float
    centred: bool
    """Whether a box is its centre and size, and not two corners."""

    def shortfall(self, box: Array, others: Array) -> Array:
        """By how much each of the others' intersection over union with the box is too small to drop it."""
        (low, high), (their_low, their_high) = self._corners(box), self._corners(others)
        shared = np.maximum(np.minimum(high, their_high) - np.maximum(low, their_low), 0).prod(-1)
        union = (high - low).prod(-1) + (their_high - their_low).prod(-1) - shared
        shortfall = np.maximum(self.overlap - shared / np.maximum(union, 1e-30), 0)
        return np.asarray(np.where(shared > 0, shortfall, 1))

    def _corners(self, boxes: Array) -> tuple[Array, Array]:
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.centred:
            return first - second / 2, first + second / 2
        return np.minimum(first, second), np.maximum(first, second)


@dataclass(frozen=True)
class ChosenRows:
    outputs: tuple[str, ...] = ()
    """Those that hold a row for each chosen candidate."""
    thresholds: tuple[float, ...] = ()
    """The scores at which a candidate drops out."""
    top_k: Node | None = None
    """The TopK that orders the rows, if nothing else chooses among them afterwards."""
    suppression: Suppression | None = None


def find_selection(view: View) -> ChosenRows:
    def keeps_rows(step: Step) -> bool:
        return step.node.op in _KEEP_ROWS

    outputs = [value.name for value in view.root.graph.output]
    choosers = [node for node in view.nodes if node.op in _CHOOSERS]
    if choosers:
        visible = view.upstream(outputs, keeps_rows)
        choosers = [node for node in choosers if not visible.isdisjoint(node.outputs) and _reads_scores(view, node)]
    # The last output of each tells which rows were chosen. Scores alone, as of a classifier, are no rows.
    looked_up = view.downstream([node.outputs[-1] for node in choosers], keeps_rows)
    if not any(name in looked_up and view.elem(name) in FLOAT_TYPES for name in outputs):
        return ChosenRows()
    chosen = looked_up | view.downstream([node.outputs[0] for node in choosers], keeps_rows)
    thresholds = [threshold for node in choosers for threshold in _thresholds(view, node)]
    last = choosers[-1]
    is_ranked = last.op == "TopK" and last.scope is view.root and attribute(last.proto, "sorted", 1)
    suppressions = (_suppression(view, node) for node in choosers if node.op == "NonMaxSuppression")
    return ChosenRows(
        outputs=tuple(name for name in outputs if name in chosen),
        thresholds=tuple(thresholds),
        top_k=last if is_ranked else None,
        suppression=next(filter(None, suppressions), None),
    )


def _suppression(view: View, node: Node) -> Suppression | None:
    overlap = scalar(view, node.inputs[3]) if len(node.inputs) > 3 else None
    return None if overlap is None else Suppression(overlap, bool(attribute(node.proto, "center_point_box", 0)))


def leads(top_k: Node, candidates: Array, chosen: Array) -> Array:
    """By what share of the best score each row that a TopK chose beat the best one that it left out."""
    axis = attribute(top_k.proto, "axis", -1)
    sign = 1 if attribute(top_k.proto, "largest", 1) else -1
    scores, winners = (sign * np.moveaxis(values.astype(np.float64), axis, -1) for values in (candidates, chosen))
    count = winners.shape[-1]
    if not winners.size or count == scores.shape[-1]:
        return np.ones(winners.shape)
    runner_up = np.partition(scores, -count - 1, -1)[..., -count - 1, None]
    with np.errstate(all="ignore"):
        shares = (winners - runner_up) / np.abs(winners).max(-1, keepdims=True)
    return np.asarray(np.nan_to_num(shares, nan=0, posinf=1))


def _comparisons(view: View, chooser: Node) -> list[Node]:
    """Those of floats, from which a NonZero or a Compress gets its condition."""
    behind = view.upstream(chooser.inputs[-1:], lambda step: view.elem(step.source) not in FLOAT_TYPES)
    makers = (view.producer[name] for name in behind if name in view.producer)
    return [node for node in makers if node.op in _COMPARISONS and view.elem(node.inputs[0]) in FLOAT_TYPES]


def _reads_scores(view: View, chooser: Node) -> bool:
    if chooser.op in ("NonZero", "Compress"):
        return bool(_comparisons(view, chooser))
    return view.elem(chooser.inputs[0]) in FLOAT_TYPES


def _thresholds(view: View, chooser: Node) -> list[float]:
    if chooser.op == "NonMaxSuppression":
        names = list(chooser.inputs[4:])
    elif chooser.op == "TopK":
        names = []
    else:
        names = [name for node in _comparisons(view, chooser) for name in node.inputs]
    values = (scalar(view, name) for name in names)
    return [value for value in values if value is not None]
