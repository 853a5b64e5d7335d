"""Probes: inputs that are derived from the samples, and that differ from them in sizes, masks, integers and cache.

Two fp32 graphs that are equal agree on any input, realistic or not. So probes can show a wrong rewrite that the
samples hide, with no more data from the user. They are small, and one that the original refuses is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from itertools import count

import numpy as np

from amp.choices import Padding
from amp.graph.assumptions import Assumption
from amp.graph.roles import roles_of
from amp.graph.view import View
from amp.model.formats import Array
from amp.samples.padding import contradiction
from amp.samples.resizing import Axis, Group, Resizer, size_of
from amp.samples.samples import Samples
from amp.samples.spool import Values

Offer = Callable[[str, Values], bool]
"""Takes a probe's description and its inputs, and says whether the original accepts them."""

_MOST_STARTS, _MOST_GROUPS = 2, 12
_LONG = (258, 130, 66, 34)  # tokens: just past the usual windows and blocks
_AFFORDABLE = 6e9  # tokens times the model's bytes
_LARGER = 29
_LARGEST_STRIDE = 32  # by which convolutional nets divide a picture


class Prober:
    def __init__(self, view: View, assumptions: Collection[Assumption], padding: Padding, offer: Offer) -> None:
        self._assumptions, self._roles, self._padding, self._offer = assumptions, roles_of(view), padding, offer
        self._resizer = Resizer(view, assumptions)
        self._bytes = view.model.size()
        self._tried: dict[int, bool] = {}

    def derive(self, samples: Samples) -> None:
        """Offers each probe once. Which follow depends on which the original has accepted."""
        for sample in _starts(samples):
            self._tried[_fingerprint(sample)] = True
            moved: set[Axis] = set()
            small = self._with_other_sizes(sample, moved)
            single = self._with_a_batch_of_one(small)
            # Under --padding none, only a batch of 1 may bring several tokens on top of a cache.
            base = single if contradiction(self._roles, small, self._padding) else small
            for feeds in (base, *self._steps(small, moved)):
                self._each_axis(feeds)
                for label, masked in self._other_masks(feeds):
                    self._accepts(label, masked)
            for label, feeds in self._other_integers(base):
                self._accepts(label, feeds)
            self._long(single)

    def _accepts(self, label: str, feeds: Values) -> bool:
        mark = _fingerprint(feeds)
        if mark not in self._tried:
            is_stated_away = contradiction(self._roles, feeds, self._padding) or not all(
                assumption.holds(feeds) for assumption in self._assumptions
            )
            # One that is ruled out may still be a step on the way to others.
            self._tried[mark] = bool(is_stated_away) or self._offer(label, feeds)
        return self._tried[mark]

    def _resize(self, feeds: Values, group: Group, size: int) -> Values | None:
        made = self._resizer.resized(feeds, {group: size})
        label = f"a probe with {size} along axis {group[0].number} of {group[0].input!r}"
        return made if self._accepts(label, made) else None

    def _with_other_sizes(self, feeds: Values, moved: set[Axis]) -> Values:
        """Small sizes that all differ, so that no two axes can be mistaken for each other. `moved` gains the axes."""
        for grouping in (self._resizer.by_name, self._resizer.by_size):
            for group in grouping(feeds)[:_MOST_GROUPS]:
                if not moved.isdisjoint(group):
                    continue
                taken = {size_of(feeds, other) for other in self._resizer.apart(feeds)}
                for size in _sizes_for(size_of(feeds, group), taken, is_batch=group[0].number == 0):
                    if made := self._resize(feeds, group, size):
                        feeds = made
                        moved.update(group)
                        break
        return feeds

    def _steps(self, feeds: Values, moved: set[Axis]) -> Iterator[Values]:
        """One token on top of a cache. Some models take a cache only then, so it may have had to stay empty so far."""
        if self._roles.tokens:
            for group in self._resizer.by_size(feeds):
                if Axis(self._roles.tokens, 1) in group and (step := self._resize(feeds, group, 1)):
                    yield self._with_other_sizes(step, {*moved, *group})

    def _with_a_batch_of_one(self, feeds: Values) -> Values:
        batches = [group for group in self._resizer.by_size(feeds) if group[0].number == 0]
        made = self._resizer.resized(feeds, dict.fromkeys(batches, 1))
        return made if self._accepts("a probe with a batch of 1", made) else feeds

    def _each_axis(self, feeds: Values) -> None:
        """An axis of 1 is broadcast, which a fused op may not do, and one of 0 is empty."""
        together = self._resizer.by_size(feeds)[:_MOST_GROUPS]
        for group in self._resizer.apart(feeds)[:_MOST_GROUPS]:
            # An axis whose size no other has is already known to be independent.
            for size in () if group in together else (1, size_of(feeds, group) + 1):
                self._resize(feeds, group, size)
        for group in together:
            self._resize(feeds, group, 1)
            # Of the inputs with four axes only a cache that grows starts empty, and not one of an encoder's results.
            if all(name in self._roles.caches or feeds[name].ndim != 4 or number < 2 for name, number in group):
                self._resize(feeds, group, 0)

    def _other_masks(self, feeds: Values) -> Iterator[tuple[str, Values]]:
        """Each row has another padding, so that one run shows several. An empty row comes alone, as some refuse it."""
        for name in self._roles.padding_masks:
            rows, length = feeds[name].shape
            some = max(length // 3, 1)
            paddings = [("padding on the right", slice(length - some, None))]
            if self._padding is Padding.ANY:
                paddings += [("padding on the left", slice(some)), ("holes", slice(1, None, 2))]
            batches = [paddings[first : first + rows] for first in range(0, len(paddings), max(rows, 1))]
            for batch in (*batches, [("an empty row", slice(None))]):
                mask = np.ones_like(feeds[name])
                for row, (_, padded) in enumerate(batch):
                    mask[row : row + 1, padded] = 0
                yield f"a probe with {' and '.join(words for words, _ in batch)} in {name!r}", feeds | {name: mask}

    def _other_integers(self, feeds: Values) -> Iterator[tuple[str, Values]]:
        """Only the kinds of value that the sample lacks."""
        for name, value in feeds.items():
            if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.ndim and value.size:
                places = np.arange(value.size).reshape(value.shape)
                patterns: dict[str, Array] = {}
                if value.min() == value.max() and name not in self._roles.padding_masks:
                    patterns["0 and 1"] = places % 2
                if value.max() < _LARGER:
                    patterns["larger values"] = places * 3 % _LARGER
                if value.dtype.kind == "i":
                    patterns["negative values"] = np.where(places % 2, value, -1)
                for words, pattern in patterns.items():
                    yield f"a probe with {words} in {name!r}", feeds | {name: pattern.astype(value.dtype)}

    def _long(self, feeds: Values) -> None:
        """Each sequence once, as long as the model goes and can afford. No axis of a cache or a picture is one."""
        lengths = [length for length in _LONG if length * self._bytes <= _AFFORDABLE] or _LONG[-1:]
        for group in self._resizer.by_size(feeds)[:_MOST_GROUPS]:
            is_sequence = all(axis.number == 1 and feeds[axis.input].ndim <= 3 for axis in group)
            for length in lengths if is_sequence else ():
                if length <= size_of(feeds, group) or self._resize(feeds, group, length):
                    break


def _starts(samples: Samples) -> list[Values]:
    """The smallest sample for each setting of the switches, such as the one that picks a merged decoder's branch."""
    smallest: dict[tuple[bool, ...], tuple[int, int]] = {}
    order = samples.order
    for place, index in enumerate(order):
        arrays = [value for value in samples[index].values() if isinstance(value, np.ndarray)]
        switches = tuple(bool(array.item()) for array in arrays if array.dtype == bool and array.size == 1)
        found = sum(array.size for array in arrays), place
        smallest[switches] = min(found, smallest.get(switches, found))
    return [samples[order[place]] for _, place in sorted(smallest.values())[:_MOST_STARTS]]


def _sizes_for(size: int, taken: Collection[int], *, is_batch: bool) -> list[int]:
    """Sizes to try in turn, the smallest first. A multiple of a power of two stays one, as a picture's side must."""
    step = min(size & -size, _LARGEST_STRIDE) if size >= 16 else 1
    step = step if step <= size // 4 else max(size // 4, 1)
    least = 3 if is_batch or step > 1 else 5
    small = next(step * times for times in count(least) if step * times not in taken)
    return [small, size // 2, size + step] if size > 4 * small else [small, size + step]


def _fingerprint(feeds: Values) -> int:
    arrays = ((name, value) for name, value in feeds.items() if isinstance(value, np.ndarray))
    return hash(tuple((name, array.shape, array.tobytes()) for name, array in arrays))
