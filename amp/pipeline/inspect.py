"""What `amp inspect` shows of a model, converted or not."""

from __future__ import annotations

from amp.choices import Verdict
from amp.graph.assumptions import statements
from amp.graph.sites import Sites
from amp.graph.view import View
from amp.graph.work.census import low_format, take_census
from amp.graph.work.costs import Measures
from amp.graph.work.traffic import count_traffic
from amp.measure.calibrate import calibrate
from amp.model.formats import FP16, LOW_TYPES
from amp.model.load import ModelSource
from amp.pipeline.destinations import check_destinations
from amp.pipeline.reporting.assembly import largest_inputs, node_reasons, tensor_ranges
from amp.pipeline.reporting.kernels import kernel_lines
from amp.pipeline.request import Request
from amp.pipeline.stages.preparing import prepare_and_calibrate
from amp.plan.hazard import Facts
from amp.plan.planner import Planner
from amp.plan.reasons import Rule, Why
from amp.prepare.inlining import open_model
from amp.prepare.prepared import Prepared
from amp.prepare.record import Preparation
from amp.report.report import Report
from amp.rewrite.casts import apply_plan
from amp.rewrite.stamp import read_stamp, stated_assumptions
from amp.samples.samples import load_samples

_UNEXPLAINED = Why(Rule.AS_FOUND, "no list, hazard or recorded plan keeps it in fp32")


def inspect(source: ModelSource, request: Request) -> Report:
    settings, view = request.settings, open_model(source)
    check_destinations(settings, [view.model])
    used, stamp = low_format(view), read_stamp(view.model)
    options = request.pass_options(settings.op_lists.dtype or (used or FP16).name)

    # A model that is all fp32 is shown as a conversion would see it; any other, as it is.
    samples = load_samples(view.model, settings.running.data) if settings.running.data else None
    shapes = largest_inputs(samples.shapes if samples else ())
    prepared, measures = Prepared(view, Preparation(view.model.opset)), Measures()
    if not used:
        options.policy.check_patterns(view)
        prepared, measures = prepare_and_calibrate(view, options, samples, None, request.harness)
    elif samples:
        measures = calibrate(
            view, samples, request.harness.cpu, request.progress, inside=request.target.arithmetic.inside
        )
    sites = Sites(prepared.view, options.policy.fmt)
    plan = Planner(Facts(sites, options.policy, prepared.record, measures, tolerated=lambda name: False)).plan({})

    notes, result = [], view
    if used:
        known = {**plan.fp32, **(stamp.fp32 if stamp else {})}
        reasons = {key: known.get(key, _UNEXPLAINED) for key, site in sites.all.items() if site.node.op != "Cast"}
        low = {name for name, kind in view.types.items() if kind.elem in LOW_TYPES}
    else:
        reasons, low = dict(plan.fp32), plan.made_low(sites)
        result = View(apply_plan(sites, plan))
        notes.append(f"this model is all fp32; what is listed is what a conversion to {plan.dtype} would give")
    return Report(
        command="inspect",
        model=view.model.label,
        dtype=plan.dtype,
        target=request.target.name,
        verdict=Verdict.UNVERIFIED,
        census=take_census(view, measures, fp32_sums=request.target.arithmetic.fp32_sums),
        fp32_nodes=node_reasons(sites, reasons),
        ranges=tensor_ranges(sites.view, measures, low),
        notes=tuple(notes),
        assumes=stated_assumptions(view.model)
        if used
        else statements(prepared.record.assumes, prepared.record.padding),
        kernels=kernel_lines(result, request.target),
        fused=prepared.fused,
        unfused=prepared.unfused,
        original_traffic=None if used else count_traffic(view, shapes),
        traffic=count_traffic(result, shapes),
    )
