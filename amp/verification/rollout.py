"""Feeding a model's state back for many steps, to see the error that builds up in it.

The original goes first, and leaves a script: the other inputs of each step, and its outputs at some of them.
Every other model follows that script on its own state. A decoder thus reads the original's tokens, so that one
near tie does not make all later steps incomparable.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from amp.choices import OutputKind, Padding
from amp.errors import InputError
from amp.graph.patterns.state import Pair, hidden_states
from amp.graph.roles import roles_of
from amp.graph.view import View
from amp.graph.work.traffic import count_traffic
from amp.model.formats import Array
from amp.runtime.sessions import RunError
from amp.samples.samples import Samples
from amp.samples.spool import Spool, Values
from amp.settings import Progress
from amp.verification.criteria import Criteria
from amp.verification.error import arrays_in
from amp.verification.expected import Expected
from amp.verification.findings import OutputCheck, StateCheck, StatePair
from amp.verification.scorecard import Scorecard
from amp.verification.stepping import Decoder, Stepper, cache_growth, fed_back, first_step, last_position

Run = Callable[[Values], Values]

FIXED_STEPS, GROWING_STEPS = 5000, 32
_FEWEST_STEPS = 4
_AFFORDABLE_SECONDS = 60.0
_PASSES = 8  # over the steps, that --max-time must leave room for
_JUDGED_STEPS, _GLANCES, _WINDOW = 128, 6, 8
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
        self,
        view: View,
        pairs: Sequence[Pair],
        samples: Samples,
        on_samples: Expected,
        criteria: Criteria,
        padding: Padding,
    ) -> None:
        self._view, self._pairs, self._samples, self._criteria = view, pairs, samples, criteria
        self._expected = Expected(on_samples.guide, beside=on_samples)
        self._expected.varies = on_samples.varies and len(samples) > 1  # one input, fed again and again, varies nothing
        self._padding, self._start = padding, first_step(samples, pairs, roles_of(view), padding)
        scores = (OutputKind.LOGITS, OutputKind.PROBABILITIES)
        self._scores = [name for name, reading in on_samples.guide.readings.items() if reading.kind in scores]
        self._hidden: set[str] = set()
        self._windowed: str | None = None
        """The logits of a decoder with a cache, which are judged several steps at a time, as a prompt's are."""
        self._tokens: list[Array] = []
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
        self.caveat: str | None = None
        """Why the drift cannot be judged."""

    def record(self, original: Run, progress: Progress, max_time: float | None) -> None:
        """Run the original, and keep the script."""
        feeds, planned, to_judge = self._start, 1, {1}
        window, early_feeds, unjudged = _Window(), None, None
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
            assert self._stepper is not None
            inputs = self._stepper.after(self.steps, feeds, outputs)
            feeds = inputs | fed_back(self._pairs, feeds, outputs)
            if self.steps == 1:
                planned = self._planned(feeds, max_time)
                to_judge = _steps_to_judge(planned, in_windows=self._windowed is not None)
            if self._grows:
                self._script.append(inputs)
            if self._decoder:
                self._tokens.append(self._decoder.chosen(outputs))
            if self.steps <= _NUDGED_STEPS:
                early_feeds = feeds
            unjudged = window.widened(outputs, self._windowed)
            if self.steps in to_judge:
                self._keep(unjudged)
        if unjudged and self.steps not in self._judged:
            self._keep(unjudged)
        if early_feeds and not (self._grows or self.caveat):
            self._check_for_chaos(original, early_feeds)

    def judge(
        self,
        run: Run,
        tolerance: float,
        *,
        up_to: int | None = None,
        glance_at: int | None = None,
        give_up_at: float = np.inf,
        on_judged: Callable[[int, Values], None] = lambda step, outputs: None,
    ) -> Drift:
        """Run a model through the script. It ends early at the step `up_to`, or at a score of `give_up_at`.

        A glance, which is for ranking, ends at that step, judges a few, and goes by output error under any metric.
        """
        if self.caveat:
            return Drift(self._check((), ()), {})
        last = up_to or glance_at or self.steps
        judged = [step for step in self._judged if step <= last] or list(self._judged)[:1]
        if glance_at:
            judged = judged[:: -max(len(judged) // _GLANCES, 1)]
        floats = self._expected.floats
        bounds = self._criteria.bounds(floats, tolerance, ignoring_metric=bool(glance_at), hidden=self._hidden)
        card, window = Scorecard(self._expected, bounds), _Window()
        scores, agreements = {}, []
        for step, outputs, _ in self._play(run, max(judged)):
            if self._decoder:
                agreements.append(self._tokens[step - 1] == self._decoder.chosen(outputs))
            outputs = window.widened(outputs, self._windowed)
            if step in judged:
                on_judged(step, outputs)
                scores[step] = card.add(self._judged[step], outputs)
                if scores[step] >= give_up_at:
                    break
        return Drift(self._check(card.checks(), agreements), scores)

    def _check(self, outputs: Sequence[OutputCheck], agreements: Sequence[Array]) -> StateCheck:
        steps_judged, named = list(self._judged), dict(self._criteria.judging.state)
        return StateCheck(
            pairs=tuple(StatePair(pair.input, pair.output, found=pair.input not in named) for pair in self._pairs),
            steps=0 if self.caveat else self.steps,
            wanted_steps=self._wanted,
            grows=self._grows,
            outputs=tuple(replace(check, worst_sample=steps_judged[check.worst_sample]) for check in outputs),
            tokens=sum(agree.size for agree in agreements),
            agreeing_tokens=sum(int(agree.sum()) for agree in agreements),
            first_changed_step=next((step for step, agree in enumerate(agreements, 1) if not agree.all()), None),
        )

    def _keep(self, outputs: Values) -> None:
        self._judged[self.steps] = len(self._expected)
        self._expected.append(outputs)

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
        roles, pairs = roles_of(self._view), self._pairs
        self._grows = cache_growth(pairs, roles, feeds, outputs) is not None
        self._decoder = Decoder.find(roles, feeds, outputs, self._scores)
        self._stepper = Stepper(self._samples, pairs, roles, feeds, self._decoder, self._padding, grows=self._grows)
        self._hidden = hidden_states(self._view, self._pairs, is_cache=self._grows)
        if self._decoder and self._grows and self._decoder.logits not in self._expected.guide.labels:
            self._windowed = self._decoder.logits

    def _planned(self, second_step: Values, max_time: float | None) -> int:
        shapes = {name: value.shape for name, value in second_step.items() if isinstance(value, np.ndarray)}
        traffic = count_traffic(self._view, shapes, guess=True)
        assert traffic.bytes_moved is not None
        # The way to the worker, the kernels, their bytes, and the weights, which the twin widens in every run.
        self.step_seconds = 2e-4 + traffic.kernels * 1e-5 + traffic.bytes_moved / 5e9 + self._view.model.size() / 1e9
        told = self._criteria.judging.steps
        self._wanted = told or (GROWING_STEPS if self._grows else FIXED_STEPS)
        seconds = _AFFORDABLE_SECONDS if max_time is None else min(_AFFORDABLE_SECONDS, max_time / _PASSES)
        return told or min(self._wanted, max(_FEWEST_STEPS, int(seconds / self.step_seconds)))

    def _stop(self, error: RunError) -> None:
        if self.steps > 1:
            return
        problem = f"the original cannot take its own state back ({error})"
        if self._criteria.judging.state:
            raise InputError(f"--state: {problem}")
        self.caveat = f"{problem}, so no drift was measured"

    def _check_for_chaos(self, original: Run, reached: Values) -> None:
        """Where fp32 cannot repeat its own results, no distance from them means anything."""
        [(steps, _, state)] = deque(self._play(original, min(self.steps, _NUDGED_STEPS), _NUDGE), maxlen=1)
        for name, value in state.items():
            for nudged, plain in zip(arrays_in(value), arrays_in(reached[name]), strict=False):
                is_comparable = plain.dtype.kind == "f" and plain.shape == nudged.shape
                if is_comparable and np.linalg.norm(nudged - plain) > _CHAOS * np.linalg.norm(plain) + _NUDGE:
                    self.caveat = (
                        f"the original itself is chaotic: a change of {_NUDGE:g} in its state grows beyond "
                        f"{_CHAOS:g} in {steps} steps, so no drift was measured"
                    )


class _Window:
    """The logits of the last few steps."""

    def __init__(self) -> None:
        self._logits: deque[Array] = deque(maxlen=_WINDOW)

    def widened(self, outputs: Values, name: str | None) -> Values:
        if name is None:
            return outputs
        self._logits.append(last_position(outputs[name]))
        return outputs | {name: np.concatenate(self._logits, 1)}


def _steps_to_judge(steps: int, *, in_windows: bool) -> set[int]:
    """Evenly spaced ones, and more of the early ones, where the tuner looks."""
    if in_windows:
        stride = _WINDOW * math.ceil(steps / _WINDOW / _JUDGED_STEPS)
        return set(range(stride, steps + 1, stride))
    spaced = (*np.linspace(1, steps, _JUDGED_STEPS), *np.geomspace(1, steps, _JUDGED_STEPS // 4))
    return {round(step) for step in spaced}


def _is_finite(state: Values) -> bool:
    arrays = arrays_in(list(state.values()))
    return not any(array.dtype.kind == "f" and (np.isnan(array) | np.isposinf(array)).any() for array in arrays)


def _nudged(value: object, nudge: float) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return (value * (1 + nudge * np.random.default_rng(0).standard_normal(value.shape))).astype(value.dtype)
    return value
