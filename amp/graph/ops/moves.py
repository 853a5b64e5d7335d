"""Ops that copy values from one place to another, and those that read or make shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from amp.graph.nodes import Node
from amp.graph.ops.record import Call, Flow, Op, by_reference, like_first
from amp.graph.shapes.dims import Dims, divided, is_never_negative, last, product, sliced

_MOVES = Flow.MOVES | Flow.KEEPS_WHOLE | Flow.KEEPS_HUGE
_REORDERS = _MOVES | Flow.REORDERS
_VIEW = _REORDERS | Flow.VIEW
_LOOKUP = _MOVES | Flow.LOOKUP | Flow.READS_PART


def slices(node: Node, values: Sequence[Any]) -> list[tuple[int, Any, Any, int]]:
    """Each axis of a Slice, with its start, end and step."""
    call = Call(node, (), values)
    starts, ends = call.setting(1, "starts"), call.setting(2, "ends")
    axes, steps = call.setting(3, "axes") or range(len(starts)), call.setting(4, "steps") or [1] * len(starts)
    return list(zip(axes, starts, ends, steps, strict=True))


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
    if shape is not None:
        call.forced.append((shape, tuple(sizes)))
    return tuple(sizes)


def _flatten(call: Call) -> Dims:
    axis = call.attribute("axis", 1)
    return product(call.shapes[0][:axis]), product(call.shapes[0][axis:])


def _unsqueeze(call: Call) -> Dims:
    shape = list(call.shapes[0])
    added = call.setting(1, "axes")
    for axis in sorted(axis % (len(shape) + len(added)) for axis in added):
        shape.insert(axis, 1)
    return tuple(shape)


def _squeeze(call: Call) -> Dims:
    shape = call.shapes[0]
    named = [axis % len(shape) for axis in call.setting(1, "axes")]
    axes = named or [axis for axis, size in enumerate(shape) if int(size) == 1]
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _concat(call: Call) -> Dims:
    shape = list(call.shapes[0])
    axis = call.attribute("axis") % len(shape)
    shape[axis] = sum(other[axis] for other in call.shapes)
    for other in call.shapes[1:]:
        call.forced += [((size,), (other[index],)) for index, size in enumerate(shape) if index != axis]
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
    for axis, start, end, step in slices(call.node, call.values):
        size = shape[axis]
        if all(isinstance(number, int) for number in (size, start, end)):
            shape[axis] = len(range(size)[start:end:step])
        elif step != 1 or start is None or end is None or not is_never_negative(end):
            shape[axis] = call.fresh(axis)
        elif is_never_negative(start):
            shape[axis] = sliced(size, start, end)
        elif is_never_negative(-start) and sliced(size, 0, end) == size:
            shape[axis] = last(size, -start)
        else:
            shape[axis] = call.fresh(axis)
    return tuple(shape)


def _sizes(call: Call, position: int) -> Dims:
    sizes = call.values[position].tolist()
    return tuple(call.fresh(axis) if size is None else size for axis, size in enumerate(sizes))


def _range(call: Call) -> Dims:
    start, end, step = (value.item() for value in call.values)
    return (end - start,) if step == 1 and is_never_negative(end - start) else (call.fresh(0),)


def _tile(call: Call) -> Dims:
    return tuple(size * times for size, times in zip(call.shapes[0], _sizes(call, 1), strict=True))


def _expand_dims(call: Call) -> Dims:
    axis = call.values[1].item() % (len(call.shapes[0]) + 1)
    return (*call.shapes[0][:axis], 1, *call.shapes[0][axis:])


def _split(call: Call) -> list[Dims | None]:
    shape, count = call.shapes[0], len(call.node.outputs)
    axis = call.attribute("axis", 0) % len(shape)
    parts = call.setting(1, "split") or [divided(shape[axis], count)] * count
    if sum(parts) != shape[axis] and not call.setting(1, "split"):
        raise ValueError("the last part may be smaller")
    return [(*shape[:axis], part + 0, *shape[axis + 1 :]) for part in parts]


def _pad(call: Call) -> Dims:
    shape, pads = list(call.shapes[0]), call.setting(1, "pads")
    axes = call.setting(3, "axes") or range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] = call.fresh(axis) if before is None or after is None else shape[axis] + before + after
    return tuple(shape)


def _resize(call: Call) -> Dims:
    stretches = call.attribute("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    if not call.values[3].size or call.attribute("axes") or not stretches:
        raise ValueError("left to onnx")
    return _sizes(call, 3)


def _expand(call: Call) -> Dims:
    return call.broadcast(tuple(call.shapes[0]), _sizes(call, 1))


def _taken(call: Call) -> Any:
    return np.take(call.values[0], call.values[1].astype(np.int64), call.attribute("axis", 0))


def _view(name: str, shape: Callable[[Call], Dims]) -> Op:
    return Op(name, _VIEW, shape, lambda call: call.values[0].reshape(shape(call)))


RECORDS = (
    Op("Shape Size", Flow.READS_SHAPE),
    _view("Reshape", _reshape),
    _view("Squeeze", _squeeze),
    _view("Unsqueeze", _unsqueeze),
    Op("Flatten", _VIEW, _flatten),
    Op("com.microsoft.ExpandDims", _VIEW, _expand_dims),
    Op("Transpose", _REORDERS, _transpose, by_reference),
    Op("DepthToSpace SpaceToDepth ReverseSequence", _REORDERS),
    Op("Gather", _LOOKUP, _gather, _taken),
    Op("GatherElements", _LOOKUP, lambda call: tuple(call.shapes[1])),
    Op("GatherND", _LOOKUP, _gather_nd),
    Op("Concat", _MOVES, _concat, lambda call: np.concatenate(call.values, call.attribute("axis", 0))),
    Op("Slice", _MOVES | Flow.READS_PART, _slice, by_reference),
    Op("Expand", _MOVES, _expand, lambda call: np.broadcast_to(call.values[0], _expand(call))),  # type: ignore[arg-type]
    Op("Tile", _MOVES, _tile),
    Op("Trilu", _MOVES, like_first),
    Op("Split", _MOVES, _split),
    Op("Pad", _MOVES, _pad),
    Op("Resize", Flow.MIXES, _resize),
    Op("If Loop Scan Compress CenterCropPad TensorScatter Optional OptionalGetElement", _MOVES),
    Op("SequenceAt SequenceConstruct SequenceErase SequenceInsert SplitToSequence ConcatFromSequence", _MOVES),
    Op("ScatterND ScatterElements", Flow.KEEPS_HUGE, like_first),
    Op("ConstantOfShape", Flow.MIXES, lambda call: _sizes(call, 0), by_reference),
    Op("Range", Flow.KEEPS_WHOLE, _range),
)
