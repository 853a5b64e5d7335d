"""Finding the cheapest candidates to move to fp32, in few trials.

The errors of separate nodes add up in squares. So groups are measured alone, the guilty ones are
split, and groups move in the order of their squared error per cost until a real trial is good enough.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Trial = Callable[[frozenset[int]], float]
"""The score with just these candidates rounded."""

_BROKEN = 1e6  # stands for an infinite score, so that sums stay comparable
_NEGLIGIBLE = 1e-3
_CHEAP = 2e-3  # of the cost of moving everything, which is about 1
_CONFIRMATIONS = 3  # trials that are kept for the real result


class Budget:
    def __init__(self, limit: int, on_trial: Callable[[int, int], None]) -> None:
        self.limit, self.used, self._on_trial = limit, 0, on_trial

    @property
    def left(self) -> int:
        return self.limit - self.used

    def spend(self) -> None:
        self._on_trial(self.used, self.limit)
        self.used += 1


@dataclass(frozen=True)
class Group:
    members: tuple[int, ...]
    squared: float
    """The squared score that it adds."""
    cost: float


class Search:
    def __init__(self, costs: Sequence[float], budget: Budget) -> None:
        self._costs, self._budget = costs, budget
        self._all = frozenset(range(len(costs)))
        self.groups: list[Group] = []
        self.cut_short = True
        """Whether the trials ran out before every guilty group was split."""

    def rank(self, families: Sequence[Sequence[int]], trial: Trial, goal: float) -> None:
        """Split the families into groups of known error, with about three quarters of the trials."""
        budget = self._budget
        reserve = min(budget.left // 2, max(budget.left // 4, 12))

        def squared(members: Sequence[int]) -> float:
            budget.spend()
            return min(trial(frozenset(members)), _BROKEN) ** 2

        def group(members: Sequence[int], value: float) -> Group:
            return Group(tuple(members), max(value, 0), sum(self._costs[member] for member in members))

        families = [family for family in families if family]
        if budget.left - reserve <= len(families):
            self.groups = [group(family, 1) for family in families]
            return
        floor = squared(())
        fresh = [group(family, squared(family) - floor) for family in families]
        total = sum(new.squared for new in fresh)
        waiting: list[tuple[float, tuple[int, ...], Group]] = []
        while True:
            for new in fresh:
                guilty = new.squared > (total / 10 if new.cost < _CHEAP else _NEGLIGIBLE * goal**2)
                if guilty and len(new.members) > 1:
                    heapq.heappush(waiting, (-new.squared * math.sqrt(new.cost), new.members, new))
                else:
                    self.groups.append(new)
            if not waiting or budget.left - 2 < reserve:
                break
            whole = heapq.heappop(waiting)[2]
            middle = len(whole.members) // 2
            first = group(whole.members[:middle], squared(whole.members[:middle]) - floor)
            rest = whole.members[middle:]
            # What is left after a small part is known well enough without a trial.
            by_subtraction = first.squared < whole.squared / 2 and len(rest) > 1
            fresh = [
                first,
                group(rest, whole.squared - first.squared if by_subtraction else squared(rest) - floor),
            ]
        self.cut_short = bool(waiting)
        self.groups += [entry[2] for entry in waiting]

    def select(self, trial: Trial, goal: float, start: float) -> tuple[list[Group], float]:
        """The groups to move so that the score falls from `start` to `goal`, and the score then."""
        order, budget = self._order(), self._budget

        def score_without(moved: Sequence[Group]) -> float:
            budget.spend()
            return trial(self._all.difference(*(group.members for group in moved)))

        too_few, enough, reached = 0, len(order), 0.0
        while enough - too_few > 1:
            if budget.left <= _CONFIRMATIONS:
                if enough == len(order):
                    return self.extend(order[:too_few], start, goal), goal
                break
            middle = (too_few + enough) // 2
            if (score := score_without(order[:middle])) <= goal:
                enough, reached = middle, score
            else:
                too_few, start = middle, score
        moved = order[:enough]
        # The last group in may make earlier ones needless. Cheap ones that add error stay: among many
        # trials, some would pass by the luck of the samples.
        for group in sorted(moved, key=lambda group: -group.cost):
            worthwhile = group.cost > _CHEAP or group.squared < _NEGLIGIBLE * goal**2
            if worthwhile and reached**2 + group.squared <= 2 * goal**2 and budget.left > _CONFIRMATIONS:
                others = [other for other in moved if other is not group]
                if others and (score := score_without(others)) <= goal:
                    moved, reached = others, score
        return moved, reached

    def extend(self, moved: list[Group], score: float, goal: float, allowance: float = math.inf) -> list[Group]:
        """More groups, by prediction alone, until `score` should have fallen to `goal` or `allowance` is spent."""
        rest = [group for group in self._order() if group not in moved]
        remaining = sum(group.squared for group in rest)
        if score <= goal:
            return moved
        if not remaining:  # the ranking samples did not show the fault
            return moved if allowance < math.inf else moved + rest[: (len(rest) + 1) // 2]
        wanted, moved = remaining * (goal / min(score, 10)) ** 2, list(moved)
        for group in rest:
            if remaining > wanted and group.squared and group.cost <= allowance:
                moved.append(group)
                remaining, allowance = remaining - group.squared, allowance - group.cost
        return moved

    def _order(self) -> list[Group]:
        return sorted(self.groups, key=lambda group: (-group.squared / group.cost, group.cost, group.members))
