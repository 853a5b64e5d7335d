"""Dividing the samples, since rounding fits the samples that it sees, and does better on those than on others."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from amp.choices import Origin
from amp.model.model import Model
from amp.samples.samples import Samples
from amp.verification.error import arrays_in

_SHARE, _MOST = 5, 8  # a fifth is set aside for the search, and another for the verdict, but no more than so many


class Split(NamedTuple):
    rounding: Samples
    search: Samples
    """What the bits are chosen on. Those that were set aside come first, and others fill them up."""
    calibration: Samples
    """All but the verdict's."""
    verdict: Samples | None
    """None if it has its own, or if none can be spared."""


def split(model: Model, samples: Samples, *, holds_out: bool) -> Split:
    """By the samples' contents, so that their order and their names change nothing."""
    order = sorted(range(len(samples)), key=lambda index: _digest(samples, index))

    def part(indices: list[int], origin: Origin = Origin.GIVEN) -> Samples:
        chosen = Samples(model, origin)
        for index in indices:
            chosen.add(samples.labels[index], samples[index])
        return chosen

    spare = min(max(len(order) // _SHARE, 1), _MOST)
    held_out, seen = (order[:spare], order[spare:]) if holds_out and len(order) > 1 else ([], order)
    rounding = seen[spare:] or seen
    search = seen[:_MOST]
    return Split(part(rounding), part(search), part(seen), part(held_out, Origin.HELD_OUT) if held_out else None)


def _digest(samples: Samples, index: int) -> bytes:
    arrays = (array for value in samples[index].values() for array in arrays_in(value))
    contents = (repr(array.tolist()).encode() if array.dtype == object else array.tobytes() for array in arrays)
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(content).digest() for content in contents))).digest()
