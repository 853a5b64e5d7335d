"""The record of what the passes did. A plan stores it, so that a replay makes the same graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from amp.choices import Padding
from amp.policy.loss_scaling import LossScaling


class FormId(NamedTuple):
    """Plans store it, so what a released id builds must never change: a better form gets a later version."""

    op: str
    features: tuple[str, ...] = ()
    """What else the op takes in, each in snake_case, such as "bias" or "key_mask"."""
    version: int = 1

    def __str__(self) -> str:
        return f"{self.op} ({', '.join(self.features).replace('_', ' ')})" if self.features else self.op


Rewrites = Mapping[FormId, tuple[str, ...]]
"""For each form, the values that were rewritten to it."""


@dataclass(frozen=True)
class Preparation:
    """What is done to the graph before any precision is chosen, in this order."""

    opset: int
    freeze_initializers: bool = False
    tidied: Rewrites = field(default_factory=dict)
    fused: Rewrites = field(default_factory=dict)
    loss_scaling: LossScaling | None = None
    stream_shifts: Mapping[str, int] = field(default_factory=dict)
    """By a value of a residual stream: the k for which the whole stream is multiplied by 2**-k."""
    padding: Padding = Padding.ANY
    assumes: tuple[str, ...] = ()
    """What the rewrites take for granted about the inputs, each as a phrase that follows the word "assumes"."""
