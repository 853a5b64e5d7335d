"""The shape that each common op gives, in symbolic sizes.

A rule gets the inputs' shapes, and the values of those inputs that are small and known. Where it needs
something that is unknown, None, it fails with an ordinary error, and the shape is then left to onnx.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest
from typing import Any

from amp.graph.nodes import Node
from amp.graph.ops import CONTRIB_ELEMENTWISE, ELEMENTWISE, NORMS, REDUCTIONS
from amp.graph.shapes.dims import Dim, Dims, broadcast, divided, is_never_negative, product, symbol
from amp.graph.shapes.evaluate import setting, slices
from amp.model.builder import attribute

_TO_THE_END = 2**31 - 1  # or more, as a Slice's end


@dataclass(frozen=True)
class Call:
    node: Node
    shapes: list[Any]
    values: list[Any]

    def fresh(self, axis: int, output: int = 0) -> Dim:
        """A size about which nothing is known."""
        return symbol(f"{self.node.outputs[output]}[{axis}]", [dim for shape in self.shapes for dim in shape or ()])

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node.proto, name, default)

    def known(self) -> list[Any]:
        """The values, provided that every input after the first is known."""
        if any(name and value is None for name, value in zip(self.node.inputs[1:], self.values[1:], strict=True)):
            raise ValueError("unknown")
        return self.values

    def axes(self, rank: int) -> list[int]:
        return [axis % rank for axis in setting(self.node, self.known(), 1, "axes") or []]


def broadcast_shapes(first: Dims, second: Dims) -> Dims:
    if first == second:
        return first
    pairs = zip_longest(reversed(first), reversed(second), fillvalue=1)
    return tuple(reversed([broadcast(*pair) for pair in pairs]))


def _matmul(call: Call) -> Dims:
    left, right = call.shapes
    batch = broadcast_shapes(left[:-2], right[:-2])
    return (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


def _gemm(call: Call) -> Dims:
    return call.shapes[0][call.attribute("transA", 0)], call.shapes[1][1 - call.attribute("transB", 0)]


def _transpose(call: Call) -> Dims:
    shape = call.shapes[0]
    return tuple(shape[axis] for axis in call.attribute("perm") or reversed(range(len(shape))))


def _reshape(call: Call) -> Dims:
    shape, sizes = call.shapes[0], call.values[1].tolist()
    for axis, size in enumerate(sizes):
        copies = size == 0 and not call.attribute("allowzero")
        if size is None or (shape is None and (copies or size == -1)):
            sizes[axis] = call.fresh(axis)
        elif copies:
            sizes[axis] = shape[axis]
    if -1 in sizes:
        sizes[sizes.index(-1)] = divided(product(shape), product(size for size in sizes if size != -1))
    return tuple(sizes)


def _flatten(call: Call) -> Dims:
    axis = call.attribute("axis", 1)
    return product(call.shapes[0][:axis]), product(call.shapes[0][axis:])


def _unsqueeze(call: Call) -> Dims:
    shape = list(call.shapes[0])
    added = setting(call.node, call.known(), 1, "axes") or []
    for axis in sorted(call.axes(len(shape) + len(added))):
        shape.insert(axis, 1)
    return tuple(shape)


def _squeeze(call: Call) -> Dims:
    shape = call.shapes[0]
    axes = call.axes(len(shape)) or [axis for axis, size in enumerate(shape) if int(size) == 1]
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _concat(call: Call) -> Dims:
    shape, axis = list(call.shapes[0]), call.attribute("axis")
    shape[axis] = sum(other[axis] for other in call.shapes)
    for other in call.shapes:  # the other axes are equal, so a number says more than a symbol
        for index, size in enumerate(other):
            if isinstance(size, int) and index != axis % len(shape):
                shape[index] = size
    return tuple(shape)


def _gather(call: Call) -> Dims:
    data, indices = call.shapes
    axis = call.attribute("axis", 0) % len(data)
    return (*data[:axis], *indices, *data[axis + 1 :])


def _gather_nd(call: Call) -> Dims:
    data, indices = call.shapes
    return (*indices[:-1], *data[call.attribute("batch_dims", 0) + int(indices[-1]) :])


def _slice(call: Call) -> Dims:
    shape = list(call.shapes[0])
    for axis, start, end, step in slices(call.node, call.known()):
        size = shape[axis]
        if all(isinstance(number, int) for number in (size, start, end)):
            shape[axis] = len(range(size)[start:end:step])
        elif step != 1 or None in (start, end) or not (is_never_negative(start) and is_never_negative(end)):
            shape[axis] = call.fresh(axis)
        elif end == size or (isinstance(end, int) and end >= _TO_THE_END):
            shape[axis] = size if start == 0 else call.fresh(axis)
        else:
            shape[axis] = symbol(f"({size})[{start}:{end}]", [size, start, end], at_most=end - start)
    return tuple(shape)


def _sizes(call: Call, position: int) -> Dims:
    sizes = call.values[position].tolist()
    return tuple(call.fresh(axis) if size is None else size for axis, size in enumerate(sizes))


def _range(call: Call) -> Dims:
    start, end, step = (value.item() for value in call.values)
    return (end - start,) if step == 1 and is_never_negative(end - start) else (call.fresh(0),)


def _reduce(call: Call) -> Dims:
    shape = call.shapes[0]
    axes = call.axes(len(shape)) or ([] if call.attribute("noop_with_empty_axes") else range(len(shape)))
    if call.attribute("keepdims", 1):
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _tile(call: Call) -> Dims:
    return tuple(size * times for size, times in zip(call.shapes[0], _sizes(call, 1), strict=True))


def _attended(call: Call) -> Dims:
    """onnxruntime's attention ops."""
    first, second = call.shapes[:2]
    if call.node.op == "com.microsoft.Attention":
        return (*first[:2], call.attribute("qkv_hidden_sizes", [divided(second[1], 3)])[-1])
    values = call.shapes[2]
    return (*first[:2], values[2] if len(values) == 3 else values[1] * values[3])


def _like_first(call: Call) -> Dims:
    return tuple(call.shapes[0])


RULES: dict[str, Callable[[Call], Dims]] = {
    **dict.fromkeys(ELEMENTWISE, lambda call: reduce(broadcast_shapes, map(tuple, call.shapes))),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(
        [*NORMS, *CONTRIB_ELEMENTWISE, "Softmax", "CastLike", "Clip", "CumSum", "Dropout", "Trilu"], _like_first
    ),
    "Concat": _concat,
    "ConstantOfShape": lambda call: _sizes(call, 0),
    "Expand": lambda call: broadcast_shapes(tuple(call.shapes[0]), _sizes(call, 1)),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda call: tuple(call.shapes[1]),
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "com.microsoft.Attention": _attended,
    "com.microsoft.MultiHeadAttention": _attended,
    "com.microsoft.EmbedLayerNormalization": lambda call: (*call.shapes[0], call.shapes[2][1]),
}
