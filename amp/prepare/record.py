"""The record of what the passes did. A plan stores it, so that a replay makes the same graph."""

from __future__ import annotations

from dataclasses import dataclass

from amp.policy.loss_scaling import LossScaling


@dataclass(frozen=True)
class Preparation:
    """What is done to the graph before any precision is chosen."""

    opset: int
    freeze_initializers: bool = False
    fused_norms: tuple[str, ...] = ()
    """The results of the spelled-out norms that become one op."""
    loss_scaling: LossScaling | None = None
