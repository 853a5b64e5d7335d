"""What rounding each weight alone does to the model's outputs. The effects of separate weights add up."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import helper

from amp.choices import OutputKind
from amp.graph.view import View
from amp.model import walk
from amp.model.formats import FLOAT, Array
from amp.model.model import Model
from amp.plan.weights import Weight
from amp.policy.targets import Arithmetic
from amp.rewrite.quantised import Rounded
from amp.runtime.runner import emulated, open_runner
from amp.runtime.sessions import RunError
from amp.samples.spool import Values
from amp.verification.error import arrays_in
from amp.verification.reference import Reference

_WORK = 1e12  # multiply-adds for all the trials together, which is about half a minute on two cores
_FEWEST_TRIALS = 16
_MOST_SAMPLES = 4
_BROKEN = 1e3  # stands for an infinite effect, so that sums stay comparable
_MASKED = 1e4  # a value beyond minus this says "never", and is no quantity


def measure_effects(
    view: View, roundings: Sequence[Rounded], reference: Reference, work: float, max_trials: int
) -> dict[Weight, float]:
    """For each weight, the squared relative error of the outputs for each unit of its rounding's own loss.

    One run takes `work` multiply-adds. Where there are more weights than trials, weights that do the same job
    in neighbouring layers share a trial.
    """
    samples, progress = reference.samples, reference.harness.progress
    trials = int(min(max_trials, max(_FEWEST_TRIALS, _WORK / work)))
    groups = _groups(view, roundings, trials)
    used = [
        samples[index] for index in range(min(len(samples), _MOST_SAMPLES, max(1, int(_WORK / work / len(groups)))))
    ]
    readings = reference.outputs.guide.readings
    logits = {name for name, reading in readings.items() if reading.kind is OutputKind.LOGITS}
    state = {pair.output for pair in reference.pairs}
    model, effects = _with_weights_as_inputs(view, [name for each in roundings for name in each.weight.copies]), {}
    with open_runner(model, reference.harness.cpu) as runner:
        exact = [runner.run(sample) for sample in used]
        for index, group in enumerate(groups):
            progress("measuring each weight's effect", index, len(groups))
            feeds: Values = {}
            for rounded in group:
                feeds |= rounded.weight.as_stored(view, rounded.values())
            try:
                pairs = ((want, runner.run(sample | feeds)) for sample, want in zip(used, exact, strict=True))
                effect = float(np.mean([_distance(want, got, logits, state) for want, got in pairs]))
            except RunError:  # rounding changed a shape or an index
                effect = _BROKEN
            loss = sum(rounded.loss for rounded in group)
            effects.update({rounded.weight: effect / (loss or 1) for rounded in group})
    return effects


def _groups(view: View, roundings: Sequence[Rounded], trials: int) -> list[list[Rounded]]:
    jobs: dict[object, list[Rounded]] = {}
    for rounded in roundings:
        weight, node = rounded.weight, rounded.weight.readers[0].node
        siblings = [other for other in view.readers[node.inputs[0]] if other.op == node.op]
        after = tuple(reader.op for reader in view.readers.get(node.outputs[0], ()))
        jobs.setdefault((weight.rows, weight.columns, siblings.index(node), after), []).append(rounded)
    size = 1
    while size < len(roundings) and sum(math.ceil(len(job) / size) for job in jobs.values()) > trials:
        size += 1
    return [job[first : first + size] for job in jobs.values() for first in range(0, len(job), size)]


def _with_weights_as_inputs(view: View, names: Sequence[str]) -> Model:
    """Each keeps its values as a default, so that one session serves all trials."""
    model, moved = emulated(view, Arithmetic()), set(names)
    for graph in walk.graphs(model.proto.graph):
        for index in reversed([index for index, tensor in enumerate(graph.initializer) if tensor.name in moved]):
            del graph.initializer[index]
        for index in reversed([index for index, node in enumerate(graph.node) if moved.intersection(node.output)]):
            del graph.node[index]
    for name in names:
        tensor = model.proto.graph.initializer.add()
        tensor.CopyFrom(view.constants[name])
        tensor.name = name
        model.proto.graph.input.append(helper.make_tensor_value_info(name, FLOAT, list(tensor.dims)))
    model.proto.ir_version = max(model.proto.ir_version, 4)  # before that, no default could be overridden
    return model


def _distance(want: Mapping[str, object], got: Mapping[str, object], logits: set[str], state: set[str]) -> float:
    """All the state together counts as one output."""
    total = 0.0
    for name in want:
        ours, theirs = arrays_in(want[name]), arrays_in(got[name])
        if [array.shape for array in ours] != [array.shape for array in theirs]:
            return _BROKEN
        with np.errstate(all="ignore"):
            squared = sum(_squared_error(a, b, name in logits) for a, b in zip(ours, theirs, strict=True) if a.size)
        total += squared / len(state) if name in state else squared
    return total if total < _BROKEN else _BROKEN


def _squared_error(want: Array, got: Array, is_logits: bool) -> float:
    if want.dtype.kind != "f":
        return float(np.mean(want != got))
    counts = np.isfinite(want) & (want > -_MASKED)
    change = got - want if counts.all() else np.where(counts, got - want, 0)
    if not is_logits or not want.ndim or want.shape[-1] < 2:
        return float(np.vdot(change, change) / (np.square(want[counts]).sum() or 1))
    # Logits are judged without their mean, and by their KL divergence, so both count, each in units of the tolerance.
    signal = np.where(counts, want, 0)
    signal, change = signal - signal.mean(-1, keepdims=True), change - change.mean(-1, keepdims=True)
    centred = np.vdot(change, change) / (np.vdot(signal, signal) or 1)
    # For small changes, their variance under the original's distribution is twice that divergence.
    probabilities = np.exp(want - want.max(-1, keepdims=True))
    probabilities /= probabilities.sum(-1, keepdims=True)
    change -= np.einsum("...i,...i", probabilities, change)[..., None]
    return float(centred + np.einsum("...i,...i,...i", probabilities, change, change).mean() / 4) / 2
