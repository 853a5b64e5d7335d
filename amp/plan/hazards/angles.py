"""What feeds a Sin or a Cos: time steps, positions, frequencies and phases.

An angle needs its digits after the point, however large it is. Samples cannot clear this: a time step of 400
is exact in 16 bits, and one of 637.02 is not. A layer's features are data even before a sine, as in the Snake
activation, and there the twin shows what rounding does.
"""

from __future__ import annotations

from collections.abc import Iterator

from amp.graph.nodes import Node
from amp.graph.ops import BOUNDED, DOT_PRODUCTS
from amp.graph.ops.products import MATRIX_PRODUCTS, summed_axes
from amp.graph.view import Passes, Step, View
from amp.model.formats import FLOAT_TYPES
from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule

_COORDINATES = 3  # a matmul of up to this many terms turns a time or a point into angles
_LARGE_ANGLE = 16  # from here on, fp16 moves an angle by up to 0.008


def find(facts: Facts) -> Iterator[Finding]:
    view, sites = facts.view, facts.sites
    waves = [node for node in view.nodes if node.op in ("Sin", "Cos")]
    if not waves:
        return
    features = _features(facts)
    varying = view.downstream(value.name for value in view.root.graph.input if value.name not in view.defaults)
    varying |= view.downstream(node.outputs[0] for node in view.nodes if node.op in ("Shape", "Size"))
    seen: set[str] = set()

    def keeps_angle(step: Step) -> bool:
        is_new_float = view.elem(step.source) in FLOAT_TYPES and step.source not in seen
        return is_new_float and not _makes_features(facts, step.node)

    for wave in waves:
        feeders = view.upstream(wave.inputs, keeps_angle) - seen
        seen |= feeders
        # A phase that is summed up over time gets large, whatever it is made from.
        phases = [name for name in feeders if name in view.producer and view.producer[name].op == "CumSum"]
        sources = [name for name in feeders - features if name in varying]
        angles = view.downstream([*sources, *phases], _within(feeders))
        if angles or wave.inputs[0] not in features:
            angles |= feeders - features  # with the frequencies
        for name in sorted(angles):
            maker = sites.writer.get(name)
            if maker and not _makes_features(facts, maker.node):
                yield Finding(maker.key, f"makes an angle for {wave.op} {wave.label!r}")
        if wave.inputs[0] in angles or wave.inputs[0] not in features:
            yield Finding(wave.outputs[0], f"{wave.inputs[0]!r} is an angle")


def _within(names: set[str]) -> Passes:
    return lambda step: step.result in names


def _features(facts: Facts) -> set[str]:
    """All that comes from a layer of the network."""
    view, made = facts.view, list[str]()
    for node in view.nodes:
        if _makes_features(facts, node):
            made += filter(None, node.outputs)
    return view.downstream(made, lambda step: view.elem(step.source) in FLOAT_TYPES)


def _makes_features(facts: Facts, node: Node) -> bool:
    if node.op not in MATRIX_PRODUCTS:
        return node.op in DOT_PRODUCTS or node.op in BOUNDED
    is_first_layer = all(name not in facts.view.producer for name in node.inputs)
    if is_first_layer and facts.largest(node.outputs[0]) > _LARGE_ANGLE:
        return False
    return not _has_few_terms(facts.view, node)


def _has_few_terms(view: View, matmul: Node) -> bool:
    terms = 1
    for places in summed_axes(matmul):
        sizes = []
        for name, axis in places:
            shape = view.shapes.get(name, ())
            if -len(shape) <= axis < len(shape):
                sizes.append(shape[axis] or 0)
        terms *= max(sizes, default=0) or _COORDINATES + 1  # an unknown size may be large
    return terms <= _COORDINATES


HAZARD = Hazard(Rule.ANGLE, find, precedence=25, exact_weights=True, exact_inputs=True)
