"""The order in which weights get more bits: first those that lose the most error for each byte."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from amp.plan.weights import Weight

FLOAT_BITS = 16
"""Stands for a weight that is not quantised."""
_MOST_TRIALS = 6


class Option(NamedTuple):
    bits: int
    size: int
    """In bytes."""
    effect: float
    """The squared error that it adds to the outputs."""


Choice = dict[Weight, Option]


class Ladder:
    """On rung 0, every weight has its fewest bits. Each rung gives one weight more; on the last, all are floats."""

    def __init__(self, options: Mapping[Weight, Sequence[Option]]) -> None:
        """Each weight's options have the smallest first."""
        self._lowest = {weight: own[0] for weight, own in options.items()}
        self._steps: list[tuple[Weight, Option]] = []
        weights, waiting = list(options), list[tuple[float, int, Option]]()

        def offer(index: int, now: Option) -> None:
            gains = [
                ((option.effect - now.effect) / max(option.size - now.size, 1), index, option)
                for option in options[weights[index]]
                if option.bits > now.bits
            ]
            if gains:
                heapq.heappush(waiting, min(gains))

        for index, weight in enumerate(weights):
            offer(index, self._lowest[weight])
        while waiting:
            _, index, option = heapq.heappop(waiting)
            self._steps.append((weights[index], option))
            offer(index, option)

    @property
    def top(self) -> int:
        return len(self._steps)

    def at(self, rung: int) -> Choice:
        return self._lowest | dict(self._steps[:rung])

    def within(self, room: float) -> Choice:
        """The least error in so many bytes. A step that does not fit leaves its room to later, smaller ones."""
        choice = self.at(0)
        room -= size_of(choice)
        for weight, option in self._steps:
            if (more := option.size - choice[weight].size) <= room:
                choice[weight], room = option, room - more
        return choice

    def lowest_rung(self, score_at: Callable[[int], float], failed: tuple[Choice, float], goal: float) -> int:
        """The lowest whose real score is within the goal, as far as a few trials show, from a choice that is not.

        A score grows about as a power of the summed effects, so each trial goes where the last two put the goal.
        """
        effects = [effect_of(self.at(rung)) for rung in range(self.top + 1)]
        points = [(effect_of(failed[0]), failed[1])]
        too_low, enough = sum(effect >= points[0][0] for effect in effects[:-1]) - 1, self.top
        for _ in range(_MOST_TRIALS):
            if enough - too_low < 2 or size_of(self.at(enough)) < 1.01 * size_of(self.at(max(too_low, 0))):
                break
            aim = _effect_for(0.97 * goal, points[-2:])
            rung = next((rung for rung, effect in enumerate(effects) if effect <= aim), None) if aim else None
            rung = (too_low + enough) // 2 if rung is None else min(max(rung, too_low + 1), enough - 1)
            points.append((effects[rung], score_at(rung)))
            too_low, enough = (too_low, rung) if points[-1][1] <= goal else (rung, enough)
        return enough


def size_of(choice: Choice) -> int:
    return sum(option.size for option in choice.values())


def effect_of(choice: Choice) -> float:
    return sum(option.effect for option in choice.values())


def _effect_for(score: float, points: Sequence[tuple[float, float]]) -> float | None:
    """On the line through these effects and scores, in logarithms. None if they give no line."""
    if not all(0 < value < math.inf for point in points for value in point):
        return None
    (first_effect, first_score), (effect, reached) = points[0], points[-1]
    power = math.log(reached / first_score) / math.log(effect / first_effect) if effect != first_effect else 0.5
    return float(effect * (score / reached) ** (1 / power)) if power > 0.1 else None
