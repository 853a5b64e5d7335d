"""Error along the depth of a network, and the first tensor at which two graphs part."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto

from amp.graph.view import View
from amp.measure.observers import Key, Meter, Observers
from amp.measure.watchers import Watcher
from amp.model.formats import LOW_TYPES, Array, Format
from amp.model.model import Model
from amp.plan.reasons import limit, number
from amp.policy.loss_scaling import SCALED_SEED, LossScaling
from amp.policy.targets import Arithmetic
from amp.rewrite.stamp import read_stamp
from amp.runtime.runner import emulated, open_runner
from amp.runtime.sessions import RunError
from amp.verification.error import compare
from amp.verification.findings import TensorError, Verification
from amp.verification.masks import SENTINEL
from amp.verification.reference import Reference

_SKETCH = 509
"""How many elements of a tensor are compared, so that none has to be kept."""
_MOST_SKETCHES = 4000


def with_trace(
    verification: Verification, reference: Reference, converted: View, fmt: Format, scaling: LossScaling | None
) -> Verification:
    """Compare the inner tensors that both graphs have, on the worst sample."""
    if not verification.outputs:
        return verification
    worst = max(verification.outputs, key=lambda check: (not check.passed, check.error))
    original = reference.view
    in_original, in_converted = Watcher(original, ranges=True), Watcher(converted, ranges=True)
    scaled = converted.downstream([SCALED_SEED]) - converted.outputs if scaling else set()
    names = [
        name
        for node in converted.nodes
        for name in node.outputs
        if in_original.watches(name) and in_converted.watches(name) and name not in scaled
    ]
    sketched = set(names[:: len(names) // _MOST_SKETCHES + 1])
    harness, sample = reference.harness, reference.samples[worst.worst_sample]

    def readings(model: Model, watcher: Watcher, scaling: LossScaling | None) -> dict[Key, Array]:
        def watch(meter: Meter, name: str, maker: NodeProto | None) -> None:
            watcher(meter, name, maker)
            if name in sketched:
                _sketch(meter, name)

        observers = Observers(model, watch)
        with open_runner(model, harness.cpu, scaling) as runner:
            found = observers.read(runner.run(sample)[observers.output])
        watcher.absorb(found)
        return found

    try:
        harness.progress("tracing", 0, 2)
        expected = readings(emulated(original, Arithmetic()), in_original, None)
        harness.progress("tracing", 1, 2)
        actual = readings(emulated(converted, harness.arithmetic), in_converted, scaling)
    except RunError:
        return verification  # the verdict stands without the explanation
    before, after = in_original.measures(), in_converted.measures()

    depth, first, factors = [], None, _stream_factors(converted)
    threshold = worst.tolerance or min(fmt.tolerance, worst.error / 2)
    for name in names:
        if name not in before.ranges or name not in after.ranges:
            continue
        node, then, now = converted.producer[name], before.ranges[name], after.ranges[name]
        sketches = [found["sketch", name] for found in (expected, actual) if name in sketched]
        error = min(compare(sketches[0], sketches[1] * factor)[0].error for factor in factors) if sketches else 0.0
        what, held_in = None, LOW_TYPES.get(converted.elem(name) or 0)
        if (np.isinf([now.lowest, now.highest]) & np.isfinite([then.lowest, then.highest])).any():
            what, error = "is the first to hold inf", math.inf
            if held_in and then.largest > held_in.largest:
                what = f"overflows: it reaches {number(then.largest)}, {limit(held_in)}"
        elif before.sizes.get(name) != after.sizes.get(name):
            what, error = "is the first to change its size", math.inf
        elif math.isinf(error):
            what = "is the first to hold NaN or inf"
        elif error > threshold:
            what = f"is the first to diverge, with an error of {error:.2g}"
        if name in sketched:
            depth.append(TensorError(name, node.op, error))
        # A mask that turns into -inf mostly does no harm; where it does, the next tensor shows it.
        if what and first is None and then.largest < SENTINEL:
            first = f"tensor {name!r} (from {node.op}{f' {node.proto.name!r}' if node.proto.name else ''}) {what}"
    first = first or f"no inner tensor that both graphs share diverges before the output {worst.name!r}"
    return replace(verification, depth=tuple(depth), first_bad_tensor=None if worst.passed else first)


def _stream_factors(converted: View) -> set[float]:
    """What amp itself may have divided a tensor by: a stream's power of two, or inside a norm its square."""
    stamp = read_stamp(converted.model)
    shifts = stamp.preparation.stream_shifts.values() if stamp else ()
    return {1.0, *(math.ldexp(1, power * shift) for shift in shifts for power in (1, 2))}


def _sketch(meter: Meter, name: str) -> None:
    out = meter.out
    flat = out.reshape(name, [-1])
    spots = out.constant(np.arange(_SKETCH) * 0.6180339887498949 % 1, np.float64)  # even, and never in step
    places = out.cast(out.op("Mul", spots, out.cast(out.op("Shape", flat), TensorProto.DOUBLE)), TensorProto.INT64)
    never_empty = out.op("Concat", flat, out.constant([0.0]), axis=0)
    meter.record(("sketch", name), out.op("Gather", never_empty, places), width=_SKETCH)
