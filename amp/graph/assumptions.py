"""What a rewrite may take for granted about a model's inputs. A result states each one that it relies on."""

from __future__ import annotations

from typing import NamedTuple

from amp.choices import Word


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
