"""What is wrong with a converted model, other than the rounding error that the twin shows and the tuner cures."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from amp.graph.view import View
from amp.pipeline.stages.builds import built, lost_fusions
from amp.runtime.worker import Hung
from amp.tune.trials import Attempt
from amp.tune.tuner import MARGIN
from amp.verification.reference import Reference
from amp.verification.runs import Run, Runs
from amp.verification.shipped import BY_CHANCE, examine, file_faults
from amp.verification.verifier import Outcome


@dataclass(frozen=True)
class Trouble:
    description: str
    """A clause, such as "the file does not load: ..."."""
    persists: Callable[[View], bool]
    """Whether another conversion of the model still has it."""
    is_hang: bool = False
    is_fatal: bool = True
    """False if the model passes in spite of it."""


def invalidity(original: View, converted: View) -> Trouble | None:
    faults = file_faults(original, converted)
    return Trouble(faults[0], lambda view: bool(file_faults(original, view))) if faults else None


def trouble_in_building(converted: View, reference: Reference) -> Trouble | None:
    """No pin can help where the original does not build either."""
    refusal = built(converted, reference)
    if isinstance(refusal, str) and not isinstance(built(reference.view, reference), str):
        return Trouble(refusal, lambda view: isinstance(built(view, reference), str))
    if lost := lost_fusions(converted, reference):
        return Trouble(lost, lambda view: lost_fusions(view, reference) is not None, is_fatal=False)
    return None


def trouble_in_running(attempt: Attempt, reference: Reference, *, with_results: bool) -> Trouble | None:
    """`with_results` counts it as trouble if the file's results are worse than the twin explains."""
    plan, converted, outcome = attempt.plan, attempt.view, attempt.outcome
    scaling, on_provider = plan.preparation.loss_scaling, reference.harness.on_provider
    runs = Runs(reference, plan.fmt, scaling, "repairing")
    twin_score = outcome.score
    if would_mislead_tuner(outcome, reference):
        twin = runs.of_twin(converted)
        if twin.error:
            return _failure("the model", twin, lambda view: runs.of_twin(view, twin.sample))
        twin_score = twin.score
    elif on_provider:
        return None

    compare = on_provider or twin_score <= 1
    examined = examine(reference, converted, plan.fmt, scaling, compare=compare)
    if examined is None:
        return None
    file = examined.run

    def rerun(view: View) -> Run:
        return runs.of_file(view, file.sample, optimised=examined.optimised)

    if file.error:
        return _failure("the file", file, rerun)
    fails_alone = twin_score <= 1 < file.score
    far_worse = file.score > max(MARGIN, BY_CHANCE * twin_score)
    if not (with_results and compare and (fails_alone or far_worse)):
        return None
    aim = max(MARGIN, twin_score if twin_score <= 1 else BY_CHANCE * twin_score)
    provider = reference.harness.runtime.provider
    description = f"the file's results on {provider} are worse than rounding its tensors explains"
    return Trouble(description, lambda view: rerun(view).score > aim, is_fatal=file.score > 1)


def would_mislead_tuner(outcome: Outcome, reference: Reference) -> bool:
    """The tuner ranks nodes by the twin's error. That needs a twin that runs, and that shows the failure."""
    return not outcome.verification.outputs or (reference.harness.on_provider and outcome.score > 1)


def _failure(subject: str, run: Run, rerun: Callable[[View], Run]) -> Trouble:
    is_hang = isinstance(run.error, Hung)
    if is_hang:  # without the time limit, which would make a plan differ from run to run
        description = f"{subject} does not come to an end"
    else:
        description = f"{subject} does not {'run' if run.loaded else 'load'}: {run.error}"
    return Trouble(description, lambda view: rerun(view).error is not None, is_hang)
