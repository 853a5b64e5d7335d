"""Checking the file that is shipped, which the twin cannot speak for.

The twin knows nothing of onnxruntime's optimiser, nor of what a 16-bit kernel does inside. So the file itself is
run as a user would run it, on every sample and for a few steps, and is held to the same tolerance as the twin.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, replace
from typing import NamedTuple

from amp.graph.view import View
from amp.model.formats import BF16, Format
from amp.policy.loss_scaling import LossScaling
from amp.runtime.noise import with_fixed_draws
from amp.verification.faults import target_faults, validity_faults
from amp.verification.findings import OutputCheck, Verification
from amp.verification.reference import Reference
from amp.verification.runs import Run, Runs

BY_CHANCE = 2
"""Two ways of rounding differ by chance, but seldom by this factor."""


class Examined(NamedTuple):
    run: Run
    optimised: bool
    """False if the optimiser had to be left out, because the original too fails with it."""


def check_file(
    reference: Reference, converted: View, fmt: Format, scaling: LossScaling | None, verification: Verification
) -> Verification:
    """The verification, with what only the file itself shows."""
    if faults := file_faults(reference.view, converted) or target_faults(converted, reference.harness.target):
        return replace(verification, faults=(*faults, *verification.faults))
    if not verification.outputs:  # it did not run, and the verification says why
        return verification
    on_provider = reference.harness.on_provider
    if on_provider and with_fixed_draws(converted) is converted.model:  # this very file gave the verification
        return verification
    compare = not verification.problems and not on_provider
    examined = examine(reference, converted, fmt, scaling, compare=compare)
    if examined is None:
        return verification
    if not examined.optimised:
        spot = "the file ran with onnxruntime's optimiser off: with it on, the original too fails"
        verification = replace(verification, blind_spots=(*verification.blind_spots, spot))
    if examined.run.against_deployed:
        spot = (
            "with onnxruntime's default options the original gives other results than with the optimiser off, "
            "so the file was held against those"
        )
        verification = replace(verification, blind_spots=(*verification.blind_spots, spot))
    if examined.run.error:
        return replace(verification, faults=(_failure(examined), *verification.faults))
    return _with_results_of(examined.run, verification, reference.harness.criteria.bits) if compare else verification


def file_faults(original: View, converted: View) -> tuple[str, ...]:
    """What makes the file invalid. The checker runs once, however often this is asked."""
    return converted.once(_Validation(original))


def examine(
    reference: Reference, converted: View, fmt: Format, scaling: LossScaling | None, *, compare: bool
) -> Examined | None:
    """Run the file, once however often this is asked. Unless `compare`, it only has to run on the first sample."""
    has_bf16 = any(kind.elem == BF16.elem_type for kind in converted.types.values())
    if has_bf16 and not reference.harness.on_provider:
        return None
    return converted.once(_Examination(weakref.ref(reference), fmt, scaling, compare))


def _failure(examined: Examined) -> str:
    """A sentence for a run of the file that ended in an error."""
    run, how = examined.run, ""
    if examined.optimised:
        how = " at ORT_ENABLE_EXTENDED" if run.extended else " with default optimisation"
    return f"the converted file does not {f'run {run.where}' if run.loaded else 'load'}{how}: {run.error}"


@dataclass(frozen=True)
class _Validation:
    original: View

    def __call__(self, converted: View) -> tuple[str, ...]:
        return validity_faults(self.original, converted)


@dataclass(frozen=True)
class _Examination:
    reference: weakref.ref[Reference]
    """Weak, or a result would keep the samples and the original's outputs for as long as it lives."""
    fmt: Format
    scaling: LossScaling | None
    compare: bool

    def __call__(self, converted: View) -> Examined:
        reference = self.reference()
        assert reference is not None
        runs, only = Runs(reference, self.fmt, self.scaling, "running the result"), None if self.compare else 0
        run = runs.of_file(converted, only)
        if run.error and not reference.harness.on_provider:
            original = replace(runs, scaling=None).of_file(reference.view, run.sample)
            if type(original.error) is type(run.error):
                return Examined(runs.of_file(converted, only, optimised=False), optimised=False)
        return Examined(run, optimised=True)


def _with_results_of(run: Run, verification: Verification, bits: int | None) -> Verification:
    """Where the file is clearly worse than its twin, its figures are the ones to report."""
    of_file = {check.name: check for check in run.checks}
    outputs = tuple(_worse(check, of_file[check.name], bits) for check in verification.outputs)
    metric, faults = run.metric if run.metric and not run.metric.passed else verification.metric, verification.faults
    if run.score > 1:
        where = "onnxruntime's CPU provider" + " at ORT_ENABLE_EXTENDED" * run.extended
        in_steps = run.drift.check.problems if run.drift else ()
        faults = (f"the twin is within tolerance, but the file itself, on {where}, is not", *in_steps, *faults)
    return replace(verification, outputs=outputs, metric=metric, faults=faults)


def _worse(twin: OutputCheck, file: OutputCheck, bits: int | None) -> OutputCheck:
    if bits and twin.passed and file.error > twin.error:  # only the file rounds the inputs of a quantised matmul
        return file
    figures = {figure.rule: figure.value for figure in twin.figures}
    beyond_noise = any(
        each.value > max(BY_CHANCE * figures.get(each.rule, 0), (each.limit or 0) / 10) for each in file.figures
    )
    return file if beyond_noise or not file.passed else twin
