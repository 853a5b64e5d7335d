"""All that feeds a Floor, a Ceil, a Cast to integers or the condition of a Loop.

Samples cannot clear these: one value near a step, in any input, flips the result.
"""

from __future__ import annotations

from collections.abc import Iterator

from amp.graph.loops import has_count, is_open_loop
from amp.graph.nodes import Node
from amp.graph.ops import DOT_PRODUCTS, KEEP_WHOLE, MOVES, ROUNDINGS
from amp.graph.view import Step, View
from amp.model import walk
from amp.model.formats import FLOAT_TYPES, INTEGERS
from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule

# Rounding a value this large to a whole number is quantisation: a flip moves it by under 1%.
_FINE_STEPS = 100


def find(facts: Facts) -> Iterator[Finding]:
    yield from _roundings(facts)
    for loop in facts.view.nodes:
        if is_open_loop(loop.proto):
            yield from _loop_ending(facts, loop)


def _loop_ending(facts: Facts, loop: Node) -> Iterator[Finding]:
    """In 16 bits, floats may never pass a test such as an error below 1e-4. An ArgMax hides its scores."""
    view, sites, body = facts.view, facts.sites, loop.bodies[0].graph
    own = walk.value_names(body)

    def is_tested(step: Step) -> bool:
        is_choice = step.node.op in ("ArgMax", "ArgMin", "Multinomial", "TopK")
        return step.source in own and not (is_choice and view.elem(step.result) not in FLOAT_TYPES)

    feeders = sorted(view.upstream([body.output[0].name], is_tested) & own)
    pinned = [site for name in feeders if (site := sites.writer.get(name) or sites.all.get(name))]
    # A loop with a count ends anyway. If its test reads a network, as a decoder's does, that work may be 16-bit.
    if not (has_count(view, loop) and any(site.node.op in DOT_PRODUCTS for site in pinned)):
        yield from (Finding(site.key, f"decides when Loop {loop.label!r} ends") for site in pinned)


def _roundings(facts: Facts) -> Iterator[Finding]:
    view, sites = facts.view, facts.sites
    decisions = [(node, name) for node in view.nodes for name in _decided_on(view, node)]
    if not decisions:
        return
    judged = [value.name for value in view.root.graph.output if not facts.tolerated(value.name)]
    integers = [name for name in judged if view.elem(name) not in FLOAT_TYPES]
    integers += [name for node in view.nodes if node.op != "Cast" for name in _steering(view, node)]
    starts = [name for name in integers if _same_number(view, name)]
    must_be_exact = view.upstream(starts, lambda step: _same_number(view, step.source))
    reaches_output = view.upstream(judged)

    seen: set[str] = set()
    reasons: dict[str, str] = {}  # a Floor that feeds a Cast is told of the Cast, which comes later

    def is_new_float(step: Step) -> bool:
        return view.elem(step.source) in FLOAT_TYPES and step.source not in seen

    for node, name in decisions:
        result = node.outputs[0]
        always = node.op not in (*ROUNDINGS, "Cast", "CastLike") or result in must_be_exact
        coarse = facts.largest(name) < _FINE_STEPS
        if not (always or (coarse and result in reaches_output)):
            continue
        feeders = view.upstream([name], is_new_float) - seen
        seen |= feeders
        pinned = [sites.writer[feeder] for feeder in feeders if feeder in sites.writer]
        pinned += [site for site in sites.readers.get(name, []) if site.node is node]
        for site in pinned:
            reasons[site.key] = f"feeds {node.op} {node.label!r}, whose result rounding could flip"
    for key, reason in reasons.items():
        yield Finding(key, reason)


def _decided_on(view: View, node: Node) -> list[str]:
    if node.op in ("Cast", "CastLike"):
        positions = [0] if view.elem(node.outputs[0]) in INTEGERS else []
    elif node.op in ("Resize", "Upsample"):  # the scales decide the output's shape
        positions = [2 if node.signature and len(node.signature.inputs) > 2 else 1]
    else:
        positions = {"Range": [0, 1, 2], "OneHot": [0, 1]}.get(node.op, [0] if node.op in ROUNDINGS else [])
    names = (node.inputs[index] for index in positions if index < len(node.inputs))
    return [name for name in names if view.elem(name) in FLOAT_TYPES and name not in view.constants]


def _steering(view: View, node: Node) -> list[str]:
    """The integer inputs that choose a shape, a position or a number of steps."""
    if node.op in ("Range", "ConstantOfShape", "OneHot", "Loop"):
        return list(node.inputs[: 3 if node.op == "Range" else 1])
    if node.op in MOVES or node.op in ("Resize", "ScatterND", "ScatterElements", "TopK"):
        data = node.inputs if node.op in ("Concat", "Where") else node.inputs[:1]
        return [name for name in node.inputs if name not in data and view.elem(name) in INTEGERS]
    return []


def _same_number(view: View, name: str) -> bool:
    """Whether the value is still the number that was decided on, not data computed with it."""
    node = view.producer.get(name)
    return node is None or view.elem(name) not in FLOAT_TYPES or node.op in KEEP_WHOLE or node.op == "Div"


HAZARD = Hazard(Rule.DECISION, find, precedence=10, exact_weights=True, exact_inputs=True)
