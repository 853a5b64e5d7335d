"""A node goes to 16 bits for a gain. Where samples cannot bound its values, that gain must be worth having.

The time and the bytes are in the layers: matmuls, convolutions and the like. So the few nodes beside them stay fp32
at the model's edges, before a choice, behind a sum that grows, and where no sample went.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator

from onnx import TensorProto

from amp.choices import Level
from amp.graph.ops import BOUNDED, DOT_PRODUCTS, INTEGER_PRODUCTS, LAYER_NORMS, MOVES, NORMS, SHAPE_READERS
from amp.graph.patterns.activations import find_activations
from amp.graph.patterns.norms import find_norms
from amp.graph.patterns.steps import scalar
from amp.graph.roles import roles_of
from amp.graph.shapes.growth import ACCUMULATIONS
from amp.graph.sites import Site
from amp.graph.work.costs import launch_bytes
from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule

_LAYERS = DOT_PRODUCTS | INTEGER_PRODUCTS
_SELECTIONS = frozenset({"TopK", "ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression"})
_COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
_BYTES = (TensorProto.BOOL, TensorProto.UINT8, TensorProto.INT8)  # whose range is known
_EXACT = MOVES | _SELECTIONS | {"Cast", "Relu", "Neg", "Abs", "MaxPool", "ReduceMax", "ReduceMin"}
"""They give the same result in either precision, once their input has been rounded."""


def find(facts: Facts) -> Iterator[Finding]:
    if facts.policy.level is Level.AGGRESSIVE:
        return
    raw = _raw_inputs(facts)
    places = {
        "comes before a choice, which rounding could change": _before_choices(facts),
        "works on a raw input, whose range no sample bounds": _before_first_layer(facts, raw),
        "squares a raw input, or follows that, and no sample shows its scale": _squaring_front_end(facts, raw),
        "holds a sum that grows with the input": _behind_growing_sums(facts),
        "no sample reached it": _unreached(facts),
        "is a norm or a sum, whose Casts the target fuses": _residuals(facts),
        "comes after the last layer, where the Cast stands anyway": _after_last_layer(facts),
    }
    for reason, sites in places.items():
        yield from (Finding(site.key, reason) for site in sites if _is_ours_to_keep(facts, site))


def _is_ours_to_keep(facts: Facts, site: Site) -> bool:
    """The lists come first if the user wrote them, or if they keep the node in fp32 anyway."""
    node, policy = site.node, facts.policy
    entry = policy.lists.find(node.op, node.proto)
    if entry is None or entry.by_user or entry.kind == "deny" or node.op in SHAPE_READERS:
        return False
    return policy.target.has_kernel(node.op, "fp32", 1 if "." in node.op else facts.view.model.opset)


def _has_few_weights(facts: Facts, sites: Iterable[Site]) -> bool:
    stored = {name for site in sites for name in site.reads if name in facts.view.constants}
    return 2 * sum(math.prod(facts.view.constants[name].dims) for name in stored) <= facts.view.once(launch_bytes)


def _is_layer(facts: Facts, site: Site) -> bool:
    entry = facts.policy.lists.find(site.node.op, site.node.proto)
    return site.node.op in _LAYERS or bool(entry and entry.kind == "allow") or not _has_few_weights(facts, [site])


def _raw_inputs(facts: Facts) -> set[str]:
    """The caller's own data, where it comes in fp32. A state is the model's, and a mask holds known values."""
    view, roles = facts.view, roles_of(facts.view)
    known = {*roles.masks, *(pair.input for pair in (*roles.state, *facts.state)), *view.defaults}
    return {value.name for value in view.root.graph.input} - known - facts.low_io


def _before_first_layer(facts: Facts, raw_inputs: Collection[str]) -> list[Site]:
    """A norm ends it too, and so does arithmetic with a layer's result, as in a residual sum."""
    raw, learnt, region = set(raw_inputs), set[str](), []
    for site in facts.sites.all.values():
        is_mixed, source = not learnt.isdisjoint(site.reads), next(iter(site.node.inputs), "")
        casts_raw = site.node.op == "Cast" and source in raw and facts.view.elem(source) not in _BYTES
        if raw.isdisjoint(site.reads) and not casts_raw:
            learnt.update(site.writes if is_mixed or site.node.op in _LAYERS else ())
        elif _is_layer(facts, site) or (is_mixed and site.node.op not in MOVES):
            learnt.update(site.writes)
        else:
            region.append(site)
            raw.update(() if site.node.op in NORMS else site.writes)
    kept, read = [], set[str]()
    for site in reversed(region):  # a move on the way to a layer may as well come after the Cast
        if site.node.op not in (*MOVES, "Cast") or not read.isdisjoint(site.writes):
            kept.append(site)
            read.update(site.reads)
    return kept


