"""What the target's own runtime makes of a converted model: whether it builds, and whether its fusions survive."""

from __future__ import annotations

from collections import Counter

from amp.graph.ops import INTEGER_PRODUCTS
from amp.graph.view import View
from amp.runtime.building import BUILDERS, Build, Optimisation, is_installed, profile_of
from amp.runtime.engine import Engine
from amp.runtime.providers import OPENVINO
from amp.verification.reference import Harness, Reference

_QUANTISED_KERNELS = (INTEGER_PRODUCTS - {"MatMulInteger", "ConvInteger"}) | {"com.microsoft.MatMulNBits"}


def builder_of(harness: Harness) -> str | None:
    """One of `BUILDERS`, which need not be installed."""
    if harness.runtime.provider == OPENVINO:
        return "openvino"
    return harness.target.builder if harness.target.builder in BUILDERS else None


def built(view: View, reference: Reference) -> Engine | str | None:
    """The engine, or a clause that says why it does not build, or None if there is no builder to ask."""
    harness, samples = reference.harness, reference.samples
    builder = builder_of(harness)
    if builder is None or not is_installed(builder):
        return None
    harness.progress("building the engine", 0, None)
    answer = view.once(Build(builder, harness.runtime, profile_of(samples[index] for index in range(len(samples)))))
    return answer if isinstance(answer, Engine) else f"{BUILDERS[builder][0]} does not build it: {answer}"


def lost_fusions(converted: View, reference: Reference) -> str | None:
    """A clause, if onnxruntime makes fewer quantised kernels of the converted model than of the original.

    Only these are compared: its CPU provider has few fused kernels in 16 bits, so it cannot speak for the others.
    """
    original, harness = reference.view, reference.harness
    if harness.target.builder != "onnxruntime" or not any("uantizeLinear" in node.op for node in original.nodes):
        return None
    before, after = (view.once(Optimisation(harness.runtime)) for view in (original, converted))
    if before is None or after is None or _quantised_kernels(after) >= _quantised_kernels(before):
        return None
    return (
        f"onnxruntime fuses only {_quantised_kernels(after)} quantised kernels, "
        f"where the original has {_quantised_kernels(before)}"
    )


def _quantised_kernels(ops: Counter[str]) -> int:
    return sum(count for op, count in ops.items() if op in _QUANTISED_KERNELS or "QLinear" in op)
