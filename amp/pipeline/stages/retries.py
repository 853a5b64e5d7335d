"""Reasons to run the passes again. Each function gives the options for that, or None if it has no such reason."""

from __future__ import annotations

from dataclasses import replace

from amp.graph.assumptions import Assumption
from amp.graph.patterns.guarded import guarded_ifs, has_placeholders
from amp.graph.view import View
from amp.graph.work.costs import Measures
from amp.pipeline.stages.conversion import Conversion
from amp.plan.stream_shifts import stream_shifts
from amp.prepare.prepared import PassOptions, Prepared
from amp.samples.samples import Samples


def without_contradicted_assumptions(
    prepared: Prepared, options: PassOptions, samples: Samples | None
) -> PassOptions | None:
    assumed, contradicted = prepared.record.assumes - options.refuted, set[Assumption]()
    if not (samples and assumed):
        return None
    for index in range(len(samples)):
        sample = samples[index]
        contradicted.update(assumption for assumption in assumed if not assumption.holds(sample))
    return replace(options, refuted=options.refuted | contradicted) if contradicted else None


def with_scaled_streams(prepared: Prepared, measures: Measures, options: PassOptions) -> PassOptions | None:
    """A replay keeps its plan's scales, on which the plan's precisions rest."""
    if options.stream_shifts or options.recorded or prepared.record.loss_scaling or not options.preparing.fuse:
        return None
    shifts = stream_shifts(prepared.view, measures, options.policy.fmt) if measures.ranges else None
    return replace(options, stream_shifts=shifts) if shifts else None


def without_bad_fused_ops(prepared: Prepared, conversion: Conversion, options: PassOptions) -> PassOptions | None:
    """A fused op, or a later opset, may turn out to be a bad choice only once its precision is known."""
    sites, target, opset = conversion.facts.sites, options.policy.target, prepared.view.model.opset
    in_fp32 = {sites.all[key].node.op for key in conversion.plan.fp32} & {made.op for made, _ in prepared.record.fused}
    stranded = {op for op in in_fp32 if not target.has_kernel(op, "fp32", 1 if "." in op else opset)}
    if not options.recorded:
        options = replace(options, stream_shifts={})  # they are measured anew, in the other graph
    if stranded - options.barred_ops:
        notes = (f"{op} is not used: it would be fp32, which {target.name} lacks" for op in sorted(stranded))
        return replace(options, barred_ops=options.barred_ops | stranded).noting(*notes)
    if _has_unreached_fast_way(prepared.view, conversion.facts.measures):
        note = "no sample is padded as the fastest attention needs, so every input takes the general one"
        return replace(options, barred_ops=options.barred_ops | {"If"}).noting(note)
    low_ops = {sites.all[key].node.op for key in conversion.plan.low}
    if prepared.opset_is_for and prepared.opset_is_for.isdisjoint(low_ops):
        return replace(options, fp32_ops=options.fp32_ops | prepared.opset_is_for)
    if conversion.unrepaired and prepared.rewrites:
        return replace(options, most_rewrites=0).noting(f"nothing was fused: with fusions, {conversion.unrepaired}")
    return None


def _has_unreached_fast_way(view: View, measures: Measures) -> bool:
    """Then nothing shows its ranges, or that it is right in 16 bits."""
    results = [node.lanes[0].reads for node in guarded_ifs(view) if not has_placeholders(node)]
    return any(sum(name in measures.sizes for name in both) == 1 for both in results)
