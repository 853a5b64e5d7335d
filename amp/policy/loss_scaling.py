"""The settings of dynamic loss scaling, and the names that it adds to a model."""

from __future__ import annotations

import math
from dataclasses import dataclass

from amp.errors import InputError
from amp.settings import Scaling

STATE = ("loss_scale", "good_steps", "bad_steps")
NEXT_STATE = tuple(f"next_{name}" for name in STATE)
FOUND_INF = "found_inf"
PREFIX = "loss_scaling/"
"""Starts the name of every node that scaling adds."""
SCALED_SEED = f"{PREFIX}seed"


@dataclass(frozen=True)
class LossScaling:
    seed: str
    gradients: tuple[str, ...]
    """Patterns for the outputs that are gradients."""
    initial: float = 2.0**16
    growth: float = 2.0
    growth_interval: int = 2000
    backoff: float = 0.5
    backoff_interval: int = 1
    fixed: bool = False

    @classmethod
    def of(cls, chosen: Scaling) -> LossScaling | None:
        if chosen == Scaling():
            return None
        return cls(
            seed=chosen.loss_seed,
            gradients=chosen.gradients,
            initial=chosen.loss_scale,
            growth=chosen.scale_growth,
            growth_interval=chosen.growth_interval,
            backoff=chosen.scale_backoff,
            backoff_interval=chosen.backoff_interval,
            fixed=chosen.fixed_scale,
        )

    def __post_init__(self) -> None:
        if not self.seed or not self.gradients:
            raise InputError("loss scaling needs both --loss-seed and --gradients")
        for flag, valid, expected in (
            ("--loss-scale", 1 <= self.initial < 2.0**127, "at least 1, and finite in fp32"),
            ("--scale-growth", 1 < self.growth < math.inf, "above 1"),
            ("--scale-backoff", 0 < self.backoff < 1, "between 0 and 1"),
            ("--growth-interval", self.growth_interval >= 1, "at least 1"),
            ("--backoff-interval", self.backoff_interval >= 1, "at least 1"),
        ):
            if not valid:
                raise InputError(f"{flag} must be {expected}")
