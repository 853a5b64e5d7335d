"""Finding the few nodes that cause a fault, when all that can be asked is whether the fault is still there.

It starts with every suspect in fp32, and gives them back to 16 bits by halves. So whenever it stops, what it
still holds has been seen to cure the fault, even one that comes and goes with the places of the Casts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from amp.tune.search import Budget


class Suspect(NamedTuple):
    sites: tuple[str, ...]
    """They move together."""
    family: str
    """Such as the op type. A fault mostly lies in one family, so families are told apart first."""
    cost: float
    """Of keeping it in fp32."""


Group = list[Suspect]


def find_culprits(suspects: Sequence[Suspect], cures: Callable[[set[str]], bool], budget: Budget) -> list[Group] | None:
    """The groups to keep in fp32, or None if even keeping all is no cure.

    Each group is a single culprit, unless the budget ran out before it was narrowed down.
    """
    held = _sites(suspects)
    budget.spend()
    if not suspects or not cures(held):
        return None

    def released(group: Group) -> bool:
        if not budget.left:
            return False
        budget.spend()
        if not cures(held - _sites(group)):
            return False
        held.difference_update(_sites(group))
        return True

    guilty = [list(suspects)]
    while budget.left:
        divisible = [group for group in guilty if len(group) > 1]
        if not divisible:
            break
        group = max(divisible, key=_cost)
        guilty.remove(group)
        dearer, cheaper = sorted(_halves(group), key=_cost, reverse=True)
        if released(dearer):
            guilty.append(cheaper)
        elif released(cheaper):
            guilty.append(dearer)
        else:
            guilty += [dearer, cheaper]
    return guilty


def _halves(group: Group) -> tuple[Group, Group]:
    costs: Counter[str] = Counter()
    for suspect in group:
        costs.update({suspect.family: suspect.cost})
    if len(costs) == 1:
        return group[: len(group) // 2], group[len(group) // 2 :]
    dearer = {family for family, _ in costs.most_common(len(costs) // 2)}
    return [s for s in group if s.family in dearer], [s for s in group if s.family not in dearer]


def _sites(group: Sequence[Suspect]) -> set[str]:
    return {site for suspect in group for site in suspect.sites}


def _cost(group: Group) -> float:
    return sum(suspect.cost for suspect in group)
