"""Judging a converted model, amp's or any other tool's, against the original."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from amp.choices import Origin
from amp.errors import InputError
from amp.graph.nodes import Node
from amp.graph.ops import DOT_PRODUCTS, NORMS, SCALABLE
from amp.graph.patterns.guarded import guarded_ifs, take_fallbacks
from amp.graph.view import View
from amp.graph.work.census import precision_of
from amp.graph.work.costs import Measures
from amp.measure.observers import Observers
from amp.measure.watchers import Watcher
from amp.model.formats import BF16, FLOAT, LOW_TYPES, Format
from amp.plan.reasons import inner_value, limit, number
from amp.policy.loss_scaling import STATE, LossScaling
from amp.runtime.noise import with_fixed_draws
from amp.runtime.runner import Runner, emulated, open_runner
from amp.runtime.sessions import CPU, RunError
from amp.samples.spool import Values
from amp.verification.caveats import no_detections, starved_nodes, unrun_nodes
from amp.verification.faults import interface_faults, state_faults
from amp.verification.findings import ProviderRun, Verification
from amp.verification.reference import Reference
from amp.verification.rollout import Drift
from amp.verification.runs import Run, Runs
from amp.verification.shipped import BY_CHANCE, check_file
from amp.verification.trace import with_trace

_FUSED = (DOT_PRODUCTS - SCALABLE) | NORMS | {"Softmax", "Gelu", "BatchNormalization", "GlobalAveragePool"}
_TIMED_RUNS = 5
_REAL_FILE = "the file itself, on onnxruntime's CPU provider"


@dataclass(frozen=True)
class Outcome:
    verification: Verification
    score: float
    """The worst result in units of what is allowed: up to 1 passes."""
    sample_scores: tuple[float, ...] = ()
    measures: Measures = Measures()  # noqa: RUF009
    drift: Drift | None = None
    at_worst: float = 0.0
    """The score that the samples may have with other roundings, where few values carry their error."""


class Verifier:
    def __init__(self, reference: Reference, converted: View, fmt: Format, scaling: LossScaling | None) -> None:
        self._reference, self._harness = reference, reference.harness
        self._view, self._fmt, self._scaling = converted, fmt, scaling

    def run(self) -> Outcome:
        """Compare the results. `conclude` completes the verdict."""
        harness, samples = self._harness, self._reference.samples
        arithmetic = _REAL_FILE if self._is_only_quantised else harness.target.arithmetic.describe(self._fmt)
        blank = Verification(
            f"{harness.runtime.provider}'s own kernels" if harness.on_provider else arithmetic,
            len(samples),
            samples.origin,
            tuple(samples.shapes),
            blind_spots=self._blind_spots(by_twin=not harness.on_provider),
        )
        if faults := interface_faults(self._reference.view, self._view, STATE if self._scaling else ()):
            return Outcome(replace(blank, faults=faults), math.inf)
        try:
            return self._compare(blank)
        except RunError as error:
            return Outcome(replace(blank, faults=(f"the converted model does not run: {error}",)), math.inf)

    def conclude(self, outcome: Outcome, *, trace: bool) -> Outcome:
        """Check the file itself, which the twin cannot speak for, and trace a failure to its tensor."""
        verification = outcome.verification
        if trace or any(not check.passed for check in verification.outputs):
            verification = with_trace(verification, self._reference, self._view, self._fmt, self._scaling)
        outcome = replace(outcome, verification=verification)
        found = check_file(self._reference, self._view, self._fmt, self._scaling, outcome.verification)
        return replace(outcome, verification=replace(found, notes=(*found.notes, *self._cost_of_tf32(found))))

    def _cost_of_tf32(self, found: Verification) -> Iterator[str]:
        """For the output that TF32 harms most, if it does harm."""
        harness, view = self._harness, self._view
        has_matmuls = any(node.op in SCALABLE and precision_of(view, node) == FLOAT for node in view.nodes)
        if harness.on_provider or found.problems or not (harness.target.arithmetic.tf32 and has_matmuls):
            return
        run = Runs(self._reference, self._fmt, self._scaling, "trying TF32").of_twin(view, tf32=True)
        without = {check.name: check.error for check in found.outputs}
        for check in sorted(run.checks, key=lambda check: (check.passed, -check.error)):
            noticeable = max(BY_CHANCE * without[check.name], (check.tolerance or self._fmt.tolerance) / 10)
            if not check.passed or check.error > noticeable:
                yield (
                    f"{harness.target.name} runs fp32 matmuls in TF32 by default, the original's too; with that, "
                    f"{check.name!r} {check.problem or f'has an error of {check.error:.3g}'}. The verdict leaves it "
                    "out; to avoid it, turn TF32 off (use_tf32=0 in onnxruntime, --noTF32 in trtexec)"
                )
                return

    def _compare(self, blank: Verification) -> Outcome:
        harness, reference = self._harness, self._reference
        twin, watcher = emulated(self._view, harness.arithmetic), Watcher(self._view, ranges=False)
        observers = Observers(twin, watcher)

        def watch(outputs: Values) -> None:
            watcher.absorb(observers.read(outputs[observers.output]))

        judged, provider, by_twin = [], None, True
        if harness.on_provider:
            original_ms = self._original_latency()
            with open_runner(with_fixed_draws(self._view), harness.runtime, self._scaling) as runner:
                judged.append(self._own_results(runner, lambda outputs: None, on_provider=True))
                made = runner.session.describe()
                provider = ProviderRun(harness.runtime.provider, original_ms, self._latency(runner), made.cpu_nodes)
            by_twin = self._has(self._fmt) and made.engine is not None and made.engine.hides_rounding
        with open_runner(twin, harness.cpu, self._scaling) as runner:
            if by_twin:
                judged.append(self._own_results(runner, watch, on_provider=False))
            else:  # only the twin can tell which branches the samples reach
                for index in range(len(reference.samples)):
                    watch(runner.run(reference.samples[index]))
        if by_twin and guarded_ifs(self._view) and judged[-1][0].score <= 1:  # the samples may all take the fast way
            with open_runner(take_fallbacks(twin), harness.cpu, self._scaling) as runner:
                judged.append(self._own_results(runner, watch, on_provider=False))
        results, notes = max(judged, key=lambda found: found[0].score)
        if provider and by_twin:
            both = f"{harness.target.arithmetic.describe(self._fmt)}, since {provider.name} hides the rounding here"
            blank = replace(blank, arithmetic=both, blind_spots=self._blind_spots(by_twin=True))

        measures, untried = watcher.measures(), unrun_nodes(self._view, watcher.graphs_run)
        untried += starved_nodes(self._view, measures.sizes) if any(measures.sizes.values()) else []
        faults = state_faults(reference.view, self._view, reference.pairs)
        faults += self._inner_overflows(measures) if by_twin else ()
        found = replace(
            blank,
            outputs=results.checks,
            faults=faults,
            doubts=(*self._caveats(untried, provider), *reference.caveats, *no_detections(results.checks)),
            metric=results.metric,
            provider=provider,
            unrun_nodes=len(untried),
            state=results.drift.check if results.drift else None,
            notes=notes,
        )
        score = math.inf if faults else results.score
        return Outcome(found, score, results.sample_scores, measures, results.drift, results.at_worst)

    def _own_results(
        self, runner: Runner, watch: Callable[[Values], None], *, on_provider: bool
    ) -> tuple[Run, tuple[str, ...]]:
        """With notes. The conversion is not charged with what the target or the provider does to the original too."""
        reference, harness = self._reference, self._harness
        runs = Runs(reference, self._fmt, self._scaling, "verifying")
        results = runs.compare(runner, None, None, watch)
        if results.error:
            raise results.error
        alike = (reference.deployed if on_provider else reference.on_target) if results.score > 1 else None
        own = alike and replace(runs, reference=alike).compare(runner, None, None)
        if not own or own.score >= results.score:
            return results, ()
        where = harness.runtime.provider if on_provider else harness.target.name
        worst = max(results.checks, key=lambda check: (not check.passed, check.error))
        note = (
            f"{where} changes the original's results too, so the conversion was held against those; "
            f"against the exact ones, {worst.name!r} has an error of {worst.error:.3g}"
        )
        return own, (note,)

    def _original_latency(self) -> float:
        view = self._reference.view
        try:
            with open_runner(with_fixed_draws(view), self._harness.runtime) as runner:
                return self._latency(runner)
        except RunError as error:
            raise InputError(f"{view.model.label}: {self._harness.runtime.provider} cannot run it: {error}") from error

    def _latency(self, runner: Runner) -> float:
        sample, times = self._reference.samples[0], []
        for step in range(1 + _TIMED_RUNS):
            self._harness.progress("timing", step, 1 + _TIMED_RUNS)
            runner.run(sample)
            times.append(runner.session.seconds)
        return 1000 * statistics.median(times[1:])  # the first run warms up

    @property
    def _is_only_quantised(self) -> bool:
        """With no arithmetic in 16 bits, the CPU hides nothing."""
        view = self._view
        computed = (name for node in view.nodes if node.op != "Constant" for name in node.outputs)
        return bool(self._harness.criteria.bits) and not any(view.elem(name) in LOW_TYPES for name in computed)

    def _has(self, fmt: Format) -> bool:
        return any(kind.elem == fmt.elem_type for kind in self._view.types.values())

    def _inner_overflows(self, measures: Measures) -> tuple[str, ...]:
        view = self._view
        return tuple(
            f"{inner_value(view.producer[name].op)} inside {view.producer[name].label!r} "
            f"reaches {number(largest)}, {limit(fmt)}"
            for name, largest in measures.inside.items()
            if (fmt := LOW_TYPES.get(view.elem(name) or 0)) and largest > fmt.largest
        )

    def _caveats(self, untried: list[Node], provider: ProviderRun | None) -> tuple[str, ...]:
        view, caveats = self._view, []
        if self._reference.samples.origin is Origin.MADE_UP:
            caveats.append("the inputs were made up; real ones may reach other ranges")
        if untried:
            caveats.append(
                f"a part that no sample reached works on rounded values, "
                f"in {untried[0].op} {untried[0].label!r}" + f" and {len(untried) - 1} more nodes" * (len(untried) > 1)
            )
        untyped = [name for node in view.nodes for name in node.outputs if name and name not in view.types]
        if untyped and not provider:
            caveats.append(f"the twin could not learn the type of {len(untyped)} tensors, such as {untyped[0]!r}")
        low = [node for node in view.nodes if node.op != "Cast" and precision_of(view, node) in LOW_TYPES]
        if provider and provider.name == CPU and low:
            caveats.append("the CPU provider computes most 16-bit nodes in fp32, which hides their error")
        elif provider:
            on_cpu = set(provider.cpu_nodes)
            if hidden := [n for n in low if n.op in DOT_PRODUCTS and f"{n.proto.name} ({n.op})".strip() in on_cpu]:
                caveats.append(f"{len(hidden)} 16-bit matmuls, such as {hidden[0].label!r}, ran on the CPU, in fp32")
        return tuple(caveats)

    def _blind_spots(self, *, by_twin: bool) -> tuple[str, ...]:
        if not by_twin or self._is_only_quantised:
            return self._reference.blind_spots
        view = self._view
        fused = {n.op for n in view.nodes if (n.op in _FUSED or "." in n.op) and precision_of(view, n) in LOW_TYPES}
        such_as = f", such as those of the fused ops {', '.join(sorted(fused)[:4])}" if fused else ""
        spots = [f"the twin cannot see the rounding inside kernels{such_as}"]
        if self._harness.target.arithmetic.sums_in_16_bits(self._fmt):
            spots.append("the error of accumulating in fp16 is drawn at random, and a real run may give twice as much")
        if self._has(BF16) and not self._harness.on_provider:
            spots.append("the bf16 file itself was never loaded: onnxruntime's CPU provider lacks the kernels")
        return (*spots, *self._reference.blind_spots)
