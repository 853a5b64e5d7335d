"""How large tensors are, and how much work nodes do: measured where possible, guessed elsewhere."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from amp.graph.nodes import Node
from amp.graph.ops import LOOKUPS, OPS, SHAPE_READERS, VIEWS
from amp.graph.shapes.dims import Dim, estimated
from amp.graph.shapes.symbolic import symbolic
from amp.graph.sites import Site
from amp.graph.view import View

_GUESSED_AXIS = 32
_GUESSED_SIZE = 1 << 14
_LAUNCH_BYTES = 1 << 20  # starting a kernel takes microseconds, in which a GPU moves at least this much
_CHEAPEST_LAUNCH = 4096


@dataclass(frozen=True)
class Range:
    """The extremes of one tensor over all samples. Either may be infinite."""

    lowest: float
    highest: float

    @property
    def largest(self) -> float:
        """The largest finite magnitude that is known."""
        return max((abs(end) for end in (self.lowest, self.highest) if math.isfinite(end)), default=0.0)


@dataclass(frozen=True)
class Measures:
    """What running the model showed. A tensor that no sample reached is absent."""

    ranges: dict[str, Range] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    last_axes: dict[str, int] = field(default_factory=dict)
    inside: dict[str, float] = field(default_factory=dict)
    """By a fused op's first output: the largest magnitude of the products and sums within it."""
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The longest that each axis of each input was."""
    made_up: bool = False
    """Whether amp invented the inputs."""


def launch_bytes(view: View) -> int:
    """What a kernel's launch is worth. Size counts too: a Cast pays if it makes the file a hundredth smaller."""
    return min(_LAUNCH_BYTES, max(_CHEAPEST_LAUNCH, view.model.size() // 100))


class Costs:
    def __init__(self, view: View, measures: Measures) -> None:
        self.view, self.measures, self.launch = view, measures, view.once(launch_bytes)
        self._known = symbolic(view)
        self._lengths = self._known.lengths(measures.input_shapes)
        self._sizes = self._sizes_by_shape() | measures.sizes
        for node in view.nodes:
            if node.op.endswith("QuantizeLinear"):  # integer tensors are not measured
                self._sizes[node.outputs[0]] = self.size(node.inputs[0])
            for name in node.outputs:
                if name not in self._sizes and name:  # it is taken to be as large as the data that it is made from
                    data = (self.size(read) for read in node.inputs if read and read not in view.constants)
                    self._sizes[name] = max(data, default=_GUESSED_SIZE) if node.op not in LOOKUPS else _GUESSED_SIZE

    def size(self, name: str) -> int:
        return self._sizes.get(name, _GUESSED_SIZE)

    def axis(self, name: str, index: int) -> int:
        shape = self._known.likely(name) or ()
        measured = self.measures.last_axes.get(name) if index == -1 else None
        return measured or self._length(shape[index] if -len(shape) <= index < len(shape) else None) or 1

    def cast(self, name: str) -> int:
        """A Cast reads four bytes and writes two, or the reverse."""
        return 6 * self.size(name) + self.launch

    def fence(self, sites: Collection[Site]) -> int:
        """The Casts around these sites, should they alone be fp32."""
        reads = {name for site in sites for name in site.reads if name not in self.view.constants}
        writes = {name for site in sites for name in site.writes}
        return sum(map(self.cast, reads ^ writes))

    def fp32_extra(self, site: Site) -> int:
        """The bytes that the site moves, or its weights take, in fp32 beyond those in 16 bits."""
        names = (*site.reads, *site.writes)
        if site.node.op in SHAPE_READERS or site.node.op in VIEWS or site.node.bodies:
            names = tuple(name for name in names if name in self.view.constants)
        return 2 * sum(map(self.size, names))

    def work(self, node: Node) -> int:
        """Multiply-adds."""
        rule = OPS[node.op].work if node.op in OPS and len(node.inputs) > 1 else None
        return rule(node, self) if rule else 0

    def is_exact(self, node: Node) -> bool:
        """Whether `work` rests on no guess."""
        names = filter(None, (*node.inputs[:2], *node.outputs[:1]))
        return all(name in self.measures.sizes or None not in self.view.shapes.get(name, (None,)) for name in names)

    def _sizes_by_shape(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for shape, names in self._known.likely_shapes.items():
            sizes.update(dict.fromkeys(names, math.prod(map(self._length, shape))))
        return sizes

    def _length(self, dim: Dim | None) -> int:
        return _GUESSED_AXIS if dim is None else estimated(dim, self._lengths, _GUESSED_AXIS)
