"""What `amp inspect` shows of a model, converted or not."""

from __future__ import annotations

from collections import Counter

from amp.graph.census import take_census
from amp.graph.costs import Measures
from amp.graph.sites import Sites
from amp.graph.view import View
from amp.measure.calibrate import calibrate
from amp.model.formats import FP16, LOW_TYPES, Format
from amp.pipeline.options import Options, make_bench, make_policy
from amp.pipeline.prepare import Prepared, prepare
from amp.pipeline.reporting import node_reasons, tensor_ranges
from amp.plan.plan import Preparation, Why
from amp.plan.planner import Planner
from amp.report.report import Report
from amp.rewrite.stamp import read_stamp
from amp.samples.samples import load_samples

_UNEXPLAINED = Why("as found", "no list, hazard or recorded plan keeps it in fp32")


def low_format(view: View, original: View | None = None) -> Format | None:
    """The 16-bit format that the model uses most, beyond what `original` had."""
    counts = Counter(kind.elem for kind in view.types.values() if kind.elem in LOW_TYPES)
    new = counts - Counter(kind.elem for kind in original.types.values()) if original else counts
    return LOW_TYPES[(new or counts).most_common(1)[0][0]] if counts else None


def inspection_report(view: View, options: Options) -> Report:
    used, stamp = low_format(view), read_stamp(view.model)
    policy = make_policy({"dtype": (used or FP16).name, **options})
    prepared = (
        Prepared(Sites(view, policy.form), Preparation(view.model.opset), ()) if used else prepare(view, policy, None)
    )
    sites, measures = prepared.sites, Measures()
    if "data" in options:
        bench = make_bench(options)
        measures = calibrate(sites.view, load_samples(view.model, options["data"]), bench.cpu, bench.progress)
    plan = Planner(sites, policy, prepared.preparation, measures).plan({})
    if used:
        keys = [key for key, site in sites.all.items() if site.node.op != "Cast"]
        known = {**plan.fp32, **(stamp.fp32 if stamp else {})}
        reasons = {key: known.get(key, _UNEXPLAINED) for key in keys}
        low = {name for name, kind in view.types.items() if kind.elem in LOW_TYPES}
        notes: tuple[str, ...] = ()
    else:
        reasons = dict(plan.fp32)
        low = plan.made_low(sites)
        notes = (
            f"this model is all fp32; the nodes listed are those that a conversion to {plan.dtype} would leave so",
        )
    return Report(
        "inspect",
        view.model.label,
        plan.dtype,
        policy.target.name,
        "unverified",
        census=take_census(view, measures),
        fp32_nodes=node_reasons(sites, reasons),
        ranges=tensor_ranges(sites.view, measures, low),
        notes=notes,
    )
