"""The powers of two that keep a matmul in 16 bits although its operands or its result leave the range."""

from __future__ import annotations

import math

from amp.graph.ops import SCALABLE
from amp.graph.sites import Site
from amp.plan.hazard import Facts
from amp.plan.plan import LARGEST_SHIFT, Rescale


def fit_rescale(facts: Facts, site: Site, reason: str) -> Rescale | None:
    """The smallest powers of two that bring the operands, the bias and the result into range."""
    node, constants = site.node, facts.view.constants
    bias = node.inputs[2] if len(node.inputs) > 2 else ""
    if node.op not in SCALABLE or site.obstacle or (bias and bias not in constants):
        return None
    left, right, result = (safe_shifts(facts, name) for name in (*node.inputs[:2], site.key))
    if not (left and right and result):
        return None
    if bias:  # a bias that vanishes beside the result does no harm
        result = range(max(result.start, safe_shifts(facts, bias).start), result.stop)
    costs_a_mul = [name not in constants for name in node.inputs[:2]]  # a weight is shifted for free
    options = []
    for first in left:
        seconds = range(max(right.start, result.start - first), min(right.stop, result.stop - first))
        if seconds:
            second = min(max(0, seconds.start), seconds[-1])
            of_activations = costs_a_mul[0] * abs(first) + costs_a_mul[1] * abs(second)
            options.append((of_activations, abs(first) + abs(second), first, second))
    _, total, first, second = min(options, default=(0, 0, 0, 0))
    return Rescale(first, second, reason) if total else None


def safe_shifts(facts: Facts, name: str) -> range:
    """The exponents k for which the value times 2**-k is safe in 16 bits; none if it is unmeasured."""
    if name in facts.view.constants:
        largest, top = facts.constants.extents[name].largest, facts.fmt.largest
    elif name in facts.measures.ranges:
        largest, top = facts.largest(name), facts.top / facts.growth.factor(name)
    else:
        return range(0)
    if name in facts.backward:
        largest, top = min(largest, facts.top), facts.top
    if largest == 0:
        return range(-LARGEST_SHIFT, LARGEST_SHIFT + 1)
    # What is shifted anyway keeps its small values well clear of the subnormals.
    first = math.ceil(math.log2(largest / top))
    last = math.floor(math.log2(largest / (facts.bottom * 256)))
    if largest >= facts.bottom:
        last = max(last, 0)
    if name in facts.floors:
        last = min(last, math.floor(math.log2(facts.floors[name].least / facts.bottom)))
    return range(max(first, -LARGEST_SHIFT), min(last, LARGEST_SHIFT) + 1)


def holds(facts: Facts, name: str, shift: int) -> bool:
    """Whether a measured value, times 2**-shift, has the headroom that an unshifted one needs at both ends."""
    least = facts.floors[name].least if name in facts.floors else facts.largest(name)
    return shift >= safe_shifts(facts, name).start and (least == 0 or math.ldexp(least, -shift) >= facts.bottom)
