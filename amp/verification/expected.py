"""The original's outputs, with all that is needed to read them as their users do."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np
from onnx import ValueInfoProto

from amp.choices import OutputKind
from amp.graph.patterns.state import Pair
from amp.graph.roles import roles_of
from amp.graph.view import View
from amp.model.builder import Builder, Names
from amp.model.model import Model
from amp.samples.spool import Spool, Values
from amp.verification.criteria import Criteria
from amp.verification.detections import BOX, BoxLayout, Detections, Pairing, find_layout
from amp.verification.error import Yardstick, arrays_in, is_float
from amp.verification.kinds import read_output
from amp.verification.margins import find_choice
from amp.verification.pieces import add_labels
from amp.verification.selection import ChosenRows, find_selection, leads

_LEADS = "\0leads"


class Guide:
    """What the graph tells of the outputs. It adds to the original the outputs that tell the rest."""

    def __init__(self, view: View, model: Model, criteria: Criteria, pairs: Iterable[Pair]) -> None:
        """Edits `model`, which is the twin of the view's."""
        names = list(dict.fromkeys(value.name for value in view.root.graph.output))
        self.told = {name: kind for name in names if (kind := criteria.kind_of(name))}
        """The kinds that the user gave."""
        inputs = {pair.output: pair.input for pair in pairs}
        is_stream = bool(inputs) and not roles_of(view).caches
        self.readings = {n: read_output(view, n, self.told.get(n), inputs.get(n), is_stream) for n in names}
        self.selection = find_selection(view)
        out = Builder(model.proto, model.proto.graph, Names(model.proto.graph))
        self.labels = {}
        """For each packed output, the added one that tells its pieces apart."""
        for name, reading in self.readings.items():
            if reading.packing.nodes:
                self.labels[name] = add_labels(out, reading.packing, name)
        top_k = self.selection.top_k
        self._ranking = [out.op("Identity", name) for name in (top_k.inputs[0], top_k.outputs[0])] if top_k else []
        self.choices = {name: choice for name in names if (choice := find_choice(view, name))}
        self.scores = {name: [out.op("Identity", n) for n in choice.scores] for name, choice in self.choices.items()}
        """For each output that holds a choice, the added ones that it was made from."""
        out.graph.output.extend(ValueInfoProto(name=name) for name in chain(self._ranking, *self.scores.values()))

    def compact(self, results: Values) -> Values:
        """The results of a run of the edited model, as they are kept."""
        kept = {name: results[name] for name in chain(self.readings, *self.scores.values()) if name in results}
        for name in kept.keys() & self.labels.keys():
            pieces = len(self.readings[name].probabilities)
            kept[self.labels[name]] = results[self.labels[name]].astype(np.min_scalar_type(pieces))
        if self.selection.top_k:
            kept[_LEADS] = leads(self.selection.top_k, *(results[name] for name in self._ranking))
        return kept


class Expected:
    """A list of results. Nothing may be added once they have been judged against."""

    def __init__(self, guide: Guide, beside: Expected | None = None) -> None:
        """For steps over state, `beside` holds the results on the samples, which count for the scales too."""
        self.guide, self._beside = guide, beside
        self.varies = True
        """False if the inputs barely differ, so that the spread of the results tells nothing."""
        self.vectors = Counter[str]()
        """For each output, how many lie along its last axis in all results."""
        self._spool = Spool()

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: int) -> Values:
        return {name: value for name, value in self._spool[index].items() if name in self.guide.readings}

    def append(self, results: Values) -> None:
        self._spool.append(self.guide.compact(results))
        for name in results.keys() & self.guide.readings.keys():
            self.vectors[name] += sum(math.prod(array.shape[:-1]) for array in arrays_in(results[name]))

    def paired(self, index: int, actual: Values) -> tuple[Values, Values, Pairing | None]:
        """The outputs with their labels, and another model's, with a detector's rows made comparable."""
        expected, match = self._spool[index], None
        if self.detections:
            labels = self.guide.labels
            riders = [labels[name] for name in self.detections.layout.names if name in labels]
            match = self.detections.match(expected, actual, expected.get(_LEADS), riders)
        return (match.expected, match.actual, match) if match else (expected, actual, None)

    @property
    def boxes(self) -> tuple[str, ...]:
        """The outputs that hold detections."""
        return self.detections.layout.names if self.detections else ()

    @cached_property
    def clear_leads(self) -> dict[str, float]:
        """For each output that is judged by the margins of its choices, the unit of those."""
        guide = self.guide
        return {
            name: choice.unit([kept[score] for score in guide.scores[name]] for kept in self._all())
            for name, choice in guide.choices.items()
            if name not in self.boxes
        }

    @cached_property
    def floats(self) -> dict[str, bool]:
        """For each output, whether it holds quantities, and not integers or choices."""
        return {name: is_float(value) and name not in self.clear_leads for name, value in self[0].items()}

    @cached_property
    def yardsticks(self) -> dict[str, Yardstick]:
        yardsticks = {}
        for name, reading in self.guide.readings.items():
            kind = OutputKind.DETECTIONS if name in self.boxes else reading.kind
            yardsticks[name] = Yardstick(replace(reading, kind=kind), varies=self.varies)
        for kept in self._all():
            for name in yardsticks.keys() & kept.keys():
                yardsticks[name].learn(kept[name], kept.get(self.guide.labels.get(name, "")))
        return yardsticks

    @cached_property
    def detections(self) -> Detections | None:
        guide, first = self.guide, self._spool[len(self) - 1]
        told = [name for name, kind in guide.told.items() if kind is OutputKind.DETECTIONS]
        chosen = [name for name in guide.selection.outputs if name not in guide.told or name in told]
        layout = find_layout(first, list(dict.fromkeys(told + chosen)), chosen=bool(chosen))
        if layout and (told or self._holds_boxes(layout, first)):
            # Only of what the user calls detections is it known that nobody reads a row with a score near 0.
            selection = replace(guide.selection, thresholds=(*guide.selection.thresholds, *[0.0] * bool(told)))
            return Detections(layout, self._all(), selection, may_move=True)
        heads = (self._as_head(name, first) for name in guide.labels if name not in guide.told)
        layout = next(filter(None, heads), None)
        return Detections(layout, self._all(), ChosenRows(), may_move=False) if layout else None

    def _all(self) -> Iterator[Values]:
        if self._beside:
            yield from self._beside._all()
        yield from (self._spool[index] for index in range(len(self)))

    def _holds_boxes(self, layout: BoxLayout, kept: Values) -> bool:
        table = layout.table(kept)
        is_ranked = _LEADS not in kept or kept[_LEADS].shape[-1] == table.shape[1]
        return bool(is_ranked and table.shape[-1] >= BOX)

    def _as_head(self, name: str, kept: Values) -> BoxLayout | None:
        """A detector's raw head packs a box and some scores for each of its fixed places."""
        is_score = np.array(self.guide.readings[name].probabilities)[kept[self.guide.labels[name]]]
        if is_score.ndim not in (2, 3) or not is_score.size:
            return None
        for transposed in (False, True):
            layout = BoxLayout((name,), is_score.ndim - 2, transposed)
            rows = layout.columns(is_score)[0]
            if (rows == rows[0]).all() and rows[0].any() and np.count_nonzero(~rows[0]) >= BOX:
                return layout
        return None
