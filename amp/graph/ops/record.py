"""The record of an op: all that amp knows of it. Which precision it gets is for the lists to say."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from itertools import zip_longest
from typing import Any, Protocol

import numpy as np
from onnx.reference import ReferenceEvaluator

from amp.graph.nodes import Node
from amp.graph.shapes.dims import Dim, Dims, broadcast, is_never_one, symbol
from amp.model.builder import attribute


class Flow(Flag):
    """How values get from an op's inputs to its result."""

    MIXES = auto()  # in some way that none of the others describes
    READS_SHAPE = auto()  # it reads no values, so any precision serves
    MOVES = auto()  # it copies values and computes none, so it rounds nothing
    REORDERS = auto()  # the result holds exactly the first input's values
    VIEW = auto()  # it touches no memory
    LOOKUP = auto()
    READS_PART = auto()  # it reads no more of an input than it writes
    ELEMENTWISE = auto()  # each element comes from the same place in each input, after broadcasting
    KEEPS_WHOLE = auto()  # given whole numbers, it gives whole numbers
    KEEPS_HUGE = auto()  # a huge value in an input, such as a mask's, may be huge in the result
    ROUNDS = auto()
    BOUNDED = auto()  # the size of the result does not follow the size of the input
    NORM = auto()
    LAYER_NORM = auto()  # a layer or RMS norm as one op, with its epsilon in an attribute
    SUM = auto()
    MEAN = auto()
    PRODUCT = auto()  # it takes dot products of floats
    SCALABLE = auto()  # linear in each of two operands, with an optional bias third
    INTEGER_PRODUCT = auto()
    ATTENTION = auto()
    RECURRENT = auto()
    RANDOM = auto()


class Holds(Flag):
    """What a kernel may hold in 16 bits on the way to its result. `runtime/intermediates/` writes each of them out."""

    NOTHING = 0
    SCORES = auto()
    SUM = auto()  # of a residual, of embeddings or of a bias, with which the op begins
    STATE = auto()
    TOTAL = auto()  # that is far larger than the result, such as the sum behind a mean


@dataclass(slots=True)
class Call:
    """A node, with its inputs' shapes and the values of the small ones. Whatever is unknown is None."""

    node: Node
    shapes: Sequence[Any]
    values: Sequence[Any]
    forced: list[tuple[Dims, Dims]] = field(default_factory=list)
    """A shape rule notes here the sizes whose products must be equal for the op to run."""

    def fresh(self, axis: int, output: int = 0) -> Dim:
        """A size about which nothing is known."""
        return symbol(f"{self.node.outputs[output]}[{axis}]", [dim for shape in self.shapes for dim in shape or ()])

    def broadcast(self, first: Dims, second: Dims) -> Dims:
        if first == second:
            return first
        pairs = list(zip_longest(reversed(first), reversed(second), fillvalue=1))
        self.forced += [((one,), (other,)) for one, other in pairs if is_never_one(one) and is_never_one(other)]
        return tuple(broadcast(*pair) for pair in reversed(pairs))

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node.proto, name, default)

    def setting(self, position: int, name: str) -> list[Any]:
        """A list that early opsets give as an attribute, and later ones as an input."""
        if any(self.node.inputs[position : position + 1]):
            return list(self.values[position].ravel().tolist())
        return list(self.attribute(name, []))


class Sizes(Protocol):
    """The number of a tensor's elements, and the length of one of its axes: measured, or else estimated."""

    def size(self, name: str) -> int: ...
    def axis(self, name: str, index: int) -> int: ...


@dataclass(frozen=True)
class Op:
    names: str
    """As the lists spell them. Ops that are alike in all of the following share a record."""
    flow: Flow
    shape: Callable[[Call], Dims | list[Dims | None]] | None = None
    """The shape of the first output, or a list for all. Without a rule, or where it fails because something that it
    needs is unknown, onnx is asked, which knows the standard ops alone and loses all arithmetic on sizes."""
    evaluate: Callable[[Call], Any] | None = None
    """With this, constants are folded through the op, and the arithmetic on shapes is followed."""
    formula: Callable[..., Any] | None = None
    """An elementwise op as a function of numpy arrays."""
    work: Callable[[Node, Sizes], int] | None = None
    """The multiply-adds of a product."""
    holds: Holds = Holds.NOTHING
    pole: int | None = None
    """The input at which a tiny value has a large effect."""
    terms: tuple[int, ...] = ()
    """For the norm of a sum, the inputs that are added up. The sum itself is its fourth output."""
    fp32_body: bool = False
    """Whether ONNX defines it by a function that mixes its data with fp32 constants, which 16 bits make invalid."""


def like_first(call: Call) -> Dims:
    return tuple(call.shapes[0])


def by_reference(call: Call) -> Any:
    assert call.node.signature is not None
    evaluator = ReferenceEvaluator(call.node.proto, opsets={"": call.node.signature.since})
    return np.asarray(evaluator.run(None, dict(zip(call.node.inputs, call.values, strict=True)))[0])  # type: ignore[index]
