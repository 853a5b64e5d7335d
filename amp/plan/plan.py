"""The Plan: all that was decided. The rewrite, the reports, plan files and the tuner read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from amp.choices import Level
from amp.graph.sites import Sites
from amp.model.formats import FORMATS, Format
from amp.plan.reasons import Rule, Why
from amp.prepare.record import Preparation

LARGEST_SHIFT = 60


class Rescale(NamedTuple):
    """The operands are multiplied by 2**-left and 2**-right, and the result by the inverse in fp32."""

    left: int
    right: int
    reason: str

    @property
    def shifts(self) -> tuple[int, int, int]:
        """By input: the two operands, then the bias, whose shift is also the result's."""
        return self.left, self.right, self.left + self.right


@dataclass(frozen=True)
class Plan:
    """Sites are named by their keys."""

    dtype: str
    level: Level
    target: str
    preparation: Preparation
    low: frozenset[str]
    fp32: Mapping[str, Why]
    rescales: Mapping[str, Rescale]
    low_io: frozenset[str]
    stored_weights: frozenset[str]
    """Weights that are stored in 16 bits although an fp32 node reads them."""
    forced: frozenset[str] = frozenset()
    """The low sites that the user named, which neither a hazard nor the tuner moves."""
    fp32_sums: frozenset[str] = frozenset()
    """The low products whose sums are fp32, on a target that would otherwise sum in fp16."""
    fewest_bits: int | None = None
    """The value of --bits."""
    bits: Mapping[str, int] = field(default_factory=dict)
    """Of the weights that are quantised, by name."""

    @property
    def fmt(self) -> Format:
        return FORMATS[self.dtype]

    def pinned_by(self, *rules: Rule) -> dict[str, Why]:
        return {key: why for key, why in self.fp32.items() if why.rule in rules}

    def made_low(self, sites: Sites) -> set[str]:
        """The values that nodes write in 16 bits. A rescaled node's result is fp32."""
        low = (site for key, site in sites.all.items() if key in self.low and key not in self.rescales)
        return {name for site in low for name in site.writes}
