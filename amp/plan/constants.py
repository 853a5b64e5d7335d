"""Hazards in constants: values that 16 bits would turn into inf or 0."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import TensorProto

from amp.graph.ops import MOVES, POLES, SCALABLE, VIEWS
from amp.graph.sites import Site, Sites
from amp.model.builder import attribute
from amp.model.formats import FLOAT
from amp.plan.plan import Why, limit, number

_PASS_HUGE = MOVES | {"Add", "Sub", "Mul", "Neg", "Abs", "Sum", "Mean", "Min", "Max", "Cast", "CastLike"}
_PASS_HUGE |= {"ScatterND", "ScatterElements", "ReduceMin", "ReduceMax", "ReduceSum", "Dropout", "Relu"}
_PASS_TINY = MOVES | {"Add", "Sub", "Mul", "Sum", "Min", "Max", "Clip", "Sqrt", "Cast", "CastLike"}
_VALUE_ATTRIBUTES = {"ConstantOfShape": ("value",), "Pad": ("value",), "Clip": ("min", "max")}


@dataclass(frozen=True)
class Extent:
    largest: float
    """The largest finite magnitude."""
    vanishing: int
    """How many nonzero values round to zero."""


class Constants:
    """Reads each fp32 constant once, and finds the sites that must not see it rounded."""

    def __init__(self, sites: Sites) -> None:
        self._sites, self._view, self._form = sites, sites.view, sites.form
        stored = {**self._view.constants, **self._view.defaults}
        self.extents = {
            name: self._extent(tensor)
            for name, tensor in stored.items()
            if tensor.data_type == FLOAT and name in sites.readers
        }

    def fits(self, name: str, shift: int = 0) -> bool:
        largest = math.ldexp(self.extents[name].largest, -shift)
        return largest == 0 or self._form.smallest_normal <= largest <= self._form.largest

    @cached_property
    def hazards(self) -> dict[str, Why]:
        pins: dict[str, Why] = {}
        for name, extent in self.extents.items():
            self._judge(f"constant {name!r}", extent, [(site, name) for site in self._sites.readers[name]], pins)
        for site in self._sites.all.values():
            for name in _VALUE_ATTRIBUTES.get(site.node.op, ()):
                value = attribute(site.node.proto, name)
                if value is None or (site.node.op == "Clip" and abs(value) > 1):
                    continue
                tensor = value if isinstance(value, TensorProto) else TensorProto(data_type=FLOAT, float_data=[value])
                self._judge(f"the {name} of {site.node.label!r}", self._extent(tensor), [(site, "")], pins)
            if site.node.op == "Cast" and (largest := self._largest_behind(site.node.inputs[0])) > self._form.largest:
                self._judge(f"a constant before {site.node.label!r}", Extent(largest, 0), [(site, "")], pins)
        return pins

    def guarded_by(self, name: str, why: Why) -> dict[str, Why]:
        """The sites that divide by a value to which the tiny, computed `name` is added."""
        pins: dict[str, Why] = {}
        uses = [(site, name) for site in self._sites.readers.get(name, []) if site.node.op in ("Add", "Max", "Clip")]
        self._spread(uses, why, False, pins)
        return pins

    def _largest_behind(self, name: str, steps: int = 4) -> float:
        """The largest double or integer scalar that a few steps of arithmetic bring into this value."""
        view = self._view
        if view.elem(name) not in (TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64):
            return 0.0
        if (value := view.small_constant(name)) is not None:
            return float(np.abs(value.astype(float)[np.isfinite(value)]).max(initial=0))
        maker = view.producer.get(name)
        if maker is None or not steps or maker.op not in (*VIEWS, "Add", "Sub", "Mul", "Neg", "Where", "Expand"):
            return 0.0
        data = maker.inputs[:1] if maker.op in (*VIEWS, "Expand") else maker.inputs
        return max(self._largest_behind(read, steps - 1) for read in data)

    def _extent(self, tensor: TensorProto) -> Extent:
        largest, vanishing = 0.0, 0
        for chunk in self._view.model.float_chunks(tensor):
            sizes = np.abs(chunk)
            top = sizes.max(initial=0)
            largest = max(largest, float(top if top < np.inf else sizes[np.isfinite(sizes)].max(initial=0)))
            vanishing += int(np.count_nonzero(sizes[sizes <= np.float32(self._form.smallest / 2)]))
        return Extent(largest, vanishing)

    def _judge(self, what: str, extent: Extent, uses: list[tuple[Site, str]], pins: dict[str, Why]) -> None:
        form = self._form
        if extent.largest > form.largest:
            why = Why("constant too large", f"{what} reaches {number(extent.largest)}, {limit(form)}")
            self._spread([(s, name) for s, name in uses if not self._saturates(s, name)], why, True, pins)
        elif 0 < extent.largest < form.smallest_normal:
            floor = f"{form.name} loses digits below {number(form.smallest_normal)}"
            why = Why("constant too small", f"{what} is at most {number(extent.largest)}, {floor}")
            self._spread(uses, why, False, pins)
        elif 1 - form.epsilon <= extent.largest < 1:
            why = Why("constant too small", f"{what} keeps a value from reaching 1 by less than {form.name} holds")
            bounds = [(site, name) for site, name in uses if site.node.op in ("Clip", "Min")]
            self._spread([(site, name) for site, name in bounds if self._meets_pole(site, name)], why, False, pins)
        elif extent.vanishing:
            why = Why("constant too small", f"{what} holds values that are 0 in {form.name}, and is divided by")
            self._spread([(site, name) for site, name in uses if self._meets_pole(site, name)], why, False, pins)

    def _spread(self, uses: list[tuple[Site, str]], why: Why, huge: bool, pins: dict[str, Why]) -> None:
        """Pin the readers, and follow the value for as long as it may still be out of range.

        Calibration cannot stand in for this: samples without padding never show a mask's lowest float.
        """
        waiting = [(site, name, False) for site, name in uses]
        while waiting:
            site, name, mixed = waiting.pop()
            # A tiny constant that is mixed with data matters only where the mixture is divided by.
            if (mixed and not self._meets_pole(site, name)) or pins.get(site.key, ("",))[0] == why.rule:
                continue
            pins[site.key] = why
            op = site.node.op
            inputs = site.node.inputs
            divides = op == "Div" and name == inputs[1]
            if divides and not (huge or mixed):  # dividing by a tiny constant gives a huge result
                results = [(reader, site.key) for reader in self._sites.readers.get(site.key, [])]
                self._spread(results, why._replace(rule="constant too large"), True, pins)
            adds_huge = huge and ((op == "Div" and not divides) or (op in SCALABLE and name in inputs[2:]))
            passes = adds_huge or op in (_PASS_HUGE if huge else _PASS_TINY)
            mixed = not huge and (mixed or len(site.reads) > 1 or op == "Clip")
            for result in site.writes if passes or not name else ():
                waiting += [(reader, result, mixed) for reader in self._sites.readers.get(result, [])]

    def _meets_pole(self, site: Site, name: str, steps: int = 4) -> bool:
        node = site.node
        if any(node.inputs[index] == name for index in POLES.get(node.op, ()) if index < len(node.inputs)):
            return True
        if node.op == "Pow":
            exponent = self._view.small_constant(node.inputs[1])
            return node.inputs[0] == name and (exponent is None or bool((exponent < 1).any()))
        if not steps or node.op not in _PASS_TINY:
            return False
        uses = ((reader, result) for result in site.writes for reader in self._sites.readers.get(result, []))
        return any(self._meets_pole(reader, result, steps - 1) for reader, result in uses)

    def _saturates(self, site: Site, name: str) -> bool:
        """Whether the largest 16-bit value does exactly what the constant does, at this reader."""
        node, value = site.node, self._view.small_constant(name)
        if value is None or value.size != 1:
            return False
        if node.op == "Clip":
            return node.inputs.index(name) == (1 if value.item() < 0 else 2)
        if node.op in ("Min", "Max"):
            return len(set(node.inputs)) > 1 and (node.op == "Max") == (value.item() < 0)
        # Scores replaced by it get a weight of exactly 0, or equal weights where all are replaced.
        readers = self._view.readers.get(node.outputs[0], [])
        into_softmax = bool(readers) and all(reader.op == "Softmax" for reader in readers)
        others_fit = all(read == name or read not in self.extents or self.fits(read) for read in site.reads)
        is_mask = node.op == "Where" and value.item() < 0 and node.outputs[0] not in self._view.outputs
        return is_mask and into_softmax and others_fit
