"""Finding the cheapest candidates to move to fp32, in few trials.

The errors of separate nodes add up in squares. So groups are measured alone, the guilty ones are
split, and groups move in the order of their squared error per cost until a real trial is good enough.
Then those that the goal does not need are given back.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from amp.tune.clock import Deadline

_log = logging.getLogger(__name__)

Trial = Callable[[frozenset[int]], float]
"""The score with just these candidates rounded."""

_BROKEN = 1e6  # stands for an infinite score, so that sums stay comparable
_NEGLIGIBLE = 1e-3
_CHEAP = 5e-3  # of the cost of moving everything, which is about 1
_WORTH_SPLITTING = 0.1  # of the squared goal, for a group that is to stay in 16 bits
_CONFIRMATIONS = 3  # trials that are kept for the real result


class Budget:
    """Trials, and the time for them."""

    def __init__(
        self, limit: int, deadline: Deadline, on_trial: Callable[[int, int], None] = lambda used, limit: None
    ) -> None:
        self.limit, self.used, self._on_trial = limit, 0, on_trial
        self._deadline, self._halfway = deadline, deadline.halfway()

    @property
    def left(self) -> int:
        return 0 if self._deadline.has_passed else self.limit - self.used

    @property
    def is_late(self) -> bool:
        """Whether the time that is left is needed to choose among what is known."""
        return self._halfway.has_passed

    def spend(self) -> None:
        self._on_trial(self.used, self.limit)
        self.used += 1

    def how_to_get_more(self) -> str:
        return "--max-time allows more" if self.is_late else "--max-trials allows more"


@dataclass(frozen=True)
class Group:
    members: tuple[int, ...]
    squared: float
    """The squared score that it adds."""
    cost: float


class Search:
    def __init__(self, count: int, cost: Callable[[Sequence[int]], float], budget: Budget) -> None:
        """`cost` prices moving some of the `count` candidates together."""
        self._cost, self._budget = cost, budget
        self._all = frozenset(range(count))
        self.groups: list[Group] = []
        self.cut_short = True
        """Whether the trials ran out before every guilty group was split."""

    def rank(self, families: Sequence[Sequence[int]], trial: Trial, goal: float) -> None:
        """Split the families into groups of known error, with at most three quarters of the trials."""
        budget = self._budget
        reserve = min(budget.left // 2, max(budget.left // 4, 12))

        def squared(members: Sequence[int]) -> float:
            budget.spend()
            return min(trial(frozenset(members)), _BROKEN) ** 2

        def group(members: Sequence[int], value: float) -> Group:
            return Group(tuple(members), max(value, 0), self._cost(members))

        families = [family for family in families if family]
        if budget.left - reserve <= len(families):
            self.groups = [group(family, 1) for family in families]
            return
        floor = squared(())
        self.groups = [group(family, squared(family) - floor) for family in families]
        total = sum(each.squared for each in self.groups)
        whole = self._next_to_split(total, goal)
        while whole and budget.left - 2 >= reserve and not budget.is_late:
            middle = len(whole.members) // 2
            first = group(whole.members[:middle], squared(whole.members[:middle]) - floor)
            rest = whole.members[middle:]
            # What is left after a small part is known well enough without a trial.
            by_subtraction = first.squared < whole.squared / 2 and len(rest) > 1
            self.groups.remove(whole)
            self.groups += [
                first,
                group(rest, whole.squared - first.squared if by_subtraction else squared(rest) - floor),
            ]
            whole = self._next_to_split(total, goal)
        self.cut_short = whole is not None

    def _next_to_split(self, total: float, goal: float) -> Group | None:
        """A split pays if half of the group may then stay in 16 bits, or if it finds a culprit in one that stays."""
        room, worthwhile = goal**2, []
        for group in reversed(self._order()):
            stays = group.squared <= room
            room -= group.squared if stays else 0
            least = (_WORTH_SPLITTING if stays else _NEGLIGIBLE) * goal**2
            if group.cost < _CHEAP:
                least = total / 10
            if len(group.members) > 1 and group.squared > least:
                worthwhile.append(group)
        # Beyond the goal, more error changes nothing: such a group moves, and only its cost is at stake.
        return max(worthwhile, key=lambda group: min(group.squared, goal**2) * group.cost, default=None)

    def select(self, trial: Trial, goal: float, start: float) -> tuple[list[Group], float]:
        """The groups to move so that the score falls from `start` to `goal`, and the score then."""
        order, budget = self._order(), self._budget
        too_few, enough, reached = 0, len(order), 0.0
        while enough - too_few > 1:
            if budget.left <= _CONFIRMATIONS:
                if enough == len(order):
                    return self.extend(order[:too_few], start, goal), goal
                break
            middle = (too_few + enough) // 2
            score = self._score_without(order[:middle], trial)
            if score <= goal:
                enough, reached = middle, score
            else:
                too_few, start = middle, score
        return self._give_back(order[:enough], reached, trial, goal)

    def _give_back(self, moved: list[Group], reached: float, trial: Trial, goal: float) -> tuple[list[Group], float]:
        """The last group in may make earlier ones needless. They are tried in batches, the least useful first."""
        batches = [moved[::-1]]
        while batches and self._budget.left > _CONFIRMATIONS:
            batch = batches.pop()
            squared, cost = sum(group.squared for group in batch), sum(group.cost for group in batch)
            # Cheap ones that add error stay: among many trials, some would pass by the luck of the samples.
            if cost < 2 * _CHEAP and squared > _NEGLIGIBLE * goal**2:
                continue
            others = [group for group in moved if group not in batch]
            is_hopeful = reached**2 + squared <= 2 * goal**2
            score = self._score_without(others, trial) if others and is_hopeful else math.inf
            if score <= goal:
                moved, reached = others, score
            elif len(batch) > 1:
                batches += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
        return moved, reached

    def _score_without(self, moved: Sequence[Group], trial: Trial) -> float:
        self._budget.spend()
        score = trial(self._all.difference(*(group.members for group in moved)))
        _log.debug(
            "tuner: moving %d groups, at a cost of %.3f, scores %.3g",
            len(moved),
            sum(group.cost for group in moved),
            score,
        )
        return score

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

    def expected(self, moved: Sequence[Group]) -> float:
        """The score from the errors of the other groups. A single trial may be lucky, as they partly cancel."""
        return math.sqrt(sum(group.squared for group in self.groups if group not in moved))

    def by_guilt(self) -> list[int]:
        """The candidates, in the order in which they should move."""
        return [member for group in self._order() for member in group.members]

    def _order(self) -> list[Group]:
        return sorted(self.groups, key=lambda group: (-group.squared / group.cost, group.cost, group.members))
