"""Hazards that calibration finds, and the powers of two that cure some of them."""

from __future__ import annotations

import math
from collections.abc import Collection

from amp.graph.costs import Measures
from amp.graph.ops import POLES, SCALABLE, SHAPE_READERS
from amp.graph.sites import Site, Sites
from amp.plan.constants import Constants
from amp.plan.plan import Rescale, Why, limit, number

HEADROOM = 4
"""Unseen inputs may drive a tensor this many times further than the samples did."""

_LARGEST_SHIFT = 60


class Ranges:
    def __init__(self, sites: Sites, constants: Constants, measures: Measures, scaled: Collection[str]) -> None:
        """Overflow in the `scaled` values, a backward pass, is left to the loss scaler."""
        self._sites, self._constants, self._measures, self._scaled = sites, constants, measures, scaled
        self._form = sites.form
        self._top = self._form.largest / HEADROOM
        self._bottom = self._form.smallest_normal * HEADROOM

    def hazard(self, site: Site) -> Why | None:
        if site.node.op in SHAPE_READERS:
            return None
        for role, names in (("output", site.writes), ("input", site.reads)):
            for name in names:
                if why := self._out_of_range(name, role if role == "output" else f"input {name!r}"):
                    return why
        inside = self._measures.inside.get(site.key, 0)
        if inside > self._top and site.key not in self._scaled:
            return self._overflow("a product inside it", inside)
        for position in POLES.get(site.node.op, ()):
            seen = self._measures.ranges.get(site.node.inputs[position])
            if seen and 0 < seen.lowest < self._form.smallest_normal and site.node.op != "Sqrt":
                return self._underflow(f"input {site.node.inputs[position]!r} falls to", seen.lowest)
        return None

    def _out_of_range(self, name: str, what: str) -> Why | None:
        seen = self._measures.ranges.get(name)
        if seen and seen.largest > self._top and name not in self._scaled:
            return self._overflow(what, seen.largest)
        if seen and 0 < seen.largest < self._bottom:
            return self._underflow(f"{what} is at most", seen.largest)
        for reader in self._sites.readers.get(name, []) if what == "output" else ():
            positions = POLES.get(reader.node.op, ()) if reader.node.op != "Sqrt" else ()
            is_pole = any(reader.node.inputs[position] == name for position in positions)
            if is_pole and seen and 0 < seen.lowest < self._form.smallest_normal:
                return self._underflow(f"output, which {reader.node.op} reads, falls to", seen.lowest)
        return None

    def _overflow(self, what: str, largest: float) -> Why:
        close = f", and unseen inputs need {HEADROOM}x headroom" if largest <= self._form.largest else ""
        return Why("overflow", f"{what} reaches {number(largest)}, {limit(self._form)}{close}")

    def _underflow(self, what: str, value: float) -> Why:
        floor = f"{self._form.name} loses digits below {number(self._form.smallest_normal)}"
        return Why("underflow", f"{what} {number(value)}, {floor}")

    def rescale(self, site: Site, why: Why) -> Rescale | None:
        """The smallest powers of two that bring the operands, the bias and the result into range."""
        node, constants = site.node, self._sites.view.constants
        bias = node.inputs[2] if len(node.inputs) > 2 else ""
        if node.op not in SCALABLE or (bias and bias not in constants):
            return None
        left, right, result = (self._shifts(name) for name in (*node.inputs[:2], site.key))
        if not (left and right and result):
            return None
        if bias:  # a bias that vanishes beside the result does no harm
            fitting = self._shifts(bias)
            result = range(max(result.start, fitting.start), result.stop)
        # Shifting a weight is free; shifting an activation costs a Mul.
        prices = [1 if name in constants else 100 for name in node.inputs[:2]]
        options = []
        for first in left:
            seconds = range(max(right.start, result.start - first), min(right.stop, result.stop - first))
            if seconds:
                second = min(max(0, seconds.start), seconds[-1])
                options.append((prices[0] * abs(first) + prices[1] * abs(second), first, second))
        best = min(options, default=(0, 0, 0))
        return Rescale(best[1], best[2], why.reason) if best[0] else None

    def _shifts(self, name: str) -> range:
        """The exponents k for which the value times 2**-k is safe in 16 bits; none if it is unmeasured."""
        if name in self._sites.view.constants:
            largest, top = self._constants.extents[name].largest, self._form.largest
        elif name in self._measures.ranges:
            largest, top = self._measures.ranges[name].largest, self._top
        else:
            return range(0)
        if name in self._scaled:
            largest = min(largest, top)
        if largest == 0:
            return range(-_LARGEST_SHIFT, _LARGEST_SHIFT + 1)
        # What is shifted anyway keeps its small values well clear of the subnormals.
        first = math.ceil(math.log2(largest / top))
        last = math.floor(math.log2(largest / (self._bottom * 256)))
        last = max(last, 0) if largest >= self._bottom else last
        return range(max(first, -_LARGEST_SHIFT), min(last, _LARGEST_SHIFT) + 1)
