"""Converting one model.

The model is fused in fp32, and run on the samples to learn the range of each tensor. Hazards, lists and a minimum cut
then give a plan, which the tuner tightens until the rewritten model is within tolerance. Four things can send the
conversion back, and `converted` and `_planned` show them.
"""

from __future__ import annotations

import logging
from dataclasses import replace

from amp.choices import Verdict
from amp.graph.shapes.growth import check_max_shapes
from amp.graph.sites import Sites
from amp.graph.view import View
from amp.model.load import ModelSource
from amp.pipeline.destinations import check_destinations
from amp.pipeline.references import References
from amp.pipeline.reporting.assembly import conversion_report
from amp.pipeline.reporting.speed import speed_advice
from amp.pipeline.request import Request
from amp.pipeline.result import Result
from amp.pipeline.stages.answers import with_answers
from amp.pipeline.stages.conversion import Conversion, first_plan, rewritten, tuned
from amp.pipeline.stages.fusion_check import FusionCheck
from amp.pipeline.stages.quantising import quantised
from amp.pipeline.stages.repair import repaired
from amp.pipeline.stages.replaying import check_fits, replayed
from amp.pipeline.stages.retries import with_scaled_streams, without_bad_fused_ops, without_contradicted_assumptions
from amp.pipeline.stages.sizes import sized_conversion
from amp.pipeline.stages.troubles import would_mislead_tuner
from amp.plan.hazard import Facts
from amp.plan.planner import Planner
from amp.prepare.inlining import open_model
from amp.prepare.passes import prepare
from amp.prepare.prepared import Prepared
from amp.report.report import Report
from amp.runtime.sessions import start_worker
from amp.verification.verifier import Outcome, Verifier

_log = logging.getLogger(__name__)


def convert(source: ModelSource, request: Request) -> Result:
    settings = request.settings
    with request.staging:  # the temporary files from which every run reads the weights
        # Read the model and the samples, and refuse what cannot work before the long work starts.
        original, references = _read(source, request)

        # Fuse, calibrate, plan and rewrite, until the result is right on the samples or nothing more can be done.
        prepared, conversion = converted(original, references, request)

        # With --bits: round the large weights with the samples, and give each as few bits as it bears.
        if request.bits:
            conversion = quantised(conversion, original, references, request)

        # Judge the result on the held-out samples, run the file itself, and ask the target's builder.
        outcome = _verified(conversion, references, request)
        report = _report(original, prepared, conversion, outcome, references, request)
    _log.debug("verdict: %s", report.verdict)

    # Write the model and its plan, unless it has failed.
    result = Result(original, conversion, report, settings)
    if report.verdict is not Verdict.FAILED or settings.writing.keep_failed:
        if settings.writing.output:
            request.progress("writing", 0, None)
            result.save(settings.writing.output)
        if settings.writing.save_plan:
            result.save_plan(settings.writing.save_plan)
    return result


def converted(original: View, references: References, request: Request) -> tuple[Prepared, Conversion]:
    """Each retry gives new options for the passes, which rule out more than the last, so the loop ends."""
    options, check = request.pass_options(request.dtype), FusionCheck(original, references)
    before_retry = None
    while True:
        # Exact passes in fp32: the opset, clean-ups and fusions.
        prepared = prepare(original, options)

        # Retry 1: a fusion assumes what a sample contradicts, or changes the result of a sample or a probe.
        if retry := without_contradicted_assumptions(prepared, options, references.samples):
            options = retry
            continue
        run = check.calibrate(prepared, options)
        if run.fault:
            options = check.without_culprit(run, options)
            continue

        # Retry 2: a residual stream is too large for 16 bits, and is scaled down.
        if retry := with_scaled_streams(run.prepared, run.measures, options):
            options = retry
            continue

        # Choose each node's precision, and rewrite the graph. Retry 3 is in there.
        facts = Facts(
            Sites(run.prepared.view, options.policy.fmt),
            options.policy,
            run.prepared.record,
            run.measures,
            references.harness.criteria.forgives,
            dict(request.settings.judging.max_shape),
            references.state,
        )
        conversion = _planned(facts, original, references, request)

        # Retry 4: a fused op must stay fp32 where the target has no such kernel, no sample takes an attention's
        # fast way, the opset was raised for ops that stay fp32, or no pin repairs the fused model.
        if retry := without_bad_fused_ops(run.prepared, conversion, options):
            options, before_retry = retry, (run.prepared, conversion)
            continue
        if conversion.unrepaired and before_retry and before_retry[1].unrepaired:
            return before_retry  # the fusions were not to blame
        return run.prepared, conversion


def _planned(facts: Facts, original: View, references: References, request: Request) -> Conversion:
    request.progress("planning", 0, None)
    if request.saved:
        return replayed(request.saved, facts, original, request)
    planner, tried_on = Planner(facts), references.for_trials
    tunes = tried_on is not None and request.settings.converting.tune
    conversion = rewritten(facts, first_plan(planner, will_be_tuned=tunes), tried_on)

    # Retry 3: nodes move to fp32. The tuner moves those that add the most error, and the repair those that keep the
    # model from loading or running. The tuner ranks nodes by running the twin, so a broken one is repaired first.
    if tried_on and tunes:
        if would_mislead_tuner(conversion.as_attempt().outcome, tried_on):
            conversion = repaired(conversion, planner, tried_on, request, original)
        conversion = tuned(conversion, planner, tried_on, request)
    return repaired(conversion, planner, tried_on, request, original)


def _read(source: ModelSource, request: Request) -> tuple[View, References]:
    settings, options = request.settings, request.pass_options(request.dtype)
    if settings.converting.verify:
        start_worker()
    original = open_model(source)
    check_destinations(settings, [original.model])
    check_max_shapes(original, dict(settings.judging.max_shape))
    references = References(original, request)
    if request.saved:
        check_fits(request.saved, original, request)
    else:
        options.policy.check_patterns(original)
    references.check_padding()
    return original, references


def _verified(conversion: Conversion, references: References, request: Request) -> Outcome | None:
    """The verdict comes from the held-out samples if there are any, unless the others already fail."""
    for key, why in conversion.plan.fp32.items():
        _log.debug("fp32: %r: %s: %s", key, why.rule, why.reason)
    outcome = conversion.outcome
    has_failed = outcome is not None and (outcome.score > 1 or conversion.problem is not None)
    reference = references.for_trials if has_failed else references.for_verdict
    if reference is None:
        return None
    verifier = Verifier(reference, conversion.view, conversion.plan.fmt, conversion.plan.preparation.loss_scaling)
    if outcome is None or reference is not references.for_trials:
        outcome = verifier.run()
    outcome = sized_conversion(verifier.conclude(outcome, trace=request.wants_trace), conversion)
    caveats = (*outcome.verification.doubts, *references.caveats)
    return replace(outcome, verification=replace(outcome.verification, doubts=caveats))


def _report(
    original: View,
    prepared: Prepared,
    conversion: Conversion,
    outcome: Outcome | None,
    references: References,
    request: Request,
) -> Report:
    """It also asks the target's builder, whose refusal fails the result."""
    report = conversion_report(original, prepared, conversion, outcome, request)
    report = replace(report, notes=(*references.unread, *report.notes))
    report = with_answers(report, original, conversion.view, request.target, references.for_trials)
    if report.verdict is Verdict.FAILED or request.saved:
        return report
    return replace(report, advice=(*report.advice, *speed_advice(original, conversion)))
