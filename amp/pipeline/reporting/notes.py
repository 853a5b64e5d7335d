"""What a report tells the user beside its figures: what was done, and what to try next."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from amp.choices import Dtype, IoMode, Level, Origin, Padding
from amp.graph.nodes import Node
from amp.graph.ops import DOT_PRODUCTS
from amp.graph.view import View
from amp.graph.work.bits import weight_bits
from amp.graph.work.census import precision_of
from amp.model import walk
from amp.model.formats import Format
from amp.options import flag_of
from amp.pipeline.request import Request
from amp.pipeline.stages.conversion import Conversion
from amp.plan.planfile import SavedPlan
from amp.plan.reasons import Rule, Why, number
from amp.plan.survey import rounded_inputs
from amp.policy.targets import Target
from amp.report import wording
from amp.report.report import Report
from amp.settings import Settings


def conversion_notes(conversion: Conversion, request: Request) -> Iterator[str]:
    yield from conversion.notes
    if request.saved:
        yield from _on_replay(request, request.saved)
    else:
        yield from _on_wishes(conversion)
        yield from _on_state_io(conversion)
    yield from _on_rounded_inputs(conversion)
    yield from _on_reach(conversion)


def minor_notes(conversion: Conversion) -> Iterator[str]:
    """Those that ask nothing of the user."""
    yield from _on_constants(conversion)
    if stored := conversion.plan.stored_weights:
        yield f"weights of fp32 nodes that are stored in {conversion.plan.dtype}: {len(stored)}"


def _on_replay(request: Request, saved: SavedPlan) -> Iterator[str]:
    settings = request.settings
    # --padding is held against the plan, and must agree with it.
    unused = [given.flag for given in settings.given if given.option.in_plan and given.value != ()]
    if unused := [flag for flag in unused if flag != "--padding"]:
        yield f"the plan decides every node, so {', '.join(unused)} had no effect"
    if request.from_plan:
        flags = (flag for name, value in request.from_plan.items() for flag in _as_flags(name, value))
        yield f"judged as the plan was, with {' '.join(flags)}"
    if saved.by_metric and settings.converting.verify and not settings.judging.metric:
        yield "the plan was judged by a --metric, which a plan does not keep; pass it again"


def _as_flags(name: str, value: Any) -> Iterator[str]:
    for pattern, member in value if isinstance(value, tuple) else [("*", value)]:
        spelt = "x".join(map(str, member)) if isinstance(member, tuple) else member
        yield f"{flag_of(name)} {spelt}" if pattern == "*" else f"{flag_of(name)} {pattern}={spelt}"


def _on_constants(conversion: Conversion) -> Iterator[str]:
    plan, sites, extents = conversion.plan, conversion.facts.sites, conversion.facts.constants.extents
    fmt, narrowed = plan.fmt, {}
    for name, extent in extents.items():
        readers = [site.key for site in sites.readers[name] if site.key not in plan.rescales]
        if name in plan.stored_weights or not plan.low.isdisjoint(readers):
            narrowed[name] = extent
    saturated = [name for name, extent in narrowed.items() if extent.largest > fmt.largest]
    if saturated:
        yield (
            f"constants saturated to the largest {fmt.name} value: {len(saturated)}, "
            f"such as {saturated[0]!r} ({number(extents[saturated[0]].largest)})"
        )
    vanishing = {name: extent.vanishing for name, extent in narrowed.items() if extent.vanishing}
    if vanishing:
        yield (
            f"weight values under {number(fmt.smallest / 2)} that became 0: {sum(vanishing.values()):,}, "
            f"most of them in {max(vanishing, key=vanishing.__getitem__)!r}"
        )


def _on_wishes(conversion: Conversion) -> Iterator[str]:
    """What the user asked for and did not get."""
    policy, sites = conversion.facts.policy, conversion.facts.sites
    refused = [(sites.all[key].node, why) for key, why in conversion.plan.fp32.items()]
    for node, why in refused:
        if policy.forces(node):
            yield f"--force-low cannot move {node.label!r}: {why.reason}"
            break
    overruled: dict[tuple[str, str], list[tuple[Node, Why]]] = {}
    for node, why in refused:
        entry = policy.lists.find(node.op, node.proto)
        # Following its neighbours is what the fallback list asks of a node.
        if entry and entry.by_user and entry.kind != "deny" and why.rule is not Rule.NEIGHBOURS:
            overruled.setdefault((node.op, entry.kind), []).append((node, why))
    for (op, kind), nodes in overruled.items():
        node, why = nodes[0]
        yield (
            f"{op} is on your {kind} list, which is overruled for {len(nodes)} of its nodes, "
            f"such as {node.label!r} ({why.rule}: {why.reason})"
        )


def _on_state_io(conversion: Conversion) -> Iterator[str]:
    facts, low = conversion.facts, conversion.plan.low_io
    graph = facts.view.root.graph
    as_named = facts.policy.low_io([value.name for value in (*graph.input, *graph.output)])
    lopsided = [pair for pair in facts.state if (pair.input in as_named) != (pair.output in as_named)]
    followers = [name for pair in lopsided for name in pair if (name in as_named) != (name in low)]
    if followers:
        yield f"--io names one end of a state, so the other end follows it: {wording.first_few(followers, 3)}"


def _on_rounded_inputs(conversion: Conversion) -> Iterator[str]:
    for name, reason in rounded_inputs(conversion.facts, conversion.plan).items():
        yield (
            f"--io rounds {name!r} to {conversion.plan.dtype}, though the node that reads it needs fp32 ({reason}); "
            f"--io {name}=keep avoids that"
        )


def _on_reach(conversion: Conversion) -> Iterator[str]:
    plan, sites = conversion.plan, conversion.facts.sites
    fmt = plan.fmt
    products = [key for key, site in sites.all.items() if site.node.op in DOT_PRODUCTS]
    if plan.stored_weights or plan.bits:
        return
    if not any(key in plan.low and site.node.op != "Cast" for key, site in sites.all.items()):
        had_low = any(kind.elem == fmt.elem_type for kind in sites.view.types.values())
        yield f"nothing {'more ' if had_low else ''}was converted to {fmt.name}"
    elif products and plan.low.isdisjoint(products):
        yield f"no MatMul, Conv or the like is in {fmt.name}"


def verification_notes(converted: View, fmt: Format, target: Target) -> Iterator[str]:
    if not (weight_bits(converted) or any(kind.elem == fmt.elem_type for kind in converted.types.values())):
        yield "the converted model holds no 16-bit tensor; are the two models in the right order?"
    opsets = walk.opsets(converted.model.proto)
    low = {node.op for node in converted.nodes if precision_of(converted, node) == fmt.elem_type}
    missing = [
        op
        for op in sorted(low - {"Cast", "Constant"})
        if not target.has_kernel(op, fmt.name, opsets.get(op.rpartition(".")[0], 1))
    ]
    if missing:
        yield f"{target.name} has no {fmt.name} kernel for {wording.first_few(missing, 6)}"


def advice(report: Report, request: Request) -> Iterator[str]:
    settings = request.settings
    found = report.verification
    if found is None:
        yield "nothing was checked: run `amp verify` with real inputs before shipping this model"
        return
    if found.data is Origin.MADE_UP:
        yield "pass real inputs with --data: texts, pictures or sounds, or what `amp record SCRIPT` saves"
    elif found.unrun_nodes:
        yield "add samples that reach the other branches"
    if found.state and not found.state.steps:
        yield "--steps 0 judges single steps only"
    if any(not check.passed for check in found.outputs) or (found.state and found.state.problems):
        yield _to_mend(report, request, request.saved) if request.saved else _advice_on_failure(report, settings)


def _to_mend(report: Report, request: Request, saved: SavedPlan) -> str:
    """The command that tunes the plan anew, with the choices that were the user's."""
    settings, preparation = request.settings, saved.preparation
    data = [str(path) if isinstance(path, Path) else "SAMPLES" for path in settings.running.data]
    flags = [f"--data {shlex.quote(path)}" for path in data or ["SAMPLES"]]
    chosen: dict[str, object] = {
        "dtype": saved.dtype,
        "target": settings.running.target or saved.target,
        "level": saved.level,
    }
    chosen |= {"padding": preparation.padding, "bits": saved.bits}
    defaults = (Dtype.FP16, "onnx", Level.BALANCED, Padding.ANY, None)
    flags += [f"--{name} {shlex.quote(str(value))}" for name, value in chosen.items() if value not in defaults]
    flags += ["--no-fuse"] * (not preparation.clean_up)
    flags += [f"--io {shlex.quote(name)}=low" for name in sorted(saved.low_io)]
    forced = {node.id for node in saved.nodes if node.forced}
    flags += [
        f"--{'force-low' if key in forced else 'keep-fp32'} {shlex.quote(key)}" for key in sorted(saved.unfusable)
    ]
    judging = {name: settings.values[name] for name in saved.judging if settings.has(name)}
    flags += [flag for name, value in judging.items() for flag in _as_flags(name, value)]
    plan = shlex.quote(str(settings.converting.plan))
    return f"this mends the plan: amp convert {shlex.quote(report.model)} {' '.join(flags)} --save-plan {plan}"


