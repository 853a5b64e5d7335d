"""LSTM, GRU and RNN one step at a time, so that their state can be rounded between the steps."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from amp.model.builder import Builder, attribute, set_attribute
from amp.model.formats import FLOAT
from amp.runtime.intermediates.kernel import mark_written_out

_DATA, _LENGTHS, _FIRST_STATE, _PEEPHOLES = 0, 4, 5, 7
_BY_DIRECTION = (1, 2, 3, _FIRST_STATE, _FIRST_STATE + 1, _PEEPHOLES)
"""The inputs whose first axis is the direction."""

Store = Callable[[Builder, str], str]
"""Gives a state as the kernel keeps it."""


def write_steps(out: Builder, node: NodeProto, store: Store) -> None:
    direction = attribute(node, "direction", b"forward")
    if direction == b"bidirectional":
        runs = [_run(out, _one_direction(out, node, side), store, backwards=bool(side)) for side in range(2)]
    else:
        runs = [_run(out, node, store, backwards=direction == b"reverse")]
    for position, name in enumerate(node.output):
        if name:  # Y has the steps before the direction
            out.op("Concat", *(run[position] for run in runs), axis=int(position == 0), to_name=name)


def _one_direction(out: Builder, node: NodeProto, side: int) -> NodeProto:
    half = NodeProto()
    half.CopyFrom(node)
    for port, name in enumerate(node.input):
        if name and port in _BY_DIRECTION:
            half.input[port] = out.slice(name, 0, side, side + 1)
    activations = attribute(node, "activations")
    if activations:
        count = len(activations) // 2
        set_attribute(half, "activations", activations[side * count :][:count])
        for name, users in (("activation_alpha", _TAKE_ALPHA), ("activation_beta", _TAKE_BETA)):
            earlier = sum(function.decode().lower() in users for function in activations[: side * count])
            _drop_first(half, name, earlier)
    return half


# Each activation that has such a parameter takes the next one from the attribute's list.
_TAKE_BETA = ("affine", "scaledtanh", "hardsigmoid")
_TAKE_ALPHA = (*_TAKE_BETA, "leakyrelu", "thresholdedrelu", "elu")


def _drop_first(node: NodeProto, name: str, count: int) -> None:
    for given in node.attribute:
        if given.name == name:
            del given.floats[:count]


def _run(out: Builder, node: NodeProto, store: Store, *, backwards: bool) -> list[str]:
    """The outputs of one direction, in the op's order."""
    inputs = [*node.input, *[""] * _PEEPHOLES][: _PEEPHOLES + 1]
    steps = out.sizes(inputs[_DATA], 0)
    order = out.positions(steps)
    if backwards:
        order = out.op("Sub", out.op("Sub", steps, out.ints(1)), order)
    shape = out.op("Concat", out.ints([1]), out.sizes(inputs[_DATA], [1]), out.sizes(inputs[2], [2]), axis=0)
    zeros = out.op("Tile", out.constant(np.zeros((1, 1, 1))), shape)  # opset 7 has no Expand
    initial = [name or zeros for name in inputs[_FIRST_STATE:][: 2 if node.op_type == "LSTM" else 1]]

    body = _step(out.inside(GraphProto(name=out.names.fresh("amp_step"))), node, inputs, order, store)
    *states, history = (out.names.fresh("amp_steps") for _ in range(len(initial) + 1))
    mark_written_out(out.keep(helper.make_node("Loop", [steps, "", *initial], [*states, history], body=body)))
    history = out.op("Reshape", history, out.op("Concat", out.reshape(steps, [1]), shape, axis=0))
    if inputs[_LENGTHS]:  # onnxruntime gives zeros for a row of no steps
        states = [out.op("Mul", state, _has_step(out, inputs[_LENGTHS], out.ints(0))) for state in states]
    return [out.op("Gather", history, order) if backwards else history, *states]


def _step(out: Builder, node: NodeProto, inputs: list[str], order: str, store: Store) -> GraphProto:
    """The body of the Loop: the op itself, on a sequence of one step."""
    count, going = out.names.fresh("amp_count"), out.names.fresh("amp_going")
    before = [out.names.fresh("amp_state") for _ in range(2 if node.op_type == "LSTM" else 1)]
    time = out.op("Gather", order, out.reshape(count, [1]))
    data = out.op("Gather", inputs[_DATA], time)
    cell = out.keep(node)
    cell.name = ""
    cell.input[:] = [data, *inputs[1:_LENGTHS], "", *before, *filter(None, inputs[_PEEPHOLES:])]
    cell.output[:] = [out.names.fresh("amp_state") for _ in range(len(before) + 1)]
    set_attribute(cell, "direction", "forward")
    after = [store(out, name) for name in cell.output[1:]]
    result = after[0]
    if inputs[_LENGTHS]:  # beyond its length, a row keeps its state and gives zeros
        active = _has_step(out, inputs[_LENGTHS], time)
        idle = out.op("Sub", out.constant(1), active)
        result = out.op("Mul", result, active)
        for index, old in enumerate(before):
            after[index] = out.op("Add", out.op("Mul", after[index], active), out.op("Mul", old, idle))

    declare = helper.make_tensor_value_info
    out.graph.input.extend([declare(count, TensorProto.INT64, []), declare(going, TensorProto.BOOL, [])])
    out.graph.input.extend(declare(name, FLOAT, None) for name in before)
    out.graph.output.append(declare(out.op("Identity", going), TensorProto.BOOL, []))
    out.graph.output.extend(declare(out.op("Identity", name), FLOAT, None) for name in (*after, result))
    return out.graph


def _has_step(out: Builder, lengths: str, time: str) -> str:
    """1 for each row of the batch that is longer than `time`, and otherwise 0."""
    return out.cast(out.op("Less", out.cast(time, FLOAT), out.cast(out.reshape(lengths, [1, -1, 1]), FLOAT)), FLOAT)
