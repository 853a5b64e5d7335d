"""The extremes of a model's fp32 constants, for which each is read once."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from amp.graph.sites import Site, Sites
from amp.model.builder import attribute
from amp.model.formats import FLOAT

_VALUE_ATTRIBUTES = {"ConstantOfShape": ("value",), "Pad": ("value",), "Clip": ("min", "max")}


@dataclass(frozen=True)
class Extent:
    largest: float
    """The largest finite magnitude."""
    vanishing: int
    """How many nonzero values round to zero."""


class Stored(NamedTuple):
    what: str
    """As a reason calls it."""
    name: str
    """Empty for an attribute."""
    extent: Extent
    readers: list[Site]


class Constants:
    def __init__(self, sites: Sites) -> None:
        self._sites, self._view, self._fmt = sites, sites.view, sites.fmt
        stored = {**self._view.constants, **self._view.defaults, **sites.sparse}
        self.extents = {
            name: self._extent(tensor)
            for name, tensor in stored.items()
            if tensor.data_type == FLOAT and name in sites.readers
        }

    def fits(self, name: str, shift: int = 0) -> bool:
        largest = math.ldexp(self.extents[name].largest, -shift)
        return largest == 0 or self._fmt.smallest_normal <= largest <= self._fmt.largest

    @cached_property
    def stored(self) -> list[Stored]:
        """The constants, and the values that nodes hold in attributes."""
        readers = self._sites.readers
        found = [Stored(f"constant {name!r}", name, extent, readers[name]) for name, extent in self.extents.items()]
        for site in self._sites.all.values():
            for name in _VALUE_ATTRIBUTES.get(site.node.op, ()):
                value = attribute(site.node.proto, name)
                if value is None or (site.node.op == "Clip" and abs(value) > 1):
                    continue
                tensor = value if isinstance(value, TensorProto) else TensorProto(data_type=FLOAT, float_data=[value])
                found.append(Stored(f"the {name} of {site.node.label!r}", "", self._extent(tensor), [site]))
        return found

    def _extent(self, tensor: TensorProto) -> Extent:
        largest, vanishing = 0.0, 0
        for chunk in self._view.model.float_chunks(tensor):
            sizes = np.abs(chunk)
            top = sizes.max(initial=0)
            largest = max(largest, float(top if top < np.inf else sizes[np.isfinite(sizes)].max(initial=0)))
            vanishing += int(np.count_nonzero(sizes[sizes <= np.float32(self._fmt.smallest / 2)]))
        return Extent(largest, vanishing)
