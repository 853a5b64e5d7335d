"""What a rewrite may take for granted about a model's inputs. A result states each one that it relies on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from amp.choices import Padding, Word


class Assumed(Word):
    """Plans and metadata store these spellings."""

    SAME_SIZE = "same_size"
    """The named axes of the inputs have one size."""
    SUM_OF_SIZES = "sum_of_sizes"
    """The first input's axis is as long as the others' together, as a mask is with a cache and the new ids."""
    FLAGS = "flags"
    """The input holds only 0 and 1."""
    NO_NEGATIVE_IDS = "no_negative_ids"
    NOT_EMPTY = "not_empty"
    """No axis of these inputs has the size 0; of any input, if none is named."""
    MASKED_ROWS = "masked_rows"
    """Nobody reads the outputs of a position whose keys are all masked."""


class Assumption(NamedTuple):
    kind: Assumed
    inputs: tuple[str, ...] = ()
    axes: tuple[int, ...] = ()
    """For sizes, one axis of each input."""

    @property
    def needs_a_run(self) -> bool:
        """Whether only the outputs can show that some inputs go against it."""
        return self.kind is Assumed.MASKED_ROWS

    def holds(self, feeds: Mapping[str, Any]) -> bool:
        """Whether these inputs keep to it, as far as they show by themselves."""
        arrays = [feeds.get(name) for name in self.inputs] if self.inputs else list(feeds.values())
        given = [array for array in arrays if isinstance(array, np.ndarray)]
        if self.kind in (Assumed.SAME_SIZE, Assumed.SUM_OF_SIZES) and len(given) == len(arrays):
            first, *others = (array.shape[axis] for array, axis in zip(given, self.axes, strict=True))
            return first == sum(others) if self.kind is Assumed.SUM_OF_SIZES else set(others) <= {first}
        if self.kind is Assumed.FLAGS:
            return all(np.isin(array, (0, 1)).all() for array in given)
        if self.kind is Assumed.NO_NEGATIVE_IDS:
            return all(array.min(initial=0) >= 0 for array in given)
        if self.kind is Assumed.NOT_EMPTY:  # but a cache, which has four axes, starts empty along its third
            return all(0 not in (array.shape[:2] if array.ndim == 4 else array.shape) for array in given)
        return True


_OF_PADDING = {
    Padding.RIGHT: "each row of a mask is ones followed by zeros, with at least a one (--padding right)",
    Padding.NONE: "nothing is padded, positions count on from the cache's length, and several tokens on top of a "
    "cache come in a batch of 1 (--padding none)",
}
_NAMES_SHOWN = 4


def statements(assumptions: Iterable[Assumption], padding: Padding) -> tuple[str, ...]:
    """For people, each as a phrase that follows the word "assumes"."""
    ordered = sorted(assumptions)

    def of(kind: Assumed) -> list[Assumption]:
        return [assumption for assumption in ordered if assumption.kind is kind]

    def inputs(kind: Assumed) -> list[str]:
        return list(dict.fromkeys(repr(name) for assumption in of(kind) for name in assumption.inputs))

    lines = [_OF_PADDING[padding]] if padding in _OF_PADDING else []
    if sizes := [*_same_sizes(of(Assumed.SAME_SIZE)), *map(_sum_of_sizes, of(Assumed.SUM_OF_SIZES))]:
        lines.append("; ".join(sizes))
    if of(Assumed.FLAGS):
        lines.append(f"only 0 and 1 in {_listed(inputs(Assumed.FLAGS))}")
    if of(Assumed.NO_NEGATIVE_IDS):
        lines.append(f"no negative id in {_listed(inputs(Assumed.NO_NEGATIVE_IDS))}")
    if of(Assumed.NOT_EMPTY):
        lines.append("no empty batch or sequence")
    if of(Assumed.MASKED_ROWS):
        lines.append(
            "nobody reads the outputs of a position whose keys are all masked (as in an empty row, or in left padding "
            "under a causal mask): they stay finite, but differ from the original's"
        )
    return tuple(lines)


def _same_sizes(assumptions: Iterable[Assumption]) -> Iterator[str]:
    """One phrase for each set of inputs, with all the axes on which they agree."""
    tied: nx.Graph[tuple[str, int]] = nx.Graph()
    for assumption in assumptions:
        nx.add_path(tied, zip(assumption.inputs, assumption.axes, strict=True))
    axes_by_inputs: dict[tuple[str, ...], list[str]] = {}
    for group in map(sorted, nx.connected_components(tied)):
        if len({axis for _, axis in group}) == 1:
            axes_by_inputs.setdefault(tuple(repr(name) for name, _ in group), []).append(str(group[0][1]))
        else:
            yield f"one size for {_listed([f'axis {axis} of {name!r}' for name, axis in group])}"
    for names, axes in axes_by_inputs.items():
        yield f"one size for {_listed(list(names))} on {'axes' if axes[1:] else 'axis'} {_listed(sorted(axes))}"


def _sum_of_sizes(assumption: Assumption) -> str:
    total, *parts = (f"axis {axis} of {name!r}" for name, axis in zip(assumption.inputs, assumption.axes, strict=True))
    return f"{total} is as long as {_listed(parts)} together"


def _listed(words: list[str]) -> str:
    if len(words) > _NAMES_SHOWN:
        words = [*words[: _NAMES_SHOWN - 1], f"{len(words) - _NAMES_SHOWN + 1} more"]
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
