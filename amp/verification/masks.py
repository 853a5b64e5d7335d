"""Masks in an output: huge values that mean "left out", and that would drown every other difference."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from amp.graph.masks.reach import MASKING, stays_huge
from amp.graph.view import Step, View
from amp.model.formats import FLOAT_TYPES, FP16, Array

SENTINEL = 1e38
"""Only the ends of fp32's range lie beyond this."""
FAR = 10
"""So many times larger is of another order: a mask beside the scores, or a value beside the rounding error."""


def mask_levels(view: View, output: str) -> tuple[float, ...]:
    """The magnitudes of the huge constants that are added to the output, or put in its place."""

    def keeps_mask(step: Step) -> bool:
        return stays_huge(step.node, step.source) and view.elem(step.source) in FLOAT_TYPES

    levels: set[float] = set()
    for name in view.upstream([output], keeps_mask):
        if name in view.constants and view.elem(name) in FLOAT_TYPES:
            stored = view.small_constant(name)
            if stored is None and _is_added_whole(view, name):
                stored = view.model.array(view.constants[name])
            sizes = np.abs(np.asarray(0 if stored is None else stored, np.float64))
            huge = np.unique(sizes[sizes >= -MASKING])
            if len(huge) == 1:  # several huge values are data
                levels.add(float(huge[0]))
    return tuple(sorted(levels))


def _is_added_whole(view: View, name: str) -> bool:
    """As a causal mask is, and an embedding table, which is too large to read for this, is not."""
    return all(node.op != "Gather" for node in view.readers.get(name, []))


def far_values(values: Array) -> Array | None:
    """Where the values are not finite, or far below all the others; None if there is no such place."""
    if values.min() > MASKING and values.max() < SENTINEL:
        return None
    far = ~(np.abs(values) < SENTINEL)
    low = (values <= MASKING) & ~far
    rest = np.abs(values[~low & ~far])
    if low.any() and rest.size and FAR * rest.max() < -values[low].max():
        far |= low
    return far if far.any() else None


def far_error(want: Array, got: Array, levels: Sequence[float]) -> float:
    """The error of finite far values, each on its own scale. A real mask may saturate: it still masks."""
    is_mask = np.abs(want) >= SENTINEL
    for level in levels:
        is_mask |= np.abs(want + level) <= 0.01 * level
    saturated = (np.abs(want) > FP16.largest) & (np.abs(got * np.sign(want) / FP16.largest - 1) < 0.01)
    errors = np.abs(got / want - 1)
    harmless = is_mask & (saturated | (errors <= 0.01))
    return float(errors[~harmless].max(initial=0))
