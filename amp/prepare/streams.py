"""The pass that multiplies a whole residual stream by a power of two, so that it fits 16 bits with no fence.

All that writes to the stream is multiplied by 2**-k, in its weights where it has any. A norm then gives what it
gave before, if its epsilon is multiplied by 2**-2k.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from amp.graph.nodes import Node
from amp.graph.ops import SKIP_NORMS
from amp.graph.patterns.streams import Stream, find_streams
from amp.model.blobs import Computed
from amp.model.builder import attribute, set_attribute
from amp.prepare.editing import Emitter, edit
from amp.prepare.prepared import PassOptions, Prepared


def scale_streams(prepared: Prepared, options: PassOptions) -> Prepared:
    shifts = options.stream_shifts
    view, notes = prepared.view, []
    scalers: dict[Node, _Scaler] = {}
    for name in sorted(shifts):
        stream = next((stream for stream in find_streams(view) if name in stream.values), None)
        if stream is None or not scalers.keys().isdisjoint(stream.ports):
            notes.append(f"{name!r} is no longer part of a residual stream of its own, so it is not scaled")
            continue
        scalers.update(dict.fromkeys(stream.ports, _Scaler(stream, shifts[name])))
        notes.append(
            f"the residual stream that {len(stream.norms)} norms read, from {name!r} on, is divided by "
            f"{2 ** shifts[name]} to fit {options.policy.fmt.name}; the outputs keep their scale"
        )
    if not scalers:
        return prepared.noting(*notes)
    changes = [(node, partial(scalers[node].remake, node)) for node in view.nodes if node in scalers]
    record = replace(prepared.record, stream_shifts=dict(sorted(shifts.items())))
    return prepared.after(edit(view, options.policy.fmt, changes), record).noting(*notes)


class _Scaler:
    def __init__(self, stream: Stream, shift: int) -> None:
        self._stream, self._shift = stream, shift
        self._renamed: dict[str, str] = {}  # for each value that leaves the stream, its scaled copy

    def remake(self, node: Node, out: Emitter) -> None:
        stream = self._stream
        inputs = list(node.inputs)
        for port in stream.ports[node]:
            inputs[port] = self._scaled(out, inputs[port])
        epsilon_port = stream.norms.get(node)
        if epsilon_port is not None:
            inputs[epsilon_port] = _scaled_constant(out, inputs[epsilon_port], 2 * self._shift)
        made = out.keep(node.proto)
        made.input[:] = inputs
        if node in stream.norms and epsilon_port is None:
            epsilon = attribute(made, "epsilon", 1e-12 if node.op in SKIP_NORMS else 1e-5)
            set_attribute(made, "epsilon", math.ldexp(epsilon, -2 * self._shift))
        for place, name in enumerate(node.outputs):
            if name in stream.leaving:
                made.output[place] = self._renamed[name] = out.names.fresh(f"{name}_scaled")
                out.op("Mul", self._renamed[name], out.constant(2.0**self._shift), to_name=name)

    def _scaled(self, out: Emitter, name: str) -> str:
        if name in self._stream.entering:
            return out.shared((name, self._shift), lambda: out.op("Mul", name, out.constant(2.0**-self._shift)))
        if name in out.view.constants:
            return _scaled_constant(out, name, self._shift)
        return self._renamed.get(name, name)


def _scaled_constant(out: Emitter, name: str, shift: int) -> str:
    model, tensor = out.view.model, out.view.constants[name]

    def content() -> Iterator[bytes]:
        for chunk in model.float_chunks(tensor):
            yield np.ldexp(chunk, -shift).tobytes()

    scaled = Computed(4 * math.prod(tensor.dims), content)
    return out.weight_once((name, shift), f"{name}_scaled", tensor.dims, scaled)
