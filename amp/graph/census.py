"""What a model holds in 16 bits."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class OpCount:
    op_type: str
    low: int
    fp32: int


@dataclass(frozen=True)
class Census:
    size: int
    """Bytes on disk, external data included."""
    work_share: float | None
    """The share of multiply-adds done in 16 bits; None when the model has none."""
    work_measured: bool
    """Whether the multiply-adds come from a run; otherwise dynamic axes were guessed."""
    casts: int
    """Float-to-float Casts of activations."""
    ops: tuple[OpCount, ...]
    """Nodes that compute on floats, most frequent op type first."""
