"""Converting one model.

The model is prepared in fp32 and run on the samples, to learn the range of each tensor. Hazards, lists and
a minimum cut then give a plan, which the tuner tightens until the rewritten model is within tolerance.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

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
from amp.pipeline.stages.conversion import Conversion, tuned, untuned, unverified
from amp.pipeline.stages.preparing import prepare_and_calibrate
from amp.pipeline.stages.replaying import check_fits, replayed
from amp.pipeline.stages.sizes import sized_conversion
from amp.plan.hazard import Facts
from amp.prepare.inlining import open_model
from amp.prepare.prepared import PassOptions, Prepared
from amp.runtime.sessions import start_worker
from amp.samples.padding import check_padding
from amp.verification.reference import Reference
from amp.verification.verifier import Outcome, Verifier

_log = logging.getLogger(__name__)


def convert(source: ModelSource, request: Request) -> Result:
    settings, saved = request.settings, request.saved

    # 1. Read the model and the samples, and refuse what cannot work before the long work starts.
    options = request.pass_options(request.dtype)
    if settings.converting.verify:
        start_worker()
    original = open_model(source)
    check_destinations(settings, [original.model])
    check_max_shapes(original, dict(settings.judging.max_shape))
    references, harness = References(original, request), request.harness
    if saved:
        check_fits(saved, original)
    else:
        options.policy.check_patterns(original)
    if settings.converting.eval_data and references.for_verdict:
        check_padding(original, references.for_verdict.samples, options.preparing.padding)

    # 2 to 4. Prepare, calibrate, plan and rewrite.
    tried_on = references.for_tuning if settings.converting.tune else references.for_verdict
    prepared, conversion = _with_sound_fusions(options, partial(_converted, original, references, tried_on, request))
    for key, why in conversion.plan.fp32.items():
        _log.debug("fp32: %r: %s: %s", key, why.rule, why.reason)

    # 5. Verify.
    outcome = _verified(conversion, tried_on, references, trace=request.wants_trace)
    outcome = outcome and sized_conversion(outcome, conversion)
    report = conversion_report(original, prepared, conversion, outcome, request)
    report = with_answers(report, original, conversion.view, request.target, tried_on)
    if report.verdict is not Verdict.FAILED and not saved:
        advice = speed_advice(original, prepared, conversion, references.samples)
        report = replace(report, advice=(*report.advice, *advice))
    result = Result(original, conversion, report, settings)
    _log.debug("verdict: %s", result.report.verdict)

    # 6. Save.
    if result.report.verdict is not Verdict.FAILED or settings.writing.keep_failed:
        if settings.writing.output:
            harness.progress("writing", 0, None)
            result.save(settings.writing.output)
        if settings.writing.save_plan:
            result.save_plan(settings.writing.save_plan)
    return result


def _with_sound_fusions(
    options: PassOptions, attempt: Callable[[PassOptions], tuple[Prepared, Conversion]]
) -> tuple[Prepared, Conversion]:
    """A fused op may turn out to be a bad choice only once its precision is known. Then another attempt is made."""
    prepared, conversion = attempt(options)
    if stranded := _stranded_ops(prepared, conversion):
        options = replace(options, barred_ops=stranded)
        prepared, conversion = attempt(options)
        target = options.policy.target.name
        prepared = prepared.noting(
            *(f"{op} is not used: it would be fp32, which {target} lacks" for op in sorted(stranded))
        )
    if conversion.unrepaired and prepared.rewrites:
        plain_prepared, plain = attempt(replace(options, most_rewrites=0))
        if not plain.unrepaired:
            return plain_prepared.noting(f"nothing was fused: with fusions, {conversion.unrepaired}"), plain
    return prepared, conversion


def _stranded_ops(prepared: Prepared, conversion: Conversion) -> frozenset[str]:
    """The fused ops that have to stay fp32 somewhere, though the target has them in 16 bits alone."""
    sites, target = conversion.facts.sites, conversion.facts.policy.target
    in_fp32 = {sites.all[key].node.op for key in conversion.plan.fp32} & {form.op for form, _ in prepared.record.fused}
    opset = prepared.view.model.opset
    return frozenset(op for op in in_fp32 if not target.has_kernel(op, "fp32", 1 if "." in op else opset))


def _converted(
    original: View, references: References, tried_on: Reference | None, request: Request, options: PassOptions
) -> tuple[Prepared, Conversion]:
    settings, harness = request.settings, request.harness

    # 2 and 3. Prepare the graph in fp32, and calibrate.
    prepared, measures = prepare_and_calibrate(original, options, references.samples, references.for_tuning, harness)
    sites, max_shapes = Sites(prepared.view, options.policy.fmt), dict(settings.judging.max_shape)
    facts = Facts(
        sites, options.policy, prepared.record, measures, harness.criteria.forgives, max_shapes, references.state
    )

    # 4. Plan and rewrite. A new plan is tried, tuned and repaired on the way.
    harness.progress("planning", 0, None)
    if request.saved:
        return prepared, replayed(facts, request.saved, original)
    if tried_on is None:
        return prepared, unverified(facts, original)
    if settings.converting.tune:
        return prepared, tuned(facts, original, tried_on, settings.converting.max_trials, request.clock)
    return prepared, untuned(facts, original, tried_on)


def _verified(
    conversion: Conversion, tried_on: Reference | None, references: References, *, trace: bool
) -> Outcome | None:
    """The verdict comes from the held-out samples if there are any, unless the others already fail."""
    outcome = conversion.outcome
    has_failed = outcome is not None and (outcome.score > 1 or conversion.problem is not None)
    reference = tried_on if has_failed else references.for_verdict
    if reference is None:
        return None
    verifier = Verifier(reference, conversion.view, conversion.plan.fmt, conversion.plan.preparation.loss_scaling)
    if outcome is None or reference is not tried_on:
        outcome = verifier.run()
    return verifier.conclude(outcome, trace=trace)
