"""Putting what was found into a Report."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from amp.graph.census import precision_of, take_census
from amp.graph.costs import Measures
from amp.graph.ops import DOT_PRODUCTS, SHAPE_READERS
from amp.graph.sites import Sites
from amp.graph.view import View
from amp.model import walk
from amp.model.formats import Format
from amp.pipeline.conversion import Conversion
from amp.pipeline.gates import Gates
from amp.pipeline.options import Options
from amp.plan.plan import Why, number
from amp.policy.policy import as_tuple, matches_node
from amp.policy.targets import Target
from amp.report import wording
from amp.report.report import NodeReason, Report, TensorRange
from amp.verification.faults import validity_faults
from amp.verification.findings import Verification


def conversion_report(
    original: View,
    conversion: Conversion,
    judged: tuple[Verification, Measures] | None,
    target: Target,
    gates: Gates,
    options: Options,
) -> Report:
    plan, sites = conversion.plan, conversion.prepared.sites
    verification, measures = judged or (None, conversion.measures)
    problems = verification.problems if verification else validity_faults(original, conversion.view)
    rescaled = {
        key: Why("rescaled", f"by 2^{-rescale.shifts[2]}, as its {rescale.reason}")
        for key, rescale in plan.rescales.items()
    }
    report = Report(
        "convert",
        original.model.label,
        plan.dtype,
        target.name,
        "unverified",
        (*problems, *filter(None, [conversion.problem])),
        level=plan.level,
        census=take_census(conversion.view, measures),
        verification=verification,
        tuning=conversion.tuning,
        fp32_nodes=node_reasons(sites, plan.fp32),
        rescaled_nodes=node_reasons(sites, rescaled),
        ranges=tensor_ranges(sites.view, conversion.measures, plan.made_low(sites)),
        notes=(*conversion.prepared.notes, *_conversion_notes(conversion, options)),
    )
    report = _concluded(report, original, gates)
    return replace(report, advice=tuple(_advice(report, options)))


def verification_report(
    original: View,
    converted: View,
    form: Format,
    judged: tuple[Verification, Measures],
    target: Target,
    gates: Gates,
) -> Report:
    verification, measures = judged
    report = Report(
        "verify",
        original.model.label,
        form.name,
        target.name,
        "unverified",
        verification.problems,
        output=converted.model.label,
        census=take_census(converted, measures),
        verification=verification,
        notes=tuple(_verification_notes(converted, form, target)),
    )
    report = _concluded(report, original, gates)
    return replace(report, advice=tuple(_advice(report, {})))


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


def _concluded(report: Report, original: View, gates: Gates) -> Report:
    assert report.census is not None
    size = original.model.size()
    judged = gates.judge(report.census, size, report.verification)
    problems = (*report.problems, *(wording.gate_result(gate) for gate in judged if not gate.passed))
    verdict = "failed" if problems else report.verification.verdict if report.verification else "unverified"
    return replace(report, verdict=verdict, problems=problems, gates=judged, original_size=size)


def _conversion_notes(conversion: Conversion, options: Options) -> Iterator[str]:
    plan, sites, extents = conversion.plan, conversion.prepared.sites, conversion.constants.extents
    form = plan.form
    narrowed = [
        name
        for name in extents
        if name in plan.stored_weights
        or any(s.key in plan.low and s.key not in plan.rescales for s in sites.readers[name])
    ]
    if saturated := [name for name in narrowed if extents[name].largest > form.largest]:
        yield (
            f"constants saturated to the largest {form.name} value: {len(saturated)}, "
            f"such as {saturated[0]!r} ({number(extents[saturated[0]].largest)})"
        )
    if vanishing := {name: extents[name].vanishing for name in narrowed if extents[name].vanishing}:
        yield (
            f"weight values under {number(form.smallest / 2)} that became 0: {sum(vanishing.values()):,}, "
            f"most of them in {max(vanishing, key=vanishing.__getitem__)!r}"
        )
    patterns = as_tuple(options.get("force_low", ())) if "plan" not in options else ()
    if refused := [key for key in plan.fp32 if any(matches_node(p, sites.all[key].node) for p in patterns)]:
        yield f"--force-low cannot move {sites.all[refused[0]].node.label!r}: {plan.fp32[refused[0]].reason}"
    if plan.stored_weights:
        yield f"weights of fp32 nodes that are stored in {form.name}: {len(plan.stored_weights)}"
    elif not any(key in plan.low and site.node.op != "Cast" for key, site in sites.all.items()):
        had_low = any(kind.elem == form.elem_type for kind in sites.view.types.values())
        yield f"nothing {'more ' * had_low}was converted to {form.name}"
    elif (products := [key for key, site in sites.all.items() if site.node.op in DOT_PRODUCTS]) and plan.low.isdisjoint(
        products
    ):
        yield f"no MatMul, Conv or the like is in {form.name}"


def _verification_notes(converted: View, form: Format, target: Target) -> Iterator[str]:
    opsets = walk.opsets(converted.model.proto)
    if not any(kind.elem == form.elem_type for kind in converted.types.values()):
        yield "the converted model holds no 16-bit tensor; are the two models in the right order?"
    low = {node.op for node in converted.nodes if precision_of(converted, node) == form.elem_type} - {
        "Cast",
        "Constant",
    }
    missing = sorted(op for op in low if not target.has_kernel(op, form.name, opsets.get(op.rpartition(".")[0], 1)))
    if missing:
        yield f"{target.name} has no {form.name} kernel for {wording.first_few(missing, 6)}"


def _advice(report: Report, options: Options) -> Iterator[str]:
    found, converting = report.verification, report.command == "convert"
    if found is None:
        yield "nothing was checked: run `amp verify` with real inputs before shipping this model"
        return
    if found.data == "made up":
        yield "pass real inputs with --data for a conclusive verdict"
    elif any(doubt.startswith("no sample") for doubt in found.doubts):
        yield "add samples that reach the other branches"
    if any(not check.passed for check in found.outputs):
        if not converting:
            yield f"`amp convert {report.model} --data ...` finds the nodes that need fp32"
        elif "plan" in options or not options.get("tune", True):
            yield f"drop {'--plan' if 'plan' in options else '--no-tune'}, so that amp finds the nodes that need fp32"
        elif options.get("io"):
            yield "16-bit inputs and outputs are rounded whatever the tuner does; try without --io"
        elif found.data == "held out":
            yield "the --data samples passed and the held-out ones did not: give --data more, and more varied, samples"
        else:
            yield "allow more with --tolerance, judge by your own --metric, or store only weights: --level weights"
    elif converting and report.level != "weights" and not options.get("low_weights") and _still_large(report):
        yield "--low-weights also stores the weights of fp32 nodes in 16 bits"


def _still_large(report: Report) -> bool:
    return bool(report.census and report.original_size and report.census.size > 0.6 * report.original_size > 1e6)
