"""The axes that a matrix product sums over."""

from __future__ import annotations

from amp.graph.nodes import Node
from amp.model.builder import attribute

MATRIX_PRODUCTS = ("MatMul", "Gemm", "Einsum")

Place = tuple[str, int]
"""An operand, and one of its axes. A vector has no axis -2, and its only one is meant."""


def summed_axes(product: Node) -> list[list[Place]]:
    """For each axis that is summed over, the places where the operands have it."""
    proto = product.proto
    if product.op != "Einsum":
        left, right = product.inputs[:2]
        return [[(left, 0 if attribute(proto, "transA") else -1), (right, -1 if attribute(proto, "transB") else -2)]]
    operands, arrow, result = attribute(proto, "equation").decode().replace(" ", "").partition("->")
    places: dict[str, list[Place]] = {}
    for name, letters in zip(product.inputs, operands.split(","), strict=False):
        before, _, after = letters.partition("...")
        for axis, letter in (*enumerate(before), *enumerate(after, -len(after))):
            is_summed = letter not in result if arrow else operands.count(letter) > 1
            if is_summed:
                places.setdefault(letter, []).append((name, axis))
    return list(places.values())
