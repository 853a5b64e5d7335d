"""Emitting the Reshapes and the Transpose that take a tensor from one layout to another."""

from __future__ import annotations

from amp.graph.shapes.dims import product
from amp.graph.shapes.layouts import Layout
from amp.prepare.editing import Emitter

# B is the batch, S the tokens, H the heads and D a head's size.
FLAT, SPLIT = "B S HD", "B H S D"


def can_be_rearranged(layout: Layout) -> bool:
    """A Reshape can work out one size, so only one axis may mix a dynamic size with others."""
    mixed = []
    for axis in layout.axes:
        if len(axis) > 1:
            mixed += [letter for letter in axis if not isinstance(layout.sizes[letter], int)]
    return len(mixed) <= 1


def needs_transpose(first: Layout, second: Layout) -> bool:
    return "".join(first.axes) != "".join(second.axes)


def rearranged(out: Emitter, name: str, source: Layout, target: Layout) -> str:
    if needs_transpose(source, target):
        if sorted(source.axes) != sorted(target.axes):
            apart = Layout(tuple("".join(source.axes)), source.sizes)
            name, source = _reshaped(out, name, source, apart), apart
        permuted = (
            target if sorted(source.axes) == sorted(target.axes) else Layout(tuple("".join(target.axes)), source.sizes)
        )
        name, source = out.op("Transpose", name, perm=source.permutation_to(permuted)), permuted
    return _reshaped(out, name, source, target)


def _reshaped(out: Emitter, name: str, source: Layout, target: Layout) -> str:
    if source.axes == target.axes:
        return name
    sizes: list[int | str] = []
    for place, axis in enumerate(target.axes):
        size = product(target.sizes[letter] for letter in axis)
        if isinstance(size, int):
            sizes.append(size)
        elif axis not in source.axes:
            sizes.append(-1)
        elif source.axes.index(axis) == place:
            sizes.append(0)  # Reshape keeps that axis as it is
        else:
            sizes.append(out.sizes(name, [source.axes.index(axis)]))
    numbers = [size for size in sizes if isinstance(size, int)]
    if len(numbers) == len(sizes):
        return out.reshape(name, numbers)
    parts = [out.ints([size]) if isinstance(size, int) else size for size in sizes]
    return out.op("Reshape", name, out.op("Concat", *parts, axis=0))
