"""Following the axes of a tensor through Reshapes and Transposes, however a rearrangement is spelled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from amp.graph.nodes import Node
from amp.graph.ops import VIEWS
from amp.graph.shapes.dims import Dim, Dims
from amp.model.builder import attribute

REARRANGING = VIEWS | {"Transpose"}


@dataclass(frozen=True)
class Layout:
    """Which logical axes, each a letter, make up each axis of a tensor. Letters of size 1 are left out."""

    axes: tuple[str, ...]
    sizes: Mapping[str, Dim]

    @classmethod
    def of(cls, spelt: str, sizes: Mapping[str, Dim]) -> Layout:
        """From text such as "B S HD"."""
        return cls(tuple(_without_ones(axis, sizes) for axis in spelt.split()), sizes)

    def is_as(self, spelt: str) -> bool:
        return self.axes == Layout.of(spelt, self.sizes).axes

    def permutation_to(self, other: Layout) -> list[int] | None:
        """The Transpose that gives that layout, if one does."""
        left = list(range(len(self.axes)))
        permutation = []
        for wanted in other.axes:
            source = next((axis for axis in left if self.axes[axis] == wanted), None)
            if source is None:
                return None
            left.remove(source)
            permutation.append(source)
        return None if left else permutation

    def across(self, node: Node, shape: Dims, *, forwards: bool) -> Layout | None:
        """The layout of the tensor, of this shape, on the other side of a rearranging node."""
        if node.op != "Transpose":
            return self._regrouped(shape)
        order = attribute(node.proto, "perm") or list(reversed(range(len(self.axes))))
        sources = order if forwards else [order.index(axis) for axis in range(len(order))]
        return Layout(tuple(self.axes[source] for source in sources), self.sizes)

    def _regrouped(self, shape: Dims) -> Layout | None:
        letters, axes = list("".join(self.axes)), []
        for wanted in shape:
            size: Dim = 1
            axes.append("")
            while size != wanted:
                if not letters:
                    return None
                size = size * self.sizes[letters[0]]
                axes[-1] += letters.pop(0)
        return None if letters else Layout(tuple(axes), self.sizes)


def _without_ones(letters: str, sizes: Mapping[str, Dim]) -> str:
    return "".join(letter for letter in letters if sizes[letter] != 1)
