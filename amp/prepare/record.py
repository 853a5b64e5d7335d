"""What the passes decided. A plan stores it, and a replay keeps what the user chose."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from amp.choices import Padding
from amp.graph.assumptions import Assumption
from amp.policy.loss_scaling import LossScaling


class LoweringId(NamedTuple):
    """Tells apart the lowerings of one match, and names them in reports."""

    op: str
    features: tuple[str, ...] = ()
    """What else the op takes in, each in snake_case, such as "bias" or "key_mask"."""

    def __str__(self) -> str:
        return f"{self.op} ({', '.join(self.features).replace('_', ' ')})" if self.features else self.op


class Rewrite(NamedTuple):
    form: LoweringId
    result: str
    """The value that is made anew."""


@dataclass(frozen=True)
class Preparation:
    """What is done to the graph before any precision is chosen, in this order."""

    opset: int
    freeze_initializers: bool = False
    clean_up: bool = False
    """Whether the exact clean-ups run. What they find depends on the weights' values, so a replay finds it anew."""
    kept: frozenset[str] = frozenset()
    """The values that no clean-up may remove."""
    fuse_norms: bool = True
    claimed: frozenset[str] = frozenset()
    """The values whose nodes the user's options or lists name, so that no rewrite may take them in."""
    fused: tuple[Rewrite, ...] = ()
    """Plan files leave these out, since a replay chooses its fusions anew."""
    refused: frozenset[Rewrite] = frozenset()
    """The rewrites that did not give the original's results."""
    barred_ops: frozenset[str] = frozenset()
    """The fused ops that would have had to stay fp32, where the target has no such kernel."""
    loss_scaling: LossScaling | None = None
    stream_shifts: Mapping[str, int] = field(default_factory=dict)
    """By a value of a residual stream: the k for which the whole stream is multiplied by 2**-k."""
    padding: Padding = Padding.ANY
    assumes: frozenset[Assumption] = frozenset()
    """What the rewrites take for granted about the inputs."""
    refuted: frozenset[Assumption] = frozenset()
    """What they could have taken for granted, had the samples not said otherwise."""
