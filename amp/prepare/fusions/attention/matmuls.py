"""Which axis of each operand of attention's two matmuls holds what, for a MatMul or an Einsum alike.

The answers use the letters of layouts: B is the batch, H the heads, S the tokens and D a head's size.
"""

from __future__ import annotations

from collections.abc import Mapping
from string import digits
from typing import NamedTuple

from amp.graph.nodes import Node
from amp.graph.shapes.dims import Dim
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model.builder import attribute
from amp.prepare.match import Obstacle

_NOT_ATTENTION = "its matmuls do not pair the axes as attention does, with scores of [batch, heads, queries, keys]"


class Labelled(NamedTuple):
    name: str
    sizes: Mapping[str, Dim]
    """Of its axes, in their order. One on which the tensor is broadcast may be missing."""

    @property
    def axes(self) -> str:
        """Such as "B H S D"."""
        return " ".join(self.sizes)


def queries_and_keys(view: View, matmul: Node) -> tuple[Labelled, Labelled]:
    operands, scores = _equation(view, matmul)
    row, column = scores[-2], scores[-1]
    (queries, query_letters), (keys, key_letters) = operands if row in operands[0][1] else operands[::-1]
    shared = {**_leading(scores), _only_other(query_letters, scores): "D"}
    first = _labelled(view, queries, query_letters, {**shared, row: "S"})
    second = _labelled(view, keys, key_letters, {**shared, column: "S"})
    if matmul.op == "MatMul" and isinstance(second.sizes["D"], int):  # a cache states the size that they must share
        first = Labelled(queries, {**first.sizes, "D": second.sizes["D"]})
    return first, second


def values_and_result(view: View, matmul: Node, weights: str) -> tuple[Labelled, Labelled]:
    operands, result = _equation(view, matmul)
    (_, scores), (values, letters) = operands if operands[0][0] == weights else operands[::-1]
    row, column = scores[-2], scores[-1]
    shared = {**_leading(scores), _only_other(letters, scores): "D"}
    if len(result) != len(scores) or len(set(scores)) != len(scores):
        raise Obstacle(_NOT_ATTENTION)
    return _labelled(view, values, letters, {**shared, column: "S"}), _labelled(
        view, matmul.outputs[0], result, {**shared, row: "S"}
    )


def _equation(view: View, matmul: Node) -> tuple[list[tuple[str, str]], str]:
    """Each operand with a letter for each of its axes, and the letters of the result."""
    text = attribute(matmul.proto, "equation", b"...ij,...jk->...ik").decode().replace(" ", "")
    left, arrow, result = text.partition("->")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    operands, most_unnamed = [], ""
    for name, letters in zip(matmul.inputs, left.split(","), strict=True):
        count = len(symbolic(view).shapes[name]) - len(letters.replace("...", ""))
        unnamed = digits[:count][::-1]  # the axes that "..." stands for line up at the right, as in broadcasting
        operands.append((name, letters.replace("...", unnamed)))
        most_unnamed = max(most_unnamed, unnamed, key=len)
    return operands, result.replace("...", most_unnamed)


def _leading(scores: str) -> dict[str, str]:
    """Scores of three axes have the batch and the heads in one."""
    return dict(zip(scores[:-2], ("B", "H") if len(scores) == 4 else ("BH",), strict=True))


def _only_other(letters: str, known: str) -> str:
    others = set(letters) - set(known)
    if len(others) != 1:
        raise Obstacle(_NOT_ATTENTION)
    return others.pop()


def _labelled(view: View, name: str, letters: str, meanings: Mapping[str, str]) -> Labelled:
    axes = [meanings[letter] for letter in letters if letter in meanings]
    if len(set(axes)) != len(letters) or not {"S", "D"} <= set(axes):
        raise Obstacle(_NOT_ATTENTION)
    return Labelled(name, dict(zip(axes, symbolic(view).shapes[name], strict=True)))
