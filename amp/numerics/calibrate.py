"""Calibration: each tensor's range and size over all samples, with no activation kept."""

from __future__ import annotations

from amp.graph.costs import Measures
from amp.graph.view import View
from amp.numerics.probes import Probes
from amp.numerics.reference import Bench, explained
from amp.numerics.runner import emulated, open_runner
from amp.numerics.samples import Samples
from amp.numerics.watchers import Watcher
from amp.policy.loss_scaling import LossScaling
from amp.policy.targets import Arithmetic


def calibrate(view: View, samples: Samples, bench: Bench, scaling: LossScaling | None = None) -> Measures:
    model, watcher = emulated(view, Arithmetic()), Watcher(view, ranges=True)
    probes = Probes(model, watcher)
    with explained(view), open_runner(model, bench.cpu, scaling) as runner:
        for index in range(len(samples)):
            bench.progress("calibrating", index, len(samples))
            with explained(view, samples.labels[index]):
                watcher.absorb(probes.read(runner.run(samples[index])[probes.output]))
    return watcher.measures()
