"""Calibration: each tensor's range and size over all samples, with no activation kept."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from amp.choices import Origin
from amp.graph.patterns.guarded import guarded_ifs, take_fallbacks
from amp.graph.view import View
from amp.graph.work.costs import Measures
from amp.measure.observers import Observers
from amp.measure.watchers import Watcher
from amp.policy.loss_scaling import LossScaling
from amp.policy.targets import Arithmetic, Intermediates
from amp.runtime.explaining import explained
from amp.runtime.intermediates.opening import open_fp32_kernels
from amp.runtime.runner import Runner, emulated, open_runner
from amp.runtime.sessions import Runtime
from amp.samples.samples import Samples
from amp.samples.spool import Values
from amp.settings import Progress


def calibrate(
    view: View,
    samples: Samples,
    cpu: Runtime,
    progress: Progress,
    scaling: LossScaling | None = None,
    *,
    inside: Intermediates,
    on_outputs: Callable[[int, Values], None] = lambda index, outputs: None,
    afterwards: Callable[[Runner], None] = lambda runner: None,
) -> Measures:
    """`inside` says which totals the target's kernels hold in 16 bits. `afterwards` may reuse the session."""
    model, watcher = emulated(view, Arithmetic(inside=inside)), Watcher(view, ranges=True)
    open_fp32_kernels(model, view, inside)
    observers = Observers(model, watcher)

    def measured(runner: Runner, index: int) -> Values:
        progress("calibrating", index, len(samples))
        with explained(view, samples.labels[index]):
            outputs = runner.run(samples[index])
        watcher.absorb(observers.read(outputs[observers.output]))
        return outputs

    with explained(view), open_runner(model, cpu, scaling) as runner:
        for index in range(len(samples)):
            on_outputs(index, measured(runner, index))
        afterwards(runner)
    if guarded_ifs(view):  # the samples may all take the fast way
        with explained(view), open_runner(take_fallbacks(model), cpu, scaling) as runner:
            for index in range(len(samples)):
                measured(runner, index)
    return replace(watcher.measures(), input_shapes=longest_axes(samples), made_up=samples.origin is Origin.MADE_UP)


def longest_axes(samples: Samples) -> dict[str, tuple[int, ...]]:
    """For each input, the longest that each of its axes is in any sample."""
    longest: dict[str, tuple[int, ...]] = {}
    for index in range(len(samples)):
        for name, value in samples[index].items():
            if isinstance(value, np.ndarray):
                pairs = zip(value.shape, longest.get(name) or value.shape, strict=False)
                longest[name] = tuple(max(pair) for pair in pairs)
    return longest
