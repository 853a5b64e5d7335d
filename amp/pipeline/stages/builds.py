"""What the target's own runtime makes of a converted model: whether it builds, and whether its fusions survive."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from amp.errors import one_line
from amp.graph.ops import INTEGER_PRODUCTS
from amp.graph.view import View
from amp.runtime.backends import all_backends
from amp.runtime.backends.base import Backend, Description, Profile
from amp.runtime.backends.ort import Optimiser
from amp.runtime.limits import Pace
from amp.runtime.sessions import RunError, Runtime, open_session
from amp.samples.samples import Samples
from amp.verification.reference import Harness, Reference

_QUANTISED_KERNELS = (INTEGER_PRODUCTS - {"MatMulInteger", "ConvInteger"}) | {"com.microsoft.MatMulNBits"}
_MOST_AXES = 8  # no longer vector of integers is a shape


@dataclass(frozen=True)
class Build:
    """Gives what the backend makes of a model, or why it refuses. With `View.once`, each model is built only once."""

    backend: type[Backend]
    runtime: Runtime = field(compare=False)
    profile: Profile | None = field(default=None, compare=False)

    def __call__(self, view: View) -> Description | str:
        # Building may take far longer than loading the original did, so that sets no time limit.
        runtime = replace(self.runtime, backend=self.backend, pace=Pace())
        try:
            with open_session(view.model, runtime, self.profile) as session:
                return session.describe()
        except RunError as error:  # the worker calls whatever crashes in it onnxruntime
            return one_line(str(error).removeprefix("onnxruntime "), 400)


def builder_of(harness: Harness) -> type[Backend] | None:
    """The backend other than onnxruntime that the provider or the target names. It need not be installed."""
    backends = all_backends()
    return backends.get(harness.runtime.backend.name) or backends.get(harness.target.builder or "")


def built(view: View, reference: Reference) -> Description | str | None:
    """What the builder made, or a clause that says why it does not build, or None if there is no builder to ask."""
    harness = reference.harness
    builder = builder_of(harness)
    if builder is None or not builder.is_installed():
        return None
    harness.progress("building the engine", 0, None)
    runtime = harness.runtime if harness.runtime.backend is builder else replace(harness.cpu, provider=builder.title)
    answer = view.once(Build(builder, runtime, _profile_of(reference.samples)))
    return f"{builder.title} does not build it: {answer}" if isinstance(answer, str) else answer


def _profile_of(samples: Samples) -> Profile:
    profile = Profile({}, {})
    for index in range(len(samples)):
        for name, value in samples[index].items():
            if isinstance(value, np.ndarray):
                profile.shapes.setdefault(name, []).append(value.shape)
                if value.dtype.kind in "iub" and value.size <= _MOST_AXES:
                    profile.integers.setdefault(name, []).append(value.astype(np.int64))
    return profile


def lost_fusions(converted: View, reference: Reference) -> str | None:
    """A clause, if onnxruntime makes fewer quantised kernels of the converted model than of the original.

    Only these are compared: its CPU provider has few fused kernels in 16 bits, so it cannot speak for the others.
    """
    original, harness = reference.view, reference.harness
    if harness.target.builder != "onnxruntime" or not any("uantizeLinear" in node.op for node in original.nodes):
        return None
    before, after = (view.once(Build(Optimiser, harness.cpu)) for view in (original, converted))
    if isinstance(before, str) or isinstance(after, str):
        return None
    had, has = _quantised_kernels(before.ops), _quantised_kernels(after.ops)
    return f"onnxruntime fuses only {has} quantised kernels, where the original has {had}" if has < had else None


def _quantised_kernels(ops: Mapping[str, int]) -> int:
    return sum(count for op, count in ops.items() if op in _QUANTISED_KERNELS or "QLinear" in op)