def _after_last_layer(facts: Facts) -> list[Site]:
    sites = facts.sites
    outputs = [value.name for value in facts.view.root.graph.output if value.name not in facts.low_io]

    def feeds_no_layer(site: Site, found: Collection[Site]) -> bool:
        readers = (reader for name in site.writes for reader in sites.readers.get(name, []))
        return all(reader in found or not reader.writes for reader in readers)

    last = [sites.writer[name] for name in outputs if name in sites.writer]
    return _back_to_a_layer(facts, [*last, *_choices(facts)], feeds_no_layer)


def _before_choices(facts: Facts) -> list[Site]:
    return _back_to_a_layer(facts, _choices(facts), lambda site, found: True)


def _choices(facts: Facts) -> list[Site]:
    """Rounding keeps a value's sign, and whether it is infinite, so a test of those is safe."""

    def compares(site: Site) -> bool:
        return all(abs(bound) not in (0, math.inf) for name in site.reads if (bound := scalar(view, name)) is not None)

    view, sites = facts.view, facts.sites.all.values()
    return [site for site in sites if site.node.op in _SELECTIONS or (site.node.op in _COMPARISONS and compares(site))]


def _back_to_a_layer(facts: Facts, ends: list[Site], belongs: Callable[[Site, Collection[Site]], bool]) -> list[Site]:
    """The sites before these, as far as a layer or a norm. The Cast may wait until the first that rounds."""
    sites, waiting, found = facts.sites, list(ends), set[Site]()
    while waiting:
        site = waiting.pop()
        if site not in found and site.node.op not in NORMS and not _is_layer(facts, site) and belongs(site, found):
            found.add(site)
            waiting += [sites.writer[name] for name in site.reads if name in sites.writer]
    waiting, kept = [site for site in found if site.node.op not in _EXACT], set[Site]()
    while waiting:
        if (site := waiting.pop()) not in kept:
            kept.add(site)
            waiting += [reader for name in site.writes for reader in sites.readers.get(name, []) if reader in found]
    return list(kept)


def _behind_growing_sums(facts: Facts) -> Iterator[Site]:
    """Until a norm or a division tames the sum, or a layer reads it, which is held to a length."""
    growth, growing = facts.growth, set[str]()
    for site in facts.sites.all.values() if growth.is_open_ended else ():
        grown = [name for name in site.writes if growth.factor(name) > 1]
        starts = (grown and site.node.op in ACCUMULATIONS) or growth.factor_inside(site.key) > 1
        if (starts or not growing.isdisjoint(site.reads)) and not _is_layer(facts, site):
            growing.update(grown)
            yield site


def _residuals(facts: Facts) -> list[Site]:
    """A transformer's norms and sums. A convolutional net has no such norms, and its sums fuse with its layers."""
    sites = facts.sites.all.values() if facts.policy.target.fusion.fp32_residuals else ()
    found = [site for site in sites if site.node.op in (*LAYER_NORMS, "Add")]
    is_transformer = found and (any(site.node.op != "Add" for site in found) or find_norms(facts.view))
    return found if is_transformer else []


def _unreached(facts: Facts) -> list[Site]:
    """A branch that never ran, or nodes that only had empty tensors. If they are costly, the verdict has a caveat."""
    view, sizes = facts.view, facts.measures.sizes

    def is_unreached(site: Site) -> bool:
        is_measured = site.writes and not any(view.types[name].container for name in site.writes)
        return bool(is_measured) and site.node.op not in MOVES and not any(map(sizes.get, site.writes))

    unreached = list(filter(is_unreached, facts.sites.all.values())) if facts.measures.ranges else []
    return unreached if _has_few_weights(facts, unreached) else []


def _squaring_front_end(facts: Facts, raw_inputs: Collection[str]) -> list[Site]:
    """As a power spectrum does: at most one layer, a square, and at most one more layer before a Log or the like."""
    if facts.measures.ranges and not facts.measures.made_up:
        return []
    view = facts.view
    known = {node for norm in find_norms(view) for node in norm.nodes}
    known.update(node for activation in find_activations(view) for node in activation.nodes)
    linear = _in_proportion(facts, raw_inputs)
    squares = [site for site in linear if _squares(site) and site.node not in known]
    results = [name for site in squares for name in site.writes]
    before = view.upstream(results)
    return [*(site for site in linear if not before.isdisjoint(site.writes)), *_in_proportion(facts, results)]


def _in_proportion(facts: Facts, names: Collection[str]) -> list[Site]:
    """The sites that read something whose size follows these values, with at most one layer on the way."""
    layers, found = dict.fromkeys(names, 0), []
    for site in facts.sites.all.values() if names else ():
        if layers.keys().isdisjoint(site.reads):
            continue
        count = max(layers.get(name, 0) for name in site.reads) + (site.node.op in _LAYERS)
        if count <= 1:
            found.append(site)
            layers.update(dict.fromkeys(() if site.node.op in (*BOUNDED, "Log") else site.writes, count))
    return found


def _squares(site: Site) -> bool:
    is_own_factor = site.node.op == "Mul" and len(set(site.node.inputs)) == 1
    return is_own_factor or site.node.op in ("Pow", "ReduceSumSquare", "ReduceL2")


HAZARD = Hazard(Rule.NEARLY_FREE, find, precedence=90, exact_weights=True)
