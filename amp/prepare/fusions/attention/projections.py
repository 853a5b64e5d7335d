"""The products and biases that make the queries, keys and values, where a fused op can take them in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from amp.graph.nodes import Node
from amp.graph.patterns.steps import is_read_only_by, made_by, readers_of
from amp.graph.view import View
from amp.model.blobs import Computed
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention.heads import Operand
from amp.prepare.fusions.biases import split_bias

# Elements of one weight. Larger products fill a GPU on their own, and joining them takes memory.
_LARGEST_JOINED = 1 << 22


class Projection(NamedTuple):
    unbiased: str
    bias: str
    """Empty if there is none."""
    width: int
    nodes: tuple[Node, ...]


def projections(view: View, operands: Sequence[Operand]) -> list[Projection]:
    """Each operand apart from its bias; nothing unless the op can read all three just as they were made."""
    found = []
    for operand in operands:
        if not operand.is_as_it_stands or not operand.stop.is_private:
            return []
        name, sizes = operand.stop.name, operand.stop.layout.sizes
        width, biased = sizes["H"] * sizes["D"], split_bias(view, name, readers_of(view, name))
        assert isinstance(width, int)
        found.append(
            Projection(biased.value, biased.bias, width, (biased.node,)) if biased else Projection(name, "", width, ())
        )
    return found


def shared_input_products(view: View, parts: Sequence[Projection]) -> list[Node]:
    """The three MatMuls, if they can be one: they read the same tensor, and weights of the same shape."""
    products = []
    for part in parts:
        product = made_by(view, part.unbiased, "MatMul")
        if product is None or product.inputs[1] not in view.constants:
            return []
        if part.nodes and not is_read_only_by(view, part.unbiased, part.nodes):
            return []
        if any(reader.scope is not product.scope for reader in view.readers[product.inputs[1]]):
            return []  # the weight would be stored twice
        products.append(product)
    kinds = {(product.inputs[0], view.shapes[product.inputs[1]], product.scope) for product in products}
    dims = view.constants[products[0].inputs[1]].dims
    return products if len(kinds) == 1 and len(dims) == 2 and dims[0] * dims[1] <= _LARGEST_JOINED else []


def joined_bias(out: Emitter, parts: Sequence[Projection]) -> str:
    return _side_by_side(out, [part.bias for part in parts], [part.width for part in parts], ())


def joined_weight(out: Emitter, products: Sequence[Node]) -> str:
    names = [product.inputs[1] for product in products]
    rows, width = out.view.constants[names[0]].dims
    return _side_by_side(out, names, [width] * len(names), (rows,))


def _side_by_side(out: Emitter, names: list[str], widths: list[int], rows: tuple[int, ...]) -> str:
    """Stored tensors joined along their last axis, with zeros for an empty name."""
    model, constants, dims = out.view.model, out.view.constants, (*rows, sum(widths))

    def content() -> Iterator[bytes]:
        pieces = []
        for name, width in zip(names, widths, strict=True):
            pieces.append(model.array(constants[name]) if name else np.zeros((*rows, width), np.float32))
        yield np.concatenate(pieces, axis=-1).tobytes()

    def make() -> str:
        name = out.names.fresh(f"{next(filter(None, names), 'amp_bias')}_qkv")
        return out.weight(name, dims, Computed(4 * int(np.prod(dims)), content))

    return out.shared(("joined", *names, *widths), make)
