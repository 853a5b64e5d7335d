"""Constants beyond the range, and the arithmetic after them, such as a lowest-float mask up to its Softmax.

Calibration cannot stand in for this: samples without padding never show a mask's value.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from amp.graph.masks.reach import mask_fills, stays_huge
from amp.graph.ops import VIEWS
from amp.graph.patterns.steps import made_by
from amp.graph.sites import Site
from amp.graph.view import Step, View
from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule, limit, lower_limit, number


def find(facts: Facts) -> Iterator[Finding]:
    view, sites, fmt = facts.view, facts.sites, facts.fmt
    reached: set[str] = set()

    def passes_on(step: Step) -> bool:
        return step.result not in reached and step.result in sites.writer and stays_huge(step.node, step.source)

    def findings(reason: str, first: list[Site], results: list[str]) -> Iterator[Finding]:
        huge = view.downstream(set(results) - reached, passes_on)
        reached.update(huge)
        for site in first:
            yield Finding(site.key, reason)
        for name in sorted(huge):
            for site in sites.readers.get(name, []):
                yield Finding(site.key, reason, measurable=not _all_in_range(facts, site.reads))

    for stored in facts.constants.stored:
        name, largest = stored.name, stored.extent.largest
        if largest > fmt.largest:
            first = [site for site in stored.readers if not _saturates(facts, site, name)]
            results = [out for site in first if not name or stays_huge(site.node, name) for out in site.writes]
            yield from findings(f"{stored.what} reaches {number(largest)}, {limit(fmt)}", first, results)
        elif 0 < largest < fmt.smallest_normal:  # dividing by a tiny constant gives a huge result
            results = [site.key for site in stored.readers if site.node.op == "Div" and site.node.inputs[1] == name]
            yield from findings(f"{stored.what} is at most {number(largest)}, {lower_limit(fmt)}", [], results)
    for site in sites.all.values():
        largest = _largest_behind(view, site.node.inputs[0]) if site.node.op == "Cast" else 0.0
        if largest > fmt.largest:
            reason = f"a constant before {site.node.label!r} reaches {number(largest)}, {limit(fmt)}"
            yield from findings(reason, [site], list(site.writes))


def _all_in_range(facts: Facts, names: tuple[str, ...]) -> bool:
    sizes = [facts.largest(name) for name in names]
    return all(size == 0 or facts.fmt.smallest_normal <= size <= facts.fmt.largest for size in sizes)


def _largest_behind(view: View, name: str, steps: int = 4) -> float:
    """The largest double or integer scalar that a few steps of arithmetic bring into this value."""
    if view.elem(name) not in (TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64):
        return 0.0
    value = view.small_constant(name)
    if value is not None:
        return float(np.abs(value.astype(float)[np.isfinite(value)]).max(initial=0))
    maker = made_by(view, name, *VIEWS, "Add", "Sub", "Mul", "Neg", "Where", "Expand")
    if maker is None or not steps:
        return 0.0
    data = maker.inputs[:1] if maker.op in (*VIEWS, "Expand") else maker.inputs
    return max(_largest_behind(view, read, steps - 1) for read in data)


def _saturates(facts: Facts, site: Site, name: str) -> bool:
    """Whether the largest 16-bit value does exactly what the constant does, at this reader."""
    view, node, constants = facts.view, site.node, facts.constants
    value = view.small_constant(name)
    if value is None or value.size != 1:
        return False
    if node.op == "Clip":
        return node.inputs.index(name) == (1 if value.item() < 0 else 2)
    if node.op in ("Min", "Max"):
        return len(set(node.inputs)) > 1 and (node.op == "Max") == (value.item() < 0)
    others_fit = all(read == name or read not in constants.extents or constants.fits(read) for read in site.reads)
    return name in mask_fills(view, node) and others_fit


HAZARD = Hazard(Rule.TOO_LARGE, find, precedence=30, rescalable=True, exact_weights=True, on_replay=True)
