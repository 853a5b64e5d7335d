"""Working out a node's result, for folding constants and for following the arithmetic on shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from amp.graph.nodes import Node
from amp.graph.ops import OPS
from amp.graph.ops.record import Call
from amp.model.formats import Array

EVALUATED = {name: op.evaluate for name, op in OPS.items() if op.evaluate}
CANNOT_EVALUATE = (ValueError, TypeError, IndexError, ArithmeticError, AttributeError, RuntimeError)


def evaluate(node: Node, operands: Sequence[Any]) -> Array:
    """An input that is left out is None. Operands that do not suit the op raise one of `CANNOT_EVALUATE`."""
    with np.errstate(all="ignore"):
        return np.asarray(EVALUATED[node.op](Call(node, [np.shape(operand) for operand in operands], operands)))
