"""The one value that every rendering reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from amp.choices import Verdict
from amp.graph.work.census import Census
from amp.graph.work.traffic import Traffic
from amp.prepare.prepared import Fused, Unfused
from amp.runtime.backends.base import Engine
from amp.verification.findings import SizeTrial, Tuning, Verification
from amp.version import __version__


@dataclass(frozen=True)
class NodeReason:
    name: str
    """The node's name, or its first output's."""
    op_type: str
    rule: str
    """A short label that many nodes share, such as "deny list", "overflow" or "tuner"."""
    reason: str
    """Such as "output reaches 9.1e4, fp16 ends at 65504"."""


@dataclass(frozen=True)
class TensorRange:
    name: str
    op_type: str
    largest: float
    """The largest finite magnitude over all samples."""
    low: bool
    """Whether the tensor is held in 16 bits (for `inspect`: whether it would be)."""


@dataclass(frozen=True)
class Gate:
    name: Literal["min-top1", "min-work", "max-size"]
    limit: float
    value: float | None
    """None when there was nothing to measure, which fails the gate."""
    passed: bool


@dataclass(frozen=True)
class Report:
    """What `convert`, `verify` or `inspect` found."""

    command: Literal["convert", "verify", "inspect"]
    model: str
    dtype: str
    """Either "fp16" or "bf16"."""
    target: str
    verdict: Verdict
    """Always "unverified" for `inspect`."""
    problems: tuple[str, ...] = ()
    """Why the verdict is "failed": the verification's problems, missed gates, the tuner's outcome."""
    output: str | None = None
    """The converted model's path; None when nothing was written."""
    level: str | None = None
    original_size: int | None = None
    census: Census | None = None
    """Of the converted model; for `inspect`, of the model given. None when the input could not be used."""
    verification: Verification | None = None
    tuning: Tuning | None = None
    gates: tuple[Gate, ...] = ()
    fp32_nodes: tuple[NodeReason, ...] = ()
    """For `inspect` of an fp32 model: the nodes that a conversion would leave in fp32."""
    rescaled_nodes: tuple[NodeReason, ...] = ()
    ranges: tuple[TensorRange, ...] = ()
    """In graph order; empty when nothing was calibrated."""
    notes: tuple[str, ...] = ()
    """Things done that the user should know of: an opset upgrade, saturated constants."""
    advice: tuple[str, ...] = ()
    """What to try next."""
    amp_version: str = __version__
    fused: tuple[Fused, ...] = ()
    unfused: tuple[Unfused, ...] = ()
    """Each attention or norm that stays decomposed, and why."""
    original_traffic: Traffic | None = None
    traffic: Traffic | None = None
    """Of the converted model, on the largest sample; for `inspect` of an fp32 model, of what it would become."""
    oldest_onnxruntime: str | None = None
    """No earlier release runs the converted model as it was verified."""
    assumes: tuple[str, ...] = ()
    """What the result takes for granted about its inputs and its runtime, each as a phrase that follows "assumes"."""
    kernels: tuple[str, ...] = ()
    """Which of the target's kernels the fused attentions should get, and on which cards."""
    no_gain: str | None = None
    """Why the result is no faster or no smaller than the original, if that is so."""
    minor_notes: tuple[str, ...] = ()
    """Those of `notes` that ask nothing of the user, which the summary leaves to the full reports."""
    engine: Engine | None = None
    """What TensorRT's or OpenVINO's builder made of the converted model."""
    bits: int | None = None
    """The fewest bits that a weight was allowed, or for `verify` has newly got; None if none was quantised."""
    size_trials: tuple[SizeTrial, ...] = ()
    """The choices of bits that the search tried."""

    def __repr__(self) -> str:
        from amp.report.terminal import as_printed  # which reads this class

        return as_printed([self])
