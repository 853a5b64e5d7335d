"""Nodes that touch a tensor which the samples, or longer inputs, drive near the end of the range."""

from __future__ import annotations

from collections.abc import Iterator

from amp.graph.masks.reach import mask_fills
from amp.graph.nodes import Node, Scope
from amp.graph.ops import MOVES, SHAPE_READERS
from amp.graph.patterns.fused_attention import BIAS_PORTS
from amp.graph.patterns.steps import scalar
from amp.model.builder import attribute
from amp.model.formats import FLOAT
from amp.plan.hazard import HEADROOM, Facts, Finding, Hazard
from amp.plan.reasons import Rule, inner_value, limit, number


def find(facts: Facts) -> Iterator[Finding]:
    fmt, reaches = facts.fmt, _reaches(facts)
    for key, site in facts.sites.all.items():
        if site.node.op in SHAPE_READERS:
            continue
        sizes, inside = [], f"{inner_value(site.node.op)} inside it"
        for what, name in site.tensors():
            if name in facts.measures.ranges and name not in facts.backward:
                sizes.append((what, facts.largest(name), reaches[name]))
        if key in facts.measures.inside and key not in facts.backward:
            inner, bias = facts.measures.inside[key], reaches.get(_score_bias(site.node), 0.0)
            sizes.append((inside, inner, HEADROOM * inner + bias))
        for what, largest, reach in sizes:
            if reach > fmt.largest:
                close = f", and unseen inputs need {HEADROOM}x headroom" if largest <= fmt.largest else ""
                yield Finding(key, f"{what} reaches {number(largest)}, {limit(fmt)}{close}")
        grown = [(what, facts.largest(name), facts.growth.factor(name)) for what, name in site.tensors()]
        grown.append((inside, facts.measures.inside.get(key, 0.0), facts.growth.factor_inside(key)))
        for what, largest, factor in grown if key not in facts.backward else ():
            if factor > 1 and largest * factor > facts.top:
                yield Finding(key, f"{what} may reach {number(largest * factor)} on longer inputs, {limit(fmt)}")


def _reaches(facts: Facts) -> dict[str, float]:
    """How far unseen inputs may drive each value. What is constant or clipped, as a mask is, needs no headroom."""
    view = facts.view
    reaches = {name: HEADROOM * seen.largest for name, seen in facts.measures.ranges.items()}
    reaches.update({name: extent.largest for name, extent in facts.constants.extents.items() if name in view.constants})
    for node in _in_running_order(view.root):
        for lane in node.lanes if node.op == "If" else ():
            if lane.writes and (known := [reaches[name] for name in lane.reads if name in reaches]):
                reaches[lane.writes[0]] = max(known)
        result = next(iter(node.outputs), "")
        data = [name for name in node.inputs if view.elem(name) == FLOAT]
        if result not in reaches or node.bodies or not data or not all(name in reaches for name in data):
            continue
        fills = mask_fills(view, node)
        if fills and len(set(data)) > 1:
            reaches[result] = max(reaches[name] for name in data if name != fills[0])
            continue
        if node.op == "Clip":
            reaches[result] = min(reaches[result], _clipped_to(facts, node))
        elif node.op in ("Add", "Sub"):
            reaches[result] = min(reaches[result], sum(reaches[name] for name in data))
        elif node.op in MOVES:
            reaches[result] = min(reaches[result], max(reaches[name] for name in data))
        reaches[result] = max(reaches[result], facts.largest(result))
    return reaches


def _in_running_order(scope: Scope) -> Iterator[Node]:
    for node in scope.nodes:
        for body in node.bodies:
            yield from _in_running_order(body)
        yield node


def _clipped_to(facts: Facts, clip: Node) -> float:
    bounds = [scalar(facts.view, name) for name in clip.inputs[1:]]
    bounds += [attribute(clip.proto, name) for name in ("min", "max")]
    sizes = [abs(bound) for bound in bounds if bound is not None]
    return max(sizes) if len(sizes) == 2 else float("inf")


def _score_bias(node: Node) -> str:
    port = BIAS_PORTS.get(node.op, len(node.inputs))
    return node.inputs[port] if port < len(node.inputs) else ""


HAZARD = Hazard(Rule.OVERFLOW, find, precedence=50, needs_samples=True, rescalable=True, on_replay=True)
