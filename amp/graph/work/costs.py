"""How large tensors are, and how much work nodes do: measured where possible, guessed elsewhere."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from amp.graph.nodes import Node
from amp.graph.ops import ATTENTIONS, DOT_PRODUCTS, INTEGER_PRODUCTS, LOOKUPS, SHAPE_READERS, VIEWS
from amp.graph.sites import Site
from amp.graph.view import View
from amp.model.builder import attribute

GUESSED_AXIS = 32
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


class Costs:
    def __init__(self, view: View, measures: Measures) -> None:
        self.view, self.measures = view, measures
        # Size counts too: a Cast is always worth its launch if it makes the file a hundredth smaller.
        self.launch = min(_LAUNCH_BYTES, max(_CHEAPEST_LAUNCH, view.model.size() // 100))
        self._sizes = dict(measures.sizes)
        for name, shape in view.shapes.items():
            if name not in self._sizes:
                self._sizes[name] = math.prod([GUESSED_AXIS if axis is None else axis for axis in shape])
        for node in view.nodes:
            for name in node.outputs:
                if name not in self._sizes:
                    data = (self.size(read) for read in node.inputs if read and read not in view.constants)
                    self._sizes[name] = max(data, default=_GUESSED_SIZE) if node.op not in LOOKUPS else _GUESSED_SIZE

    def size(self, name: str) -> int:
        return self._sizes.get(name, _GUESSED_SIZE)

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
        if node.op in INTEGER_PRODUCTS:
            return self._integer_work(node)
        if node.op not in DOT_PRODUCTS or len(node.inputs) < 2:
            return 0
        op, (left, right) = node.proto.op_type.removeprefix("Fused"), node.inputs[:2]
        result = next(filter(None, node.outputs), "")
        shape = self.view.shapes.get(right) or (None,)
        if op in ("Conv", "ConvTranspose"):
            return self.size(result if op == "Conv" else left) * self.size(right) // (shape[0] or GUESSED_AXIS)
        if op == "Gemm":
            return math.isqrt(self.size(left) * self.size(right) * self.size(result))
        if op in ("LSTM", "GRU", "RNN"):
            return self.size(left) // self._last_axis(left) * sum(map(self.size, node.inputs[1:3]))
        if node.op == "com.microsoft.Attention":  # it makes Q, K and V too
            return self.size(left) * (shape[-1] or GUESSED_AXIS) + 2 * self.size(result) * self._tokens(left)
        if node.op in ATTENTIONS:
            return 2 * self.size(result) * self._tokens(right)
        if op == "MatMul" and len(shape) > 1 and shape[-2] and not attribute(node.proto, "transB"):
            return self.size(result) * shape[-2]
        return self.size(result) * self._last_axis(left)

    def is_exact(self, node: Node) -> bool:
        """Whether `work` rests on no guess."""
        names = filter(None, (*node.inputs[:2], *node.outputs[:1]))
        return all(name in self.measures.sizes or None not in self.view.shapes.get(name, (None,)) for name in names)

    def _last_axis(self, name: str) -> int:
        return self.measures.last_axes.get(name) or (self.view.shapes.get(name) or (None,))[-1] or GUESSED_AXIS

    def _tokens(self, name: str) -> int:
        """In attention, they are the axis before the last."""
        return (None, None, *self.view.shapes.get(name, ()))[-2] or GUESSED_AXIS

    def _integer_work(self, node: Node) -> int:
        """Integer tensors are not measured, so this goes by the float tensor that was quantised."""
        data, weight = node.inputs[0], node.inputs[INTEGER_PRODUCTS[node.op]]
        maker = self.view.producer.get(data)
        if maker and maker.op.endswith("QuantizeLinear"):
            data = maker.inputs[0]
        shape = self.view.shapes.get(weight) or (None, None)
        if "Conv" in node.op:
            channels = (shape[1] or GUESSED_AXIS) * attribute(node.proto, "group", 1)
            stride = math.prod(attribute(node.proto, "strides", []))
            return self.size(data) * self.size(weight) // int(channels * stride)
        return self.size(data) * (shape[0 if attribute(node.proto, "transB") else -1] or GUESSED_AXIS)
