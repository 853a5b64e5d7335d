"""Holding samples against what the user has said of their padding."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from amp.choices import Padding
from amp.errors import InputError
from amp.graph.masks.flags import flag_inputs
from amp.graph.patterns.state import find_pairs
from amp.graph.view import View
from amp.model.formats import Array
from amp.samples.samples import Samples
from amp.samples.spool import Values


@dataclass(frozen=True)
class SequenceInputs:
    """The inputs that `--padding` speaks of."""

    masks: tuple[str, ...]
    """Each is [batch, tokens], with 1 for a token and 0 for padding."""
    positions: tuple[str, ...]
    caches: tuple[str, ...]
    """Each has its tokens along its last axis but one."""
    tokens: tuple[str, ...]
    """The other inputs of [batch, tokens] or more, the likeliest to hold the new tokens first."""

    @classmethod
    def find(cls, view: View) -> SequenceInputs:
        state = {pair.input for pair in find_pairs(view)}
        ranks = {value.name: len(view.shapes.get(value.name, ())) for value in view.root.graph.input}
        rows = [name for name, rank in ranks.items() if rank == 2 and name not in view.defaults]
        masks = [name for name in rows if name in flag_inputs(view) or "attention_mask" in name or name == "mask"]
        positions = [name for name in rows if "position" in name and name not in masks]
        caches = [name for name in ranks if name in state and ranks[name] == 4 and "encoder" not in name]
        known = {*masks, *positions, *state, *view.defaults}
        others = [name for name, rank in ranks.items() if rank > 1 and name not in known and "encoder" not in name]
        tokens = sorted(others, key=lambda name: ("decoder" not in name, ranks[name]))
        return cls(tuple(masks), tuple(positions), tuple(caches), tuple(tokens))

    def cache_length(self, feeds: Values) -> int:
        return int(np.shape(feeds[self.caches[0]])[-2]) if self.caches else 0

    def contradiction(self, feeds: Values, padding: Padding) -> str:
        """How these inputs go against the statement; empty if they keep to it."""
        if padding is Padding.ANY:
            return ""
        for name in self.masks:
            if padding is Padding.NONE and not np.all(feeds[name] == 1):
                return f"{name!r} is padded"
            if not _is_padded_on_the_right(feeds[name]):
                return f"a row of {name!r} is not ones followed by zeros"
        if padding is Padding.NONE:
            past = self.cache_length(feeds)
            for name in self.positions:
                if not np.all(feeds[name] == past + np.arange(feeds[name].shape[1])):
                    return f"{name!r} does not count on from {past}, the length of the cache"
            if past and self.tokens and min(np.shape(feeds[self.tokens[0]])[:2]) > 1:
                return f"{self.tokens[0]!r} has several tokens on top of a cache, in a batch of more than 1"
        return ""

    def check(self, samples: Samples, padding: Padding) -> None:
        for index in range(len(samples)) if padding is not Padding.ANY else ():
            if why := self.contradiction(samples[index], padding):
                raise InputError(f"{samples.labels[index]} contradicts --padding {padding}: {why}")

    def allow(self, samples: Samples, padding: Padding) -> bool:
        return not any(self.contradiction(samples[index], padding) for index in range(len(samples)))


def _is_padded_on_the_right(mask: Array) -> bool:
    lengths = np.count_nonzero(mask, axis=1)[:, None]
    return bool(np.all(mask == (np.arange(mask.shape[1]) < np.maximum(lengths, 1))))
