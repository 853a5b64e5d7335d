"""Hazards where floats stand for whole numbers, so that any rounding changes the result outright."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable

from onnx import TensorProto

from amp.graph.costs import Measures
from amp.graph.nodes import Node
from amp.graph.ops import BOUNDED, DOT_PRODUCTS, MOVES, ROUNDINGS, SHAPE_READERS
from amp.graph.sites import Site, Sites
from amp.graph.view import View
from amp.model.formats import FLOAT_TYPES
from amp.plan.plan import Why

_WIDE_INTEGERS = {getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (16, 32, 64)}
_INTEGERS = _WIDE_INTEGERS | {TensorProto.INT8, TensorProto.UINT8}
_KEEP_WHOLE = MOVES | ROUNDINGS | {"Add", "Sub", "Mul", "Neg", "Abs", "Min", "Max", "Clip", "Cast", "CumSum"}
_KEEP_WHOLE |= {"ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "Range", "Mod"}
# Rounding a value this large to a whole number is quantisation: a flip moves it by under 1%.
_FINE_STEPS = 100


def integer_carriers(sites: Sites) -> dict[str, Why]:
    """Pin the arithmetic on lengths and positions, up to where it turns into ordinary data."""
    view = sites.view
    plain = _from_small_constants(view)
    whole: dict[str, bool] = {}  # every carrier, and whether it still is a whole number
    pins: dict[str, Why] = {}
    for site in sites.all.values():
        node = site.node
        carried = [name for name in site.reads if name in whole]
        if node.op in ("Cast", "CastLike") and view.elem(node.inputs[0]) in _WIDE_INTEGERS:
            pins[site.key] = Why("carries integers", f"{node.inputs[0]!r} is an integer that 16 bits may not hold")
            whole.update(dict.fromkeys(site.writes, True))
        elif node.op == "Range":
            whole.update(dict.fromkeys(site.writes, True))
        elif carried and node.op not in SHAPE_READERS:
            pure = all(name in whole or name in plain for name in site.reads)
            if pure or (any(whole[name] for name in carried) and node.op not in DOT_PRODUCTS):
                reason = f"reads {carried[0]!r}, which comes from integers such as lengths or positions"
                pins[site.key] = Why("carries integers", reason)
            if pure and node.op not in BOUNDED:
                whole.update(dict.fromkeys(site.writes, node.op in _KEEP_WHOLE and all(map(whole.get, carried))))
    return pins | _loop_counters(sites, plain)


def _from_small_constants(view: View) -> set[str]:
    """Scalars and vectors that are stored, and floats computed from those alone. Matrices are weights."""
    stored = {**view.constants, **view.defaults}
    plain = {name for name, tensor in stored.items() if math.prod(tensor.dims) <= max(tensor.dims, default=1)}
    for node in view.nodes:
        floats = [name for name in node.inputs if view.elem(name) in FLOAT_TYPES]
        if (floats or node.op == "ConstantOfShape") and not node.bodies and plain.issuperset(floats):
            plain.update(node.outputs)
    return plain


def _loop_counters(sites: Sites, plain: set[str]) -> dict[str, Why]:
    """A loop state that only ever has a constant added to it stops counting at 2048 in fp16."""
    pins = {}
    for site in sites.all.values():
        step = sites.writer.get(site.reads[-1]) if site.ports and site.exits and site.reads else None
        if step and step.node.op in ("Add", "Sub") and {n for n in step.reads if n not in plain} == {site.writes[-1]}:
            pins[site.key] = pins[step.key] = Why("carries integers", f"{site.writes[-1]!r} counts a loop's steps")
    return pins


def decision_feeders(sites: Sites, measures: Measures, tolerated: Callable[[str], bool]) -> dict[str, Why]:
    """Pin all that feeds a Floor, a Ceil or a Cast to integers.

    Samples cannot clear these: one value near a step, in any input, flips the result. `tolerated`
    tells the model's outputs in which the user accepts some differences.
    """
    view = sites.view
    decisions = [(node, name) for node in view.nodes for name in _decided_on(view, node)]
    if not decisions:
        return {}
    outputs = [value.name for value in view.root.graph.output]
    integers = [name for node in view.nodes if node.op != "Cast" for name in _steering(view, node)]
    exact = [name for name in outputs if view.elem(name) not in FLOAT_TYPES and not tolerated(name)]
    strict = _ancestors(view, [*integers, *exact], lambda name: _same_number(view, name))
    into_floats = _ancestors(view, [name for name in outputs if not tolerated(name)], lambda name: True)

    pins: dict[str, Why] = {}
    seen: set[str] = set()
    for node, name in decisions:
        result = node.outputs[0]
        coarse = name not in measures.ranges or measures.ranges[name].largest < _FINE_STEPS
        always = node.op not in (*ROUNDINGS, "Cast", "CastLike") or result in strict
        why = Why("feeds a decision", f"feeds {node.op} {node.label!r}, whose result rounding could flip")
        if always or (coarse and result in into_floats):
            feeders = _ancestors(view, [name], lambda n: view.elem(n) in FLOAT_TYPES, seen)
            seen |= feeders
            found: Iterable[Site | None] = (sites.writer.get(feeder) for feeder in feeders)
            pins.update({site.key: why for site in found if site})
            pins.update({site.key: why for site in sites.readers.get(name, []) if site.node is node})
    return pins


def _decided_on(view: View, node: Node) -> list[str]:
    if node.op in ("Cast", "CastLike"):
        positions = [0] if view.elem(node.outputs[0]) in _INTEGERS else []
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
        return [name for name in node.inputs if name not in data and view.elem(name) in _INTEGERS]
    return []


def _same_number(view: View, name: str) -> bool:
    """Whether the value is still the number that was decided on, not data computed with it."""
    node = view.producer.get(name)
    return node is None or view.elem(name) not in FLOAT_TYPES or node.op in _KEEP_WHOLE or node.op == "Div"


def _ancestors(
    view: View, names: Iterable[str], passable: Callable[[str], bool], known: Collection[str] = ()
) -> set[str]:
    found: set[str] = set()
    waiting = [name for name in names if name in view.flow]
    while waiting:
        name = waiting.pop()
        if name not in found and name not in known and passable(name):
            found.add(name)
            waiting += view.flow.predecessors(name)
    return found
