"""Checking the file that is shipped, which the twin cannot speak for."""

from __future__ import annotations

from dataclasses import replace

from amp.graph.view import View
from amp.model.formats import BF16, Format
from amp.policy.loss_scaling import LossScaling
from amp.runtime.runner import open_runner
from amp.runtime.sessions import RunError
from amp.verification.faults import validity_faults
from amp.verification.findings import Verification
from amp.verification.reference import Reference


def check_file(
    reference: Reference, converted: View, form: Format, scaling: LossScaling | None, verification: Verification
) -> Verification:
    bench, faults = reference.bench, validity_faults(reference.view, converted)
    has_bf16 = any(kind.elem == BF16.elem_type for kind in converted.types.values())
    if not faults and not has_bf16 and not bench.on_provider:
        bench.progress("loading the result", 0, None)
        try:
            with open_runner(converted.model, bench.cpu, scaling, as_deployed=True) as runner:
                if not verification.problems:
                    runner.run(reference.samples[0])
        except RunError as error:
            faults = (f"onnxruntime refuses the converted model with default optimisation: {error}",)
    return replace(verification, faults=(*faults, *verification.faults))
