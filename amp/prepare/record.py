"""The record of what the passes did. A plan stores it, so that a replay makes the same graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from amp.choices import Padding
from amp.policy.loss_scaling import LossScaling

Rewrites = Mapping[str, tuple[str, ...]]
"""By the name of a form, such as "LayerNormalization": the values that were rewritten to it."""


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
