"""Simple ops in numpy, for folding constants and for following shape arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from amp.graph.nodes import Node
from amp.model.builder import attribute
from amp.model.formats import Array

Operands = Sequence[Any]
"""An array for each input, or None for one that is left out."""

CANNOT_EVALUATE = (ValueError, TypeError, IndexError, ArithmeticError)


def evaluate(node: Node, operands: Operands) -> Array:
    """The result of an op in `EVALUATED`. Operands that do not suit it raise one of `CANNOT_EVALUATE`."""
    if node.op in _STRUCTURAL:
        return np.asarray(_STRUCTURAL[node.op](node, operands))
    with np.errstate(all="ignore"):
        return np.asarray(_ARITHMETIC[node.op](*operands))


def setting(node: Node, operands: Operands, position: int, name: str) -> list[Any] | None:
    """A list that early opsets give as an attribute, and later ones as an input."""
    given = operands[position] if position < len(operands) else None
    return attribute(node.proto, name) if given is None else list(np.ravel(given).tolist())


def slices(node: Node, operands: Operands) -> list[tuple[int, Any, Any, int]]:
    """Each sliced axis, with its start, end and step."""
    starts, ends = setting(node, operands, 1, "starts") or [], setting(node, operands, 2, "ends") or []
    axes = setting(node, operands, 3, "axes") or range(len(starts))
    steps = setting(node, operands, 4, "steps") or [1] * len(starts)
    return list(zip(axes, starts, ends, steps, strict=True))


def _slice(node: Node, operands: Operands) -> Any:
    index = [slice(None)] * operands[0].ndim
    for axis, start, end, step in slices(node, operands):
        index[axis] = slice(start, end, step)
    return operands[0][tuple(index)]


def _reshape(node: Node, operands: Operands) -> Any:
    data, sizes = operands[0], operands[1].tolist()
    if not attribute(node.proto, "allowzero"):
        sizes = [data.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return data.reshape(sizes)


def _axes(node: Node, operands: Operands) -> Any:
    axes = setting(node, operands, 1, "axes")
    return tuple(axes) if axes else None


def _reduced(node: Node, operands: Operands, reduce: Any, data: Array) -> Any:
    if attribute(node.proto, "noop_with_empty_axes") and not _axes(node, operands):
        raise ValueError("no axes")
    return reduce(data, axis=_axes(node, operands), keepdims=bool(attribute(node.proto, "keepdims", 1)))


def _filled(node: Node, operands: Operands) -> Any:
    value = attribute(node.proto, "value")
    fill = np.float32(0) if value is None else numpy_helper.to_array(value).ravel()[0]
    return np.broadcast_to(fill, operands[0].tolist())


def _divide(dividend: Array, divisor: Array) -> Any:
    if dividend.dtype.kind == "f":
        return dividend / divisor
    return (dividend - np.fmod(dividend, divisor)) // divisor


def _remainder(node: Node, operands: Operands) -> Any:
    return np.fmod(*operands) if attribute(node.proto, "fmod") else np.mod(*operands)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Identity": np.asarray,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Pow": lambda base, exponent: np.power(base, exponent).astype(base.dtype),
    "Equal": np.equal,
    "Where": np.where,
    "Expand": lambda data, sizes: np.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(sizes.tolist()))),
}
_STRUCTURAL: dict[str, Callable[[Node, Operands], Any]] = {
    "Cast": lambda node, given: given[0].astype(helper.tensor_dtype_to_np_dtype(attribute(node.proto, "to"))),
    "Concat": lambda node, given: np.concatenate(given, attribute(node.proto, "axis", 0)),
    "ConstantOfShape": _filled,
    "Gather": lambda node, given: np.take(given[0], given[1].astype(np.int64), attribute(node.proto, "axis", 0)),
    "Mod": _remainder,
    "ReduceL2": lambda node, given: np.sqrt(_reduced(node, given, np.sum, given[0] * given[0])),
    "ReduceProd": lambda node, given: _reduced(node, given, np.prod, given[0]),
    "ReduceSum": lambda node, given: _reduced(node, given, np.sum, given[0]),
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda node, given: np.squeeze(given[0], _axes(node, given)),
    "Transpose": lambda node, given: np.transpose(given[0], attribute(node.proto, "perm")),
    "Unsqueeze": lambda node, given: np.expand_dims(given[0], _axes(node, given)),
}
EVALUATED = frozenset([*_ARITHMETIC, *_STRUCTURAL])
