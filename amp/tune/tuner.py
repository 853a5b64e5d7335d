"""The tuner: gives matmuls fp32 sums, and then moves the cheapest nodes to fp32, until the result is right."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from amp.plan.plan import Plan
from amp.plan.planner import Planner
from amp.plan.reasons import Rule, Why
from amp.tune.candidates import Candidate, Candidates
from amp.tune.search import Budget, Group, Search
from amp.tune.sums import lengths_of_sums, longest_sums, sums_in_fp16
from amp.tune.switches import make_switchable
from amp.tune.trials import Attempt, Focus, Trials, open_trials
from amp.verification.reference import Reference

MARGIN = 0.8
"""The share of the tolerance that the samples may use up; the rest is for inputs that they did not show."""

COMFORT, COMFORT_ALLOWANCE = 0.4, 0.1
"""With other samples, or weights that were trained a little further, the worst error may well be twice as large.

So once it has to move nodes, the tuner goes on to this share, and spends up to this cost on it.
"""

_TRUST_IN_DRAWS = 0.5
"""The twin draws the error of fp16 sums at random, and a real run may give twice that. So the shares are halved."""

_DEAREST_HEADROOM = 0.5  # of the cost of moving everything, for a plan that would pass without
_TRIALS_TO_SELECT = 12
_SHARES_OF_MATMULS = (0, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 7 / 8)  # that the simple plans move, beside all other nodes

Planning = Callable[[Mapping[str, Why]], Plan]


class Tuner:
    def __init__(
        self, planner: Planner, reference: Reference, attempt: Callable[[Plan], Attempt], budget: Budget
    ) -> None:
        """`attempt` converts by a plan and verifies the real result."""
        self._planner, self._sites, self._reference = planner, planner.sites, reference
        self._attempt, self.budget, self._candidates = attempt, budget, Candidates(planner)
        self._best: Attempt | None = None
        self.problem: str | None = None
        """Why tuning did not help, if the result is still out of tolerance."""

    def status(self) -> str:
        """For a log, from any thread."""
        trial, best = f"trial {self.budget.used} of {self.budget.limit}", self._best
        if best is None:
            return trial
        error = max((check.error for check in best.outcome.verification.outputs), default=float("inf"))
        return f"{trial}; the best error so far is {error:.2g}, and uses {best.outcome.score:.0%} of what is allowed"

    def tune_sums(self, first: Attempt) -> Attempt:
        """Give fp32 sums to the matmuls that need them; to all, if nodes must move to fp32 even then."""
        arithmetic, goal = self._reference.harness.target.arithmetic, MARGIN * self._trust(first.plan)
        if not (arithmetic.fp32_sums and arithmetic.sums_in_16_bits(first.plan.fmt)) or first.outcome.score <= goal:
            return first
        lengths = lengths_of_sums(self._sites, self._planner.costs, first.plan)
        if not lengths or not self.budget.left:
            return first
        self._note(first)
        best = self._tried(replace(first.plan, fp32_sums=frozenset(lengths)))
        if best.outcome.score < goal and self.budget.left:
            fewer = longest_sums(lengths, first.outcome.score, best.outcome.score, goal)
            if fewer != best.plan.fp32_sums:
                tried = self._tried(replace(first.plan, fp32_sums=fewer))
                best = tried if tried.outcome.score <= goal else best
        return best

    def tune_nodes(self, first: Attempt) -> Attempt:
        def plan_for(pins: Mapping[str, Why]) -> Plan:
            pinned = {**self._candidates.with_moves_between(first.plan, pins), **first.plan.pinned_by(Rule.REPAIR)}
            return self._planner.plan(pinned, fp32_sums=first.plan.fp32_sums)

        return self._tune(first, self._candidates.among(first.plan), plan_for)

    def tune_weights(self, first: Attempt) -> Attempt:
        """Give fp32 weights back to those fp32 nodes that 16-bit storage harms most."""
        readers = {site.key for name in first.plan.stored_weights for site in self._sites.readers[name]}
        candidates = [(key,) for key in self._sites.all if key in readers and key not in first.plan.low]
        return self._tune(first, candidates, lambda pins: with_stored_weights(self._planner, first.plan, but=pins))

    def _tune(self, first: Attempt, candidates: Sequence[Candidate], plan_for: Planning) -> Attempt:
        trust, start = self._trust(first.plan), first.outcome.score
        luck = start / first.outcome.at_worst if start < first.outcome.at_worst < math.inf else 1.0
        margin, hoped = MARGIN * trust, min(trust, luck)
        if start <= MARGIN * hoped:
            return first
        if not candidates or not self.budget.left:
            self.problem = self._out_of_trials() if candidates else None
            return first
        self._note(first)
        reference, count, work = self._reference, len(self._reference.samples), self._candidates.total_work

        def cost(members: Sequence[int]) -> float:
            return self._candidates.cost([key for member in members for key in candidates[member]])

        search = Search(len(candidates), cost, self.budget)

        def plan_moving(groups: Sequence[Group]) -> Plan:
            return plan_for(_reasons(groups, search.groups, candidates))

        def leaves_nothing(groups: Sequence[Group]) -> bool:
            return self._nothing_left(first.plan, plan_moving(groups))

        def selection(trials: Trials) -> list[Group]:
            """For the strictest goal that leaves something to gain. Empty if the first attempt meets that one."""
            for goal in dict.fromkeys((MARGIN * hoped, margin, 1)):
                if start <= goal:
                    return []
                moved, reached = search.select(trials.full, goal, start)
                is_too_dear = goal < margin and sum(group.cost for group in moved) > _DEAREST_HEADROOM
                if not (is_too_dear or leaves_nothing(moved)):
                    break
            safer = search.extend(moved, max(reached, search.expected(moved)), COMFORT * hoped, COMFORT_ALLOWANCE)
            return moved if leaves_nothing(safer) else safer

        switched = {key for keys in candidates for key in keys}
        always = [key for key in self._candidates.rounding(first.plan) if key not in switched]
        switchable = make_switchable(self._sites, first.plan, candidates, always, reference.harness.arithmetic)
        focus = Focus().widened(first.outcome, count)
        with open_trials(switchable, first.plan, reference, focus, work) as trials:
            search.rank(self._families(candidates), trials.quick, MARGIN * hoped)
            moved = selection(trials)

        best, emptied = first, None
        while moved:
            tried = self._tried(plan_moving(moved))
            if self._nothing_left(first.plan, tried.plan):
                emptied = tried
                break
            best = min(best, tried, key=lambda attempt: attempt.outcome.score)
            if tried.outcome.score <= (1 + MARGIN) / 2 * trust or not self.budget.left:
                break
            # If what failed was not tried, choose again with it. A prediction moves far more than is needed.
            wider = focus.widened(tried.outcome, count, above=margin)
            if wider != focus and self.budget.left > _TRIALS_TO_SELECT:
                focus = wider
                with open_trials(switchable, first.plan, reference, focus, work) as trials:
                    moved = selection(trials)
            else:
                more = search.extend(moved, tried.outcome.score, margin)
                moved = [] if more == moved else more
        if best.outcome.score > 1 and not (emptied and emptied.outcome.score > 1):
            best = self._simple_plan(first, [candidates[index] for index in search.by_guilt()], plan_for) or best
        self.problem = self._why_empty(emptied, search.cut_short) if emptied else self._out_of_trials()
        return best

    def _simple_plan(self, first: Attempt, by_guilt: Sequence[Candidate], plan_for: Planning) -> Attempt | None:
        """The first that passes of these: only matmuls in 16 bits, and then fewer and fewer of them.

        The search takes errors to add up, which those of a discrete result, such as a detection, do not.
        """
        matmuls = [keys for keys in by_guilt if self._candidates.has_matmul(keys)]
        others = [keys for keys in by_guilt if not self._candidates.has_matmul(keys)]
        why = Why(Rule.TUNER, "the search found no cheaper plan that meets the tolerance")
        for count in sorted({round(share * len(matmuls)) for share in _SHARES_OF_MATMULS}):
            plan = plan_for({key: why for keys in (*others, *matmuls[:count]) for key in keys})
            if not self.budget.left or self._nothing_left(first.plan, plan):
                break
            tried = self._tried(plan)
            if tried.outcome.score <= 1:
                return tried
        return None

    def _tried(self, plan: Plan) -> Attempt:
        if self.budget.used < self.budget.limit:
            self.budget.spend()
        return self._note(self._attempt(plan))

    def _note(self, attempt: Attempt) -> Attempt:
        if self._best is None or attempt.outcome.score < self._best.outcome.score:
            self._best = attempt
        return attempt

    def _trust(self, plan: Plan) -> float:
        """Once every matmul accumulates in fp32, what the twin still draws is a precaution, and needs none."""
        harness = self._reference.harness
        is_drawn = harness.target.arithmetic.sums_in_16_bits(plan.fmt) and not harness.on_provider
        has_only_fp32_sums = plan.fp32_sums and not sums_in_fp16(self._sites, plan)
        return _TRUST_IN_DRAWS if is_drawn and not has_only_fp32_sums else 1.0

    def _families(self, candidates: Sequence[Candidate]) -> list[list[int]]:
        """The matmuls, which are dear to move, and all the rest."""
        is_matmul = [self._candidates.has_matmul(keys) for keys in candidates]
        return [[index for index, flag in enumerate(is_matmul) if flag == kind] for kind in (True, False)]

    def _out_of_trials(self) -> str:
        more = f"; {self.budget.how_to_get_more()}" if not self.budget.left or self.budget.is_late else ""
        return f"the tuner did not meet the tolerance in {self.budget.used} trials{more}"

    def _why_empty(self, tried: Attempt, cut_short: bool) -> str:
        if tried.outcome.score > 1:
            return "the tolerance cannot be met, even with every matmul that the tuner may move in fp32"
        caveat = f", as far as {self.budget.used} trials show; {self.budget.how_to_get_more()}" * cut_short
        return f"the tolerance is met only with nothing left in 16 bits (no MatMul, Conv or the like){caveat}"

    def _nothing_left(self, first: Plan, plan: Plan) -> bool:
        if self._candidates.has_matmul(first.low):
            return not self._candidates.has_matmul(plan.low)
        return not (self._candidates.rounding(plan) or plan.stored_weights)


def with_stored_weights(planner: Planner, plan: Plan, but: Collection[str] = ()) -> Plan:
    """The same plan, with the weights of its fp32 nodes in 16 bits, but for those of these nodes."""
    return replace(plan, stored_weights=planner.storable(plan.fp32, but))


def _reasons(moved: Sequence[Group], groups: Sequence[Group], candidates: Sequence[Candidate]) -> dict[str, Why]:
    total = sum(group.squared for group in groups) or 1.0
    pins = {}
    for group in moved:
        keys = [key for member in group.members for key in candidates[member]]
        share = f"{group.squared / total:.0%}" if group.squared >= 0.01 * total else "under 1%"
        company = f"with {len(keys) - 1} nodes near it, " if len(keys) > 1 else ""
        pins.update(dict.fromkeys(keys, Why(Rule.TUNER, f"{company}adds {share} of the error")))
    return pins
