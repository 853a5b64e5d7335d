"""What calibration and verification measure of inner tensors, and how the readings are summed up."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from amp.graph.ops import DOT_PRODUCTS, REORDERINGS
from amp.graph.view import View
from amp.graph.work.costs import Measures, Range
from amp.measure.observers import RAN, Key, Meter
from amp.model.formats import FLOAT, LOW_TYPES, Array
from amp.runtime.intermediates.kernel import inside_of


class Watcher:
    """Records sizes around matmuls and the tensors inside kernels; with `ranges`, every tensor."""

    def __init__(self, view: View, *, ranges: bool) -> None:
        self._view, self._ranges = view, ranges
        dots = [node for node in view.nodes if node.op in DOT_PRODUCTS]
        self._operands = {name for node in dots for name in (*node.inputs[:2], *node.outputs[:1])}
        self._same_as: dict[str, str] = {}
        self._owners: dict[str, str] = {}  # for a tensor inside a kernel, the op's result
        self._lowest: dict[str, float] = {}
        self._highest: dict[str, float] = {}
        self._counts: dict[Key, int] = {}
        self.graphs_run: set[int] = set()

    def watches(self, name: str) -> bool:
        kind = self._view.types.get(name)
        is_float = kind is not None and not kind.container and (kind.elem == FLOAT or kind.elem in LOW_TYPES)
        return is_float and name not in self._view.constants

    def __call__(self, meter: Meter, name: str, maker: NodeProto | None) -> None:
        owner = inside_of(maker) if maker else None
        if owner and not self.watches(name):
            self._owners[name] = owner
            _record_extremes(meter, name, meter.out.reshape(name, [-1]))
        if not self.watches(name) or not (self._ranges or name in self._operands):
            return
        out, node = meter.out, self._view.producer.get(name)
        if name in self._operands and (self._view.shapes.get(name) or (None,))[-1] is None:
            axes = out.op("Concat", out.ints([1]), out.op("Shape", name), axis=0)
            meter.record(("last axis", name), out.op("Gather", axes, out.ints([-1])), channel="integer")
        if self._ranges and node and node.op in REORDERINGS and self.watches(node.inputs[0]):
            self._same_as[name] = self._same_as.get(node.inputs[0], node.inputs[0])
            return
        flat = out.reshape(name, [-1])
        meter.record(("size", name), out.op("Shape", flat), channel="integer")
        if self._ranges:
            _record_extremes(meter, name, flat)

    def absorb(self, readings: dict[Key, Array]) -> None:
        """Take in one sample. An infinity, as in a mask, does not hide the finite extremes of other samples."""
        for (what, name), reading in readings.items():
            value = float(reading[0])
            if value == -np.inf or value != value:
                continue
            if what == RAN:
                self.graphs_run.add(int(name))
            elif what in ("size", "last axis"):
                self._counts[what, name] = max(self._counts.get((what, name), 0), int(value))
            elif what in ("lowest", "highest"):
                extremes = self._lowest if what == "lowest" else self._highest
                known = extremes.get(name, np.inf)
                extremes[name] = value if known == np.inf else known if value == np.inf else max(known, value)

    def measures(self) -> Measures:
        ranges = {name: Range(-self._lowest.get(name, 0.0), highest) for name, highest in self._highest.items()}
        inside: dict[str, float] = {}
        for name in self._owners.keys() & ranges.keys():
            owner = self._owners[name]
            inside[owner] = max(inside.get(owner, 0.0), ranges.pop(name).largest)
        sizes = {name: count for (what, name), count in self._counts.items() if what == "size"}
        axes = {name: count for (what, name), count in self._counts.items() if what == "last axis"}
        ranges.update({name: ranges[source] for name, source in self._same_as.items() if source in ranges})
        sizes.update({name: sizes[source] for name, source in self._same_as.items() if source in sizes})
        return Measures(ranges, sizes, axes, inside)


def _record_extremes(meter: Meter, name: str, flat: str) -> None:
    meter.record(("lowest", name), meter.out.op("ReduceMin", flat), channel="negated")
    meter.record(("highest", name), meter.out.op("ReduceMax", flat))
