"""What `amp inspect` shows of a model, converted or not."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from amp.choices import Verdict
from amp.graph.assumptions import statements
from amp.graph.sites import Sites
from amp.graph.view import View
from amp.graph.work.census import low_format, take_census
from amp.graph.work.costs import Measures
from amp.graph.work.traffic import count_traffic
from amp.measure.calibrate import calibrate
from amp.model.formats import LOW_TYPES, Format
from amp.model.load import ModelSource
from amp.pipeline.convert import converted
from amp.pipeline.destinations import check_destinations
from amp.pipeline.references import References
from amp.pipeline.reporting.assembly import largest_inputs, node_reasons, tensor_ranges
from amp.pipeline.reporting.kernels import kernel_lines
from amp.pipeline.request import Request
from amp.plan.hazard import Facts
from amp.plan.planner import Planner
from amp.plan.reasons import Rule, Why
from amp.prepare.inlining import open_model
from amp.prepare.record import Preparation
from amp.report.report import Report
from amp.rewrite.stamp import read_stamp

_UNEXPLAINED = Why(Rule.AS_FOUND, "no list, hazard or recorded plan keeps it in fp32")


def inspect(source: ModelSource, request: Request) -> Report:
    """A model that is all fp32 is shown as a conversion would see it; any other, as it is."""
    view = open_model(source)
    check_destinations(request.settings, [view.model])
    fmt, request = low_format(view), Request(request.settings.but(verify=False))
    with request.staging:
        references = References(view, request)
        return _as_it_is(view, fmt, references, request) if fmt else _as_it_would_be(view, references, request)


def _as_it_would_be(view: View, references: References, request: Request) -> Report:
    request.pass_options(request.dtype).policy.check_patterns(view)
    references.check_padding()
    prepared, conversion = converted(view, references, request)
    plan, facts = conversion.plan, conversion.facts
    report = _report(facts, plan.fp32, plan.made_low(facts.sites), view, conversion.view, references)
    return replace(
        report,
        notes=(f"this model computes in fp32; what is listed is what a conversion to {plan.dtype} would give",),
        assumes=statements(prepared.record.assumes, prepared.record.padding),
        fused=prepared.fused,
        unfused=prepared.unfused,
        original_traffic=count_traffic(view, _shapes(references)),
    )


def _as_it_is(view: View, fmt: Format, references: References, request: Request) -> Report:
    policy, measures = request.pass_options(request.settings.op_lists.dtype or fmt.name).policy, Measures()
    if references.samples:
        inside = request.target.arithmetic.inside
        measures = calibrate(view, references.samples, request.harness.cpu, request.progress, inside=inside)
    sites, stamp = Sites(view, policy.fmt), read_stamp(view.model)
    facts = Facts(sites, policy, Preparation(view.model.opset), measures, tolerated=lambda name: False)
    known = {**Planner(facts).plan({}).fp32, **(stamp.reasons if stamp else {})}
    reasons = {key: known.get(key, _UNEXPLAINED) for key, site in sites.all.items() if site.node.op != "Cast"}
    low = {name for name, kind in view.types.items() if kind.elem in LOW_TYPES}
    return replace(_report(facts, reasons, low, view, view, references), assumes=stamp.assumes if stamp else ())


def _report(
    facts: Facts, fp32: Mapping[str, Why], low: set[str], given: View, result: View, references: References
) -> Report:
    target = facts.policy.target
    return Report(
        command="inspect",
        model=given.model.label,
        dtype=facts.policy.fmt.name,
        target=target.name,
        verdict=Verdict.UNVERIFIED,
        census=take_census(given, facts.measures, fp32_sums=target.arithmetic.fp32_sums),
        fp32_nodes=node_reasons(facts.sites, fp32),
        ranges=tensor_ranges(facts.view, facts.measures, low),
        kernels=kernel_lines(result, target),
        traffic=count_traffic(result, _shapes(references)),
    )


def _shapes(references: References) -> Mapping[str, tuple[int, ...]]:
    return largest_inputs(references.samples.shapes if references.samples else ())
