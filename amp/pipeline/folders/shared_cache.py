"""Keeping one type for a cache that passes from one model to another.

A decoder may come as two files: one for the first step, which only writes the cache, and one for the later steps.
"""

from __future__ import annotations

from collections.abc import Sequence

from amp.graph.patterns.state import pairs_by_name
from amp.model.outline import Outline
from amp.policy.policy import matches


def followers(model: Outline, pattern: str, others: Sequence[Outline]) -> list[str]:
    """The names in `model` that an --io pattern misses, though it names their other end in one of `others`."""
    found: set[str] = set()
    for other in others:
        found.update(own for own, theirs in _ends(model, other) if matches(pattern, [theirs]))
    # Where both ends are the model's own, its conversion sets both, and says so.
    found.difference_update(own for own, partner in _ends(model, model) if matches(pattern, [partner]))
    return sorted(name for name in found if not matches(pattern, [name]))


def _ends(model: Outline, other: Outline) -> list[tuple[str, str]]:
    """Each end of a cache in `model`, with its other end in `other`."""
    written = [(output, taken) for taken, output in _passed(model, other)]
    return [*written, *_passed(other, model)]


def _passed(writer: Outline, reader: Outline) -> list[tuple[str, str]]:
    """Each input of `reader` that is a cache, with the output of `writer` that fills it."""
    inputs, outputs = sorted(reader.inputs & reader.fp32_io), sorted(writer.outputs & writer.fp32_io)
    return [pair for pair in pairs_by_name(inputs, outputs) if "past" in pair.input.lower()]
