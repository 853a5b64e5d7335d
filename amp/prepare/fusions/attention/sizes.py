"""A fused op's sizes at run time, each as a vector of one element."""

from __future__ import annotations

from dataclasses import dataclass

from amp.graph.nodes import Node
from amp.graph.shapes.dims import Dim
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention.stretching import TensorAxis, first_axis, node_order


@dataclass(frozen=True)
class OpSizes:
    out: Emitter
    first_node: Node
    """The earliest that the op replaces."""
    own: dict[str, tuple[Dim, TensorAxis]]
    """The batch, the queries and the new keys: each size, and the operand's axis that has it."""
    past: str
    """The keys in the cache, if the op takes it."""

    def batch(self) -> str:
        return self._read("batch")

    def query_count(self) -> str:
        return self._read("queries")

    def key_count(self) -> str:
        out, new = self.out, self._read("keys")
        if not self.past:
            return new
        return out.shared(
            ("all keys", out.shape(self.past)[2], new), lambda: out.op("Add", out.sizes(self.past, [2]), new)
        )

    def _read(self, what: str) -> str:
        """From an earlier tensor where there is one, so that an operand need not be made just for its size."""
        out, (size, place) = self.out, self.own[what]
        if isinstance(size, int):
            return out.ints([size])
        earlier, order = first_axis(out.view, size, self.first_node), out.view.once(node_order)
        maker = out.view.producer.get(earlier.tensor) if earlier else None
        if earlier and (maker is None or order[maker] < order[self.first_node]):
            place = earlier
        return out.shared(place, lambda: out.sizes(place.tensor, [place.axis]))
