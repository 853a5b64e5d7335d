"""Feeding a model's state back for many steps, to see the error that builds up in it.

The original goes first, and leaves a script: the other inputs of each step, and its outputs at some of them.
Every other model follows that script on its own state. A decoder thus reads the original's tokens, so that one
near tie does not make all later steps incomparable.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from amp.choices import OutputKind
from amp.errors import InputError
from amp.graph.state import Pair, hidden_states
from amp.graph.traffic import count_traffic
from amp.graph.view import View
from amp.runtime.sessions import RunError
from amp.samples.samples import Samples
from amp.samples.spool import Spool, Values
from amp.settings import Progress
from amp.verification.criteria import Criteria
from amp.verification.error import arrays_in
from amp.verification.expected import Expected
from amp.verification.findings import StateCheck, StatePair
from amp.verification.scorecard import Scorecard
from amp.verification.stepping import Decoder, Stepper, cache_growth, fed_back, first_sample

Run = Callable[[Values], Values]

FIXED_STEPS, GROWING_STEPS = 5000, 32
_FEWEST_STEPS = 4
_AFFORDABLE_SECONDS = 40.0
_JUDGED_STEPS = 128
# A nudge as small as fp32's own rounding must not grow this much in so many steps.
_NUDGE, _CHAOS, _NUDGED_STEPS = 1e-6, 1e-2, 256


@dataclass(frozen=True)
class Drift:
    check: StateCheck
    scores: dict[int, float]
    """For each judged step, counted from 1: up to 1 passes."""

    @property
    def score(self) -> float:
        return max(self.scores.values(), default=0.0)


class Rollout:
    def __init__(
        self, view: View, pairs: Sequence[Pair], samples: Samples, on_samples: Expected, criteria: Criteria
    ) -> None:
        self._view, self._pairs, self._samples, self._criteria = view, pairs, samples, criteria
        self._expected = Expected(on_samples.guide, beside=on_samples)
        self._start = samples[first_sample(samples, pairs)]
        scores = (OutputKind.LOGITS, OutputKind.PROBABILITIES)
        self._scores = [name for name, reading in on_samples.guide.readings.items() if reading.kind in scores]
        self._hidden = hidden_states(view, pairs)
        self._decoder: Decoder | None = None
        self._stepper: Stepper | None = None
        self._script = Spool()
        """The inputs of each step after the first, where they are not simply the samples in turn."""
        self._judged: dict[int, int] = {}
        """For each judged step, its place among the expected outputs."""
        self._grows, self._wanted = False, 0
        self.steps = 0
        self.step_seconds = 0.0
        """A rough cost, from the graph and not from a clock, so that each run of amp takes the same steps."""
        self.doubt: str | None = None
        """Why the drift cannot be judged."""

    def record(self, original: Run, progress: Progress) -> None:
        feeds, planned, judged = self._start, 2, {1}
        early_feeds = None
        while self.steps < planned:
            progress("feeding back the original's state", self.steps, planned)
            try:
                outputs = original(feeds)
                if not _is_finite(fed_back(self._pairs, feeds, outputs)):
                    raise RunError("its state is no longer finite")
            except RunError as error:  # as when a table of positions ends
                self._stop(error)
                break
            self.steps += 1
            if self.steps == 1:
                self._learn(feeds, outputs)
            if self.steps in judged:
                self._judged[self.steps] = len(self._expected)
                self._expected.append(outputs)
            assert self._stepper is not None
            inputs = self._stepper.after(self.steps, feeds, outputs)
            feeds = inputs | fed_back(self._pairs, feeds, outputs)
            if self._grows:
                self._script.append(inputs)
            if self.steps == 1:
                planned = self._planned(feeds)
                judged = _steps_to_judge(planned)
            if self.steps <= _NUDGED_STEPS:
                early_feeds = feeds
        if early_feeds and not (self._grows or self.doubt):
            self._check_for_chaos(original, early_feeds)

    def judge(
        self,
        run: Run,
        tolerance: float,
        *,
        steps: int | None = None,
        give_up_at: float = np.inf,
        ignoring_metric: bool = False,
        on_judged: Callable[[int, Values], None] = lambda step, outputs: None,
    ) -> Drift:
        """Run a model through the script, or its first `steps`. It ends early at a score of `give_up_at`."""
        floats = self._expected.floats
        bounds = self._criteria.bounds(floats, tolerance, ignoring_metric=ignoring_metric, hidden=self._hidden)
        card = Scorecard(self._expected, bounds)
        scores, agreements = {}, {}
        for step, outputs, _ in self._play(run, 0 if self.doubt else min(steps or self.steps, self.steps)):
            if step not in self._judged:
                continue
            on_judged(step, outputs)
            scores[step] = card.add(self._judged[step], outputs)
            if scores[step] >= give_up_at:
                break
            if self._decoder:
                wanted = self._decoder.chosen(self._expected[self._judged[step]])
                agreements[step] = wanted == self._decoder.chosen(outputs)
        steps_judged, named = list(self._judged), dict(self._criteria.judging.state)
        checks = [replace(check, worst_sample=steps_judged[check.worst_sample]) for check in card.checks()]
        check = StateCheck(
            pairs=tuple(StatePair(pair.input, pair.output, found=pair.input not in named) for pair in self._pairs),
            steps=0 if self.doubt else self.steps,
            wanted_steps=self._wanted,
            grows=self._grows,
            outputs=tuple(checks) if scores else (),
            tokens=sum(agree.size for agree in agreements.values()),
            agreeing_tokens=sum(int(agree.sum()) for agree in agreements.values()),
            first_changed_step=next((step for step, agree in agreements.items() if not agree.all()), None),
        )
        return Drift(check, scores)

    def _play(self, run: Run, steps: int, nudge: float = 0.0) -> Iterator[tuple[int, Values, Values]]:
        """Each step's number, its outputs, and the state that it leaves."""
        feeds = self._start
        for step in range(1, steps + 1):
            outputs = run(feeds)
            state = fed_back(self._pairs, feeds, outputs)
            yield step, outputs, state
            if nudge and step == 1:
                state = {name: _nudged(value, nudge) for name, value in state.items()}
            assert self._stepper is not None
            feeds = state | (self._script[step - 1] if self._grows else self._stepper.in_turn(step))

    def _learn(self, feeds: Values, outputs: Values) -> None:
        self._grows = cache_growth(self._pairs, feeds, outputs) is not None
        self._decoder = Decoder.find(feeds, outputs, self._scores)
        self._stepper = Stepper(self._samples, self._pairs, feeds, self._decoder, grows=self._grows)

    def _planned(self, second_step: Values) -> int:
        shapes = {name: value.shape for name, value in second_step.items() if isinstance(value, np.ndarray)}
        traffic = count_traffic(self._view, shapes)
        self.step_seconds = 2e-4 + traffic.kernels * 1e-5 + traffic.bytes_moved / 1e9
        told = self._criteria.judging.steps
        self._wanted = told or (GROWING_STEPS if self._grows else FIXED_STEPS)
        return told or min(self._wanted, max(_FEWEST_STEPS, int(_AFFORDABLE_SECONDS / self.step_seconds)))

    def _stop(self, error: RunError) -> None:
        if self.steps > 1:
            return
        problem = f"the original cannot take its own state back ({error})"
        if self._criteria.judging.state:
            raise InputError(f"--state: {problem}")
        self.doubt = f"{problem}, so no drift was measured"

    def _check_for_chaos(self, original: Run, reached: Values) -> None:
        """Where fp32 cannot repeat its own results, no distance from them means anything."""
        [(steps, _, state)] = deque(self._play(original, min(self.steps, _NUDGED_STEPS), _NUDGE), maxlen=1)
        for name, value in state.items():
            for nudged, plain in zip(arrays_in(value), arrays_in(reached[name]), strict=False):
                is_comparable = plain.dtype.kind == "f" and plain.shape == nudged.shape
                if is_comparable and np.linalg.norm(nudged - plain) > _CHAOS * np.linalg.norm(plain) + _NUDGE:
                    self.doubt = (
                        f"the original itself is chaotic: a change of {_NUDGE:g} in its state grows beyond "
                        f"{_CHAOS:g} in {steps} steps, so no drift was measured"
                    )


def _steps_to_judge(steps: int) -> set[int]:
    """Evenly spaced ones, and more of the early ones, where the tuner looks."""
    spaced = (*np.linspace(1, steps, _JUDGED_STEPS), *np.geomspace(1, steps, _JUDGED_STEPS // 4))
    return {round(step) for step in spaced}


def _is_finite(state: Values) -> bool:
    arrays = arrays_in(list(state.values()))
    return not any(array.dtype.kind == "f" and (np.isnan(array) | np.isposinf(array)).any() for array in arrays)


def _nudged(value: object, nudge: float) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return (value * (1 + nudge * np.random.default_rng(0).standard_normal(value.shape))).astype(value.dtype)
    return value