def _advice_on_failure(report: Report, settings: Settings) -> str:
    """Only what the user has not done already, and what could change this failure."""
    found, precision = report.verification, settings.precision
    assert found is not None
    if report.command != "convert":
        return f"`amp convert {report.model} --data ...` finds the nodes that need fp32"
    if not settings.converting.tune:
        return "drop --no-tune, so that amp finds the nodes that need fp32"
    if found.data is Origin.HELD_OUT:
        return "the --data samples passed and the held-out ones did not: give --data more, and more varied, samples"
    if precision.force_low:
        return "the tuner may not move the nodes of --force-low; try without it"
    if any(mode is IoMode.LOW for _, mode in precision.io):
        return "16-bit inputs and outputs are rounded whatever the tuner does; try without --io"
    failed = [check for check in (*found.outputs, *(found.state.outputs if found.state else ())) if not check.passed]
    ways = []
    if report.dtype == Dtype.BF16:
        ways.append("try --dtype fp16, which is 8 times as precise")
    if failed[0].tolerance is not None and math.isfinite(failed[0].error):
        ways.append(f"allow more with --tolerance {failed[0].name}=X")
    if not settings.judging.metric:
        ways.append("judge by your own --metric")
    elif found.metric and not found.metric.passed:
        ways.append("allow more with --max-drop")
    if report.level != Level.WEIGHTS:
        ways.append("store only weights: --level weights")
    return "; or ".join(ways) or "keep this model in fp32"
