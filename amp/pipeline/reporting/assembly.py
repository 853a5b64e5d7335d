"""Putting what was found into a Report."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from amp.choices import Verdict
from amp.graph.ops import SHAPE_READERS
from amp.graph.sites import Sites
from amp.graph.view import View
from amp.graph.work.bits import fewest_new_bits
from amp.graph.work.census import take_census
from amp.graph.work.costs import Measures
from amp.graph.work.traffic import count_traffic
from amp.model.formats import Format
from amp.pipeline.reporting.gates import judge_gates
from amp.pipeline.reporting.kernels import kernel_lines
from amp.pipeline.reporting.notes import advice, conversion_notes, minor_notes, verification_notes
from amp.pipeline.request import Request
from amp.pipeline.stages.conversion import Conversion
from amp.plan.reasons import Rule, Why
from amp.policy.releases import oldest_onnxruntime
from amp.prepare.prepared import Prepared
from amp.report import wording
from amp.report.report import NodeReason, Report, TensorRange
from amp.rewrite.stamp import stated_assumptions
from amp.verification.faults import target_faults
from amp.verification.shipped import file_faults
from amp.verification.verifier import Outcome


def conversion_report(
    original: View, prepared: Prepared, conversion: Conversion, outcome: Outcome | None, request: Request
) -> Report:
    plan, facts = conversion.plan, conversion.facts
    if outcome:
        problems = outcome.verification.problems
    else:
        problems = (*file_faults(original, conversion.view), *target_faults(conversion.view, request.target))
    measures = outcome.measures if outcome else facts.measures
    minor = tuple(minor_notes(conversion))
    rescaled = {
        key: Why(Rule.RESCALED, f"by 2^{-rescale.shifts[2]}, as its {rescale.reason}")
        for key, rescale in plan.rescales.items()
    }
    report = Report(
        command="convert",
        model=original.model.label,
        dtype=plan.dtype,
        target=request.target.name,
        verdict=Verdict.UNVERIFIED,
        problems=(*problems, *filter(None, [conversion.problem])),
        level=plan.level,
        census=take_census(conversion.view, measures, fp32_sums=request.target.arithmetic.fp32_sums),
        verification=outcome.verification if outcome else None,
        tuning=conversion.tuning,
        bits=plan.fewest_bits if plan.bits else None,
        size_trials=conversion.size_trials,
        fp32_nodes=node_reasons(facts.sites, plan.fp32),
        rescaled_nodes=node_reasons(facts.sites, rescaled),
        ranges=tensor_ranges(facts.view, facts.measures, plan.made_low(facts.sites)),
        notes=(*prepared.notes, *conversion_notes(conversion, request), *minor),
        minor_notes=(*prepared.notes, *minor),
        fused=prepared.fused,
        unfused=prepared.unfused,
        oldest_onnxruntime=oldest_onnxruntime(conversion.view, request.target),
    )
    return _concluded(report, original, conversion.view, request)


def verification_report(original: View, converted: View, fmt: Format, outcome: Outcome, request: Request) -> Report:
    report = Report(
        command="verify",
        model=original.model.label,
        dtype=fmt.name,
        target=request.target.name,
        verdict=Verdict.UNVERIFIED,
        problems=outcome.verification.problems,
        output=converted.model.label,
        census=take_census(converted, outcome.measures, fp32_sums=request.target.arithmetic.fp32_sums),
        verification=outcome.verification,
        notes=tuple(verification_notes(converted, fmt, request.target)),
        bits=fewest_new_bits(converted, original),
    )
    return _concluded(report, original, converted, request)


def node_reasons(sites: Sites, reasons: Mapping[str, Why]) -> tuple[NodeReason, ...]:
    nodes = ((sites.all[key].node, why) for key, why in reasons.items() if key in sites.all)
    return tuple(NodeReason(node.label, node.op, *why) for node, why in nodes if node.op not in SHAPE_READERS)


def tensor_ranges(view: View, measures: Measures, low: Collection[str]) -> tuple[TensorRange, ...]:
    made = [(value.name, "input") for value in view.root.graph.input]
    made += [(name, node.op) for node in view.nodes for name in node.outputs]
    return tuple(
        TensorRange(name, op, measures.ranges[name].largest, name in low)
        for name, op in made
        if name in measures.ranges
    )


def largest_inputs(tried: Iterable[Mapping[str, tuple[int, ...]]]) -> Mapping[str, tuple[int, ...]]:
    return max(tried, key=lambda shapes: sum(map(math.prod, shapes.values())), default={})


def _concluded(report: Report, original: View, converted: View, request: Request) -> Report:
    assert report.census is not None
    size = original.model.size()
    gates = judge_gates(request.settings.gates, report.census, size, report.verification)
    problems = (*report.problems, *(wording.gate_result(gate) for gate in gates if not gate.passed))
    verdict = report.verification.verdict if report.verification else Verdict.UNVERIFIED
    if problems:
        verdict = Verdict.FAILED
    report = replace(report, verdict=verdict, problems=problems, gates=gates, original_size=size)
    report = replace(
        report, assumes=stated_assumptions(converted.model), kernels=kernel_lines(converted, request.target)
    )
    shapes = largest_inputs(report.verification.input_shapes if report.verification else ())
    report = replace(report, original_traffic=count_traffic(original, shapes), traffic=count_traffic(converted, shapes))
    notes = (*report.notes, *(report.verification.notes if report.verification else ()))
    return replace(report, notes=notes, advice=tuple(advice(report, request)))
