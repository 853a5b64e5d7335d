"""What verification and tuning found, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

from amp.choices import Origin, OutputKind, Verdict


@dataclass(frozen=True)
class Figure:
    """What one rule measured, at its worst."""

    rule: str
    value: float
    limit: float | None = None
    sample: int = 0
    part: str | None = None
    """Where, such as "channel 4 of axis 1"; None for the output as a whole."""


@dataclass(frozen=True)
class OutputCheck:
    """One output, at its worst over all samples."""

    name: str
    passed: bool
    error: float
    """The relative L2 error; the share of differing elements for integers; inf for a changed shape or new NaN."""
    tolerance: float | None
    """None when atol and rtol, or the user's metric, judge in its place."""
    max_abs_error: float
    cosine: float | None
    top1_agreement: float | None
    new_nonfinite: int
    worst_sample: int
    problem: str | None
    """Why it did not pass, as a phrase that follows the output's name."""
    kind: OutputKind = OutputKind.TENSOR
    worst_part: str | None = None
    """The part of the first figure that is beyond its limit, or else of the one that comes nearest to it."""
    decibels: float | None = None
    """The signal-to-noise ratio of audio, or the peak signal-to-noise ratio of an image."""
    boxes: int | None = None
    """The original's confident detections, over all samples."""
    matched_boxes: int | None = None
    figures: tuple[Figure, ...] = ()
    """One for each rule that applies to a float output. The first, "size", is `error`."""


@dataclass(frozen=True)
class MetricCheck:
    name: str
    original: float
    converted: float
    max_drop: float
    lower_is_better: bool
    passed: bool


@dataclass(frozen=True)
class StatePair:
    input: str
    output: str
    found: bool
    """Whether amp found it by itself, without --state."""


@dataclass(frozen=True)
class StateCheck:
    """How the model did with its own state fed back."""

    pairs: tuple[StatePair, ...]
    steps: int
    wanted_steps: int
    """More than `steps` if the model is too large to afford them, or the original ends sooner."""
    grows: bool
    outputs: tuple[OutputCheck, ...]
    """Each at its worst over the steps. Its `worst_sample` is a step, counted from 1."""
    tokens: int = 0
    """How many tokens a decoder chose, each after the original's earlier ones."""
    agreeing_tokens: int = 0
    first_changed_step: int | None = None
    """Where greedy generation would part from the original's."""

    @property
    def problems(self) -> tuple[str, ...]:
        return tuple(
            f"with the state fed back, at step {check.worst_sample}, output {check.name!r} {check.problem}"
            for check in self.outputs
            if not check.passed
        )


@dataclass(frozen=True)
class ProviderRun:
    name: str
    original_ms: float
    converted_ms: float
    cpu_nodes: tuple[str, ...]
    """Nodes of the converted model that onnxruntime placed on the CPU."""


@dataclass(frozen=True)
class TensorError:
    name: str
    op_type: str
    error: float


@dataclass(frozen=True)
class Verification:
    arithmetic: str
    """Such as "emulated fp16 storage, fp32 accumulation"."""
    samples: int
    data: Origin
    input_shapes: tuple[dict[str, tuple[int, ...]], ...]
    """The distinct combinations that were tried, at most 16."""
    outputs: tuple[OutputCheck, ...] = ()
    faults: tuple[str, ...] = ()
    """Failures of the model as a whole: the checker, loading, a changed interface."""
    doubts: tuple[str, ...] = ()
    """What makes a result within tolerance inconclusive."""
    blind_spots: tuple[str, ...] = ()
    """What this way of verifying cannot see."""
    first_bad_tensor: str | None = None
    """A sentence that names where the graphs first part, on failure."""
    depth: tuple[TensorError, ...] = ()
    """Error of inner tensors in graph order; measured on failure, and for an HTML report."""
    metric: MetricCheck | None = None
    provider: ProviderRun | None = None
    unrun_nodes: int = 0
    """Nodes that work on rounded values and that no sample ran."""
    state: StateCheck | None = None
    notes: tuple[str, ...] = ()
    """Errors that are not the conversion's, such as what TF32 costs the original."""

    @property
    def problems(self) -> tuple[str, ...]:
        found = [*self.faults]
        found += [f"output {check.name!r} {check.problem}" for check in self.outputs if not check.passed]
        found += self.state.problems if self.state else ()
        if self.metric and not self.metric.passed:
            metric = self.metric
            found.append(
                f"{metric.name} goes from {metric.original:.4g} to {metric.converted:.4g}; "
                f"the allowed drop is {metric.max_drop:g}"
            )
        return tuple(found)

    @property
    def verdict(self) -> Verdict:
        if self.problems:
            return Verdict.FAILED
        return Verdict.INCONCLUSIVE if self.doubts else Verdict.PASSED


@dataclass(frozen=True)
class SizeTrial:
    """One choice of bits, as it did on the samples that the search used."""

    size: int
    error: float
    """Of the worst output."""
    score: float
    """The worst result by any rule, in units of what is allowed."""


@dataclass(frozen=True)
class Tuning:
    trials: int
    nodes_moved: int
    """Nodes that the tuner moved to fp32."""
    work_share_before: float | None
    fp32_sums: int = 0
    """Products that keep 16-bit operands and got fp32 sums."""
