"""The one interface that every hazard has. The hazards themselves are in `hazards/`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from amp.errors import InputError
from amp.graph.patterns.state import Pair
from amp.graph.shapes.growth import Growth
from amp.graph.sites import Sites
from amp.graph.types import FP32
from amp.graph.view import View
from amp.graph.work.costs import Measures
from amp.model.formats import Format
from amp.plan.constants import Constants
from amp.plan.floors import Floor, find_floors
from amp.plan.reasons import Rule, limit, number
from amp.policy.loss_scaling import FOUND_INF, NEXT_STATE, SCALED_SEED, STATE
from amp.policy.policy import Policy, matches
from amp.prepare.record import Preparation

HEADROOM = 4
"""Unseen inputs may drive a tensor this many times further than the samples did."""


@dataclass(frozen=True)
class Facts:
    """All that a hazard may look at."""

    sites: Sites
    policy: Policy
    preparation: Preparation
    measures: Measures
    tolerated: Callable[[str], bool]
    """Whether the user accepts differences in an output that holds integers."""
    max_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The largest shape that the user expects for an input."""
    state: tuple[Pair, ...] = ()
    """The outputs that are fed back, with their inputs."""

    @property
    def view(self) -> View:
        return self.sites.view

    @property
    def fmt(self) -> Format:
        return self.sites.fmt

    @property
    def top(self) -> float:
        """The largest magnitude that a measured tensor may reach."""
        return self.fmt.largest / HEADROOM

    @property
    def bottom(self) -> float:
        """The least that a measured tensor's largest magnitude may be."""
        return self.fmt.smallest_normal * HEADROOM

    @cached_property
    def constants(self) -> Constants:
        return Constants(self.sites)

    @cached_property
    def growth(self) -> Growth:
        return Growth(self.view, self.measures, self.max_shapes)

    @cached_property
    def floors(self) -> dict[str, Floor]:
        return find_floors(self.sites, self.measures, self.constants)

    @cached_property
    def backward(self) -> set[str]:
        """The values of a scaled backward pass, whose overflow is left to the loss scaler."""
        return self.view.downstream([SCALED_SEED]) if self.preparation.loss_scaling else set()

    @cached_property
    def low_io(self) -> frozenset[str]:
        """The inputs and outputs that the user wants in 16 bits."""
        view, scaling, constants = self.view, self.preparation.loss_scaling, self.constants
        names = [value.name for value in (*view.root.graph.input, *view.root.graph.output)]
        names = [name for name in dict.fromkeys(names) if view.types.get(name) == FP32]
        if scaling:
            kept = (*scaling.gradients, *STATE, *NEXT_STATE, FOUND_INF)
            names = [name for name in names if not any(matches(pattern, [name]) for pattern in kept)]
        low = self.policy.low_io(names, self.state)
        for name in sorted(low & constants.extents.keys()):
            if not constants.fits(name):
                raise InputError(
                    f"--io: {name!r} holds a stored value of size {number(constants.extents[name].largest)}, "
                    f"outside the range of 16 bits ({limit(self.fmt)}); add --io {name}=keep"
                )
        return low

    def largest(self, name: str) -> float:
        """The largest magnitude that the samples gave a value; 0 if none did."""
        seen = self.measures.ranges.get(name)
        return seen.largest if seen else 0.0


class Finding(NamedTuple):
    site: str
    reason: str
    measurable: bool = True
    """False if the danger does not show in the measured ranges, so that no rescaling can be fitted to it."""


@dataclass(frozen=True)
class Hazard:
    rule: Rule
    find: Callable[[Facts], Iterable[Finding]]
    precedence: int
    """Where several hazards find one site, the lowest number gives the reason."""
    needs_samples: bool = False
    rescalable: bool = False
    """Whether a matmul that it finds may stay in 16 bits, multiplied by a power of two."""
    exact_weights: bool = False
    """Whether the weights of its nodes may not even be stored in 16 bits."""
    exact_inputs: bool = False
    """Whether rounding an input of the model that its nodes read does the same harm."""
    on_replay: bool = False
    """Whether it follows from the weights or the samples, which a replayed plan is held against."""
    covers: Rule | None = None
    """A stronger rule whose findings at the same sites are only a part of this hazard."""
