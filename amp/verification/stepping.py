"""What an application feeds a model from one step to the next, beside its state.

A state of fixed size gets the samples in turn. A cache that grows needs inputs that grow with it: the mask gets
longer, positions count on, and a decoder reads the token that it has just chosen.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from amp.choices import Padding
from amp.graph.patterns.state import Pair
from amp.graph.roles import Roles
from amp.model.formats import Array
from amp.samples.samples import Samples
from amp.samples.spool import Values


def fed_back(pairs: Sequence[Pair], feeds: Values, outputs: Values) -> Values:
    """The state for the next step. A merged decoder gives an empty tensor for a part that stays as it is."""
    state = {}
    for pair in pairs:
        new = outputs[pair.output]
        stays = isinstance(new, np.ndarray) and not new.size and pair.input in feeds
        state[pair.input] = feeds[pair.input] if stays else new
    return state


def first_step(samples: Samples, pairs: Sequence[Pair], roles: Roles, padding: Padding) -> Values:
    """The sample with the smallest and emptiest state, which for a decoder is a prompt."""

    def state_size(index: int) -> tuple[int, int]:
        sample = samples[index]
        state = [sample[pair.input] for pair in pairs if isinstance(sample.get(pair.input), np.ndarray)]
        return sum(map(np.size, state)), sum(map(np.count_nonzero, state))

    start = samples[min(samples.order, key=state_size)]
    if padding is not Padding.RIGHT:
        return start
    # New tokens would follow the padding, which then is no longer on the right. So it counts as tokens.
    return start | {name: np.ones_like(start[name]) for name in roles.padding_masks if name not in roles.context}


@dataclass(frozen=True)
class Decoder:
    tokens: str
    """The input that takes them."""
    logits: str

    @classmethod
    def find(cls, roles: Roles, feeds: Values, outputs: Values, scores: Sequence[str]) -> Decoder | None:
        """`scores` names the outputs that hold logits or probabilities."""
        ids = [name for name in roles.ids if np.ndim(feeds[name]) == 2 and name not in roles.positions]
        for tokens in [name for name in ids if roles.tokens in (None, name)]:
            for logits in scores:
                shape = np.shape(outputs[logits])
                if len(shape) > 1 and shape[0] == len(feeds[tokens]) and feeds[tokens].max(initial=0) < shape[-1]:
                    return cls(tokens, logits)
        return None

    def chosen(self, outputs: Values) -> Array:
        """The likeliest next token for each row of the batch, as a column."""
        return np.asarray(last_position(outputs[self.logits]).argmax(-1))


def last_position(logits: Array) -> Array:
    """As [batch, 1, token]."""
    return logits.reshape(len(logits), -1, logits.shape[-1])[:, -1:]


class Stepper:
    def __init__(
        self,
        samples: Samples,
        pairs: Sequence[Pair],
        roles: Roles,
        start: Values,
        decoder: Decoder | None,
        padding: Padding,
        *,
        grows: bool,
    ) -> None:
        self._samples, self._pairs, self._decoder, self._grows = samples, pairs, decoder, grows
        self._state, self._roles = {pair.input for pair in pairs}, roles
        batches = [len(value) for name, value in start.items() if name not in self._state and len(_shape(value)) > 1]
        # Under --padding none, several tokens on top of a cache come in a batch of 1.
        self._one_by_one = decoder is not None or (padding is Padding.NONE and max(batches, default=1) > 1)
        self._chunk = 0
        """How many places the first step adds to the cache."""
        # A sample can follow the first if it has the same batch, and where a cache grows the same length too.
        fixed = [name for name in start if name not in (*self._state, *roles.masks)] if grows else self._state
        self._alike = []
        for index in samples.order:
            sample = samples[index]
            if all(_shape(sample.get(name)) == _shape(start.get(name)) for name in fixed):
                self._alike.append(index)

    def in_turn(self, step: int) -> Values:
        """A sample for the step after this one, without its state. Steps count from 1."""
        return self._without_state(self._samples[self._alike[step % len(self._alike)]])

    def after(self, step: int, feeds: Values, outputs: Values) -> Values:
        """The inputs of the step after this one, without the state."""
        if not self._grows:
            return self.in_turn(step)
        growth = cache_growth(self._pairs, self._roles, feeds, outputs)
        self._chunk = self._chunk or (growth[0] if growth else 0)
        if self._decoder:  # the other inputs, such as an encoder's results, belong to the prompt
            tokens = feeds[self._decoder.tokens]
            types = [name for name in self._roles.segments if _shape(feeds[name]) == tokens.shape]
            inputs = self._without_state(feeds) | {name: feeds[name][:, -1:] for name in types}
            inputs[self._decoder.tokens] = self._decoder.chosen(outputs).astype(tokens.dtype)
        else:
            inputs = self.in_turn(step)
            if self._one_by_one:
                own = inputs.keys() - self._roles.context
                chunks = [name for name in own if _shape(inputs[name])[1:2] == (self._chunk,)]
                inputs |= {name: inputs[name][:, -1:] for name in chunks}
            inputs |= {name: feeds[name] for name in self._roles.masks}
        return inputs | self._grown(feeds, *growth) if growth else inputs

    def _without_state(self, feeds: Values) -> Values:
        return {name: value for name, value in feeds.items() if name not in self._state}

    def _grown(self, feeds: Values, added: int, length: int) -> Values:
        """The inputs that follow the cache, which has just grown by `added` places to `length`."""
        roles, new = self._roles, 1 if self._one_by_one else added
        grown = {name: np.ones_like(feeds[name]) for name in roles.switches}
        for name in set(roles.masks) - roles.context:
            if feeds[name].shape[-1] == length:
                grown[name] = _longer_mask(feeds[name], new)
        for name in roles.positions:
            value = feeds[name]
            if value.ndim > 1 or (value.shape == (added,) and value[-1] == length - 1):
                grown[name] = value[..., -1:] + np.arange(1, new + 1, dtype=value.dtype)
            else:
                counts_this_step = value.max(initial=0) > length - added
                grown[name] = np.asarray(value + (new if counts_this_step else added))
        return grown


def cache_growth(pairs: Sequence[Pair], roles: Roles, feeds: Values, outputs: Values) -> tuple[int, int] | None:
    """By how many places the cache grew in this step, and to what length; None if the state kept its size."""
    # In its first step, a merged decoder also fills its cache of the encoder's results, which then stays.
    own = [pair for pair in pairs if pair.input in roles.caches] or pairs
    found = []
    for name, new in fed_back(own, feeds, outputs).items():
        sizes = zip(_shape(feeds.get(name)), _shape(new), strict=False)
        found += [(after - before, after) for before, after in sizes if after > before][-1:]
    return min(found, default=None)


def _longer_mask(mask: Array, new: int) -> Array:
    if mask.ndim == 2:
        return np.concatenate([mask, np.ones((len(mask), new), mask.dtype)], -1)
    # It has a row for each query. The last place of the last row says how this mask spells "attend".
    rows = mask[..., -new:, :]
    past = np.broadcast_to(mask[..., -1:, :], rows.shape)
    return np.concatenate([past, rows[..., -new:]], -1)


def _shape(value: object) -> tuple[int, ...]:
    return value.shape if isinstance(value, np.ndarray) else ()
