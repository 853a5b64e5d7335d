"""Dynamic loss scaling, added to an fp32 training step before it is converted like any other model."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import GraphProto, TensorProto, helper

from amp.errors import InputError, unknown
from amp.graph.types import FP32
from amp.graph.view import View
from amp.model import walk
from amp.model.builder import Builder, Names
from amp.model.formats import FLOAT
from amp.model.model import Model
from amp.policy.loss_scaling import FOUND_INF, NEXT_STATE, PREFIX, SCALED_SEED, STATE, LossScaling
from amp.policy.policy import matches
from amp.prepare.prepared import PassOptions, Prepared

FIRST_OPSET = 9  # Where and IsNaN
_STATE_TYPES = (FLOAT, TensorProto.INT64, TensorProto.INT64)


def add_loss_scaling(prepared: Prepared, options: PassOptions) -> Prepared:
    scaling = options.scaling
    if scaling is None:
        return prepared
    note = (
        f"loss scaling added: start with loss_scale = {scaling.initial:g} and good_steps = bad_steps = 0, "
        "and feed each step's next_* outputs to the next"
    )
    return prepared.after(_scaled(prepared.view, scaling), replace(prepared.record, loss_scaling=scaling)).noting(note)


def _scaled(view: View, scaling: LossScaling) -> Model:
    gradients = _checked_gradients(view, scaling)
    model = view.model.copy()
    graph = model.proto.graph
    out = Builder(model.proto, graph, Names(graph))
    scaled = {name: out.names.fresh(f"{name}_scaled") for name in gradients}
    for node in walk.nodes(graph):
        node.input[:] = [SCALED_SEED if name == scaling.seed else scaled.get(name, name) for name in node.input]
        node.output[:] = [scaled.get(name, name) for name in node.output]

    nodes = out.take_nodes()
    made_at = next((index + 1 for index, node in enumerate(nodes) if scaling.seed in node.output), 0)
    graph.node.extend(nodes[:made_at])
    out.op("Mul", scaling.seed, STATE[0], to_name=SCALED_SEED)
    graph.node.extend(nodes[made_at:])
    first_added = len(graph.node)
    _check_and_unscale(out, scaled)
    _update(out, scaling)
    for node in graph.node[first_added:]:
        node.name = PREFIX + node.output[0]
    _declare(graph)
    return model


def _checked_gradients(view: View, scaling: LossScaling) -> list[str]:
    graph, seed = view.root.graph, scaling.seed
    values = {*walk.given_names(graph), *(name for node in view.root.nodes for name in node.outputs)}
    if seed not in values:
        raise unknown("tensor", seed, sorted(values), where="--loss-seed")
    if view.types.get(seed) != FP32:
        raise InputError(f"--loss-seed: {seed!r} is not an fp32 tensor")
    if view.model.opset < FIRST_OPSET:
        raise InputError(f"{view.model.label}: loss scaling needs opset {FIRST_OPSET} or later")
    if taken := sorted(view.types.keys() & {*STATE, *NEXT_STATE, FOUND_INF}):
        raise InputError(f"{view.model.label}: it already has a tensor {taken[0]!r}, a name that loss scaling adds")
    outputs = [value.name for value in graph.output]
    for pattern in scaling.gradients:
        if not any(matches(pattern, [name]) for name in outputs):
            raise unknown("output", pattern, outputs, where="--gradients")
    backward = view.downstream([seed]) - {seed}
    gradients = [name for name in outputs if any(matches(pattern, [name]) for pattern in scaling.gradients)]
    for name in outputs:
        if name in gradients and (name not in backward or view.types.get(name) != FP32):
            raise InputError(f"--gradients: {name!r} is no fp32 tensor that depends on the seed {seed!r}")
        if name in backward and name not in gradients:
            raise InputError(
                f"output {name!r} depends on the seed {seed!r} and would come out scaled; if it is a gradient, "
                "add it to --gradients, and if not, give the backward pass a seed of its own"
            )
    return gradients


def _check_and_unscale(out: Builder, scaled: dict[str, str]) -> None:
    unscaled = {name: out.op("Div", value, STATE[0]) for name, value in scaled.items()}
    # g - g is 0 where g is finite and NaN elsewhere, and a sum of those cannot overflow.
    sums = [out.op("ReduceSum", out.op("Sub", value, value), keepdims=0) for value in unscaled.values()]
    out.op("IsNaN", out.op("Sum", *sums), to_name=FOUND_INF)
    for name, value in unscaled.items():
        out.op("Where", FOUND_INF, out.constant(0), value, to_name=name)


def _update(out: Builder, scaling: LossScaling) -> None:
    scale, good, bad = STATE
    zero, one = out.ints(0), out.ints(1)
    good = out.op("Where", FOUND_INF, zero, out.op("Add", good, one))
    bad = out.op("Where", FOUND_INF, out.op("Add", bad, one), zero)
    grow = out.op("Greater", good, out.ints(scaling.growth_interval - 1))
    shrink = out.op("Greater", bad, out.ints(scaling.backoff_interval - 1))
    if scaling.fixed:
        out.op("Identity", scale, to_name=NEXT_STATE[0])
    else:
        larger = out.op("Mul", scale, out.constant(scaling.growth))
        larger = out.op("Where", out.op("Less", larger, out.constant(np.inf)), larger, scale)
        smaller = out.op("Max", out.op("Mul", scale, out.constant(scaling.backoff)), out.constant(1))
        out.op("Where", shrink, smaller, out.op("Where", grow, larger, scale), to_name=NEXT_STATE[0])
    out.op("Where", grow, zero, good, to_name=NEXT_STATE[1])
    out.op("Where", shrink, zero, bad, to_name=NEXT_STATE[2])


def _declare(graph: GraphProto) -> None:
    graph.output.append(helper.make_tensor_value_info(FOUND_INF, TensorProto.BOOL, []))
    for name, next_name, elem_type in zip(STATE, NEXT_STATE, _STATE_TYPES, strict=True):
        graph.input.append(helper.make_tensor_value_info(name, elem_type, []))
        graph.output.append(helper.make_tensor_value_info(next_name, elem_type, []))
