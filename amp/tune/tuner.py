"""The tuner: moves the cheapest nodes to fp32 until the result is within tolerance."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from amp.graph.ops import DOT_PRODUCTS, LOOKUPS, MOVES, SHAPE_READERS
from amp.graph.sites import Site
from amp.graph.view import Step, View
from amp.plan.plan import Plan
from amp.plan.planner import Planner
from amp.plan.reasons import Rule, Why
from amp.tune.search import Budget, Group, Search
from amp.tune.switches import make_switchable
from amp.tune.trials import Attempt, Focus, Trials, open_trials
from amp.verification.reference import Reference

MARGIN = 0.8
"""The share of the tolerance that the samples may use up; the rest is for inputs that they did not show."""

COMFORT, COMFORT_ALLOWANCE = 0.4, 0.03
"""A few samples understate the worst case, so the tuner goes on to this share while that costs little."""

_TRUST_IN_DRAWS = 0.5
"""The twin draws the error of fp16 sums at random, and a real run may give twice that. So the shares are halved."""

_TRAFFIC_WEIGHT = 0.15  # what doubling a run's bytes and launches costs, beside all its multiply-adds
_TRIALS_TO_SELECT = 12


class Tuner:
    def __init__(
        self, planner: Planner, reference: Reference, attempt: Callable[[Plan], Attempt], max_trials: int
    ) -> None:
        """`attempt` converts by a plan and verifies the real result."""
        self._planner, self._sites, self._reference, self._attempt = (
            planner,
            planner.sites,
            reference,
            attempt,
        )
        self.budget = Budget(max_trials, lambda used, limit: reference.bench.progress("tuning", used, limit))
        self._total_work = sum(planner.costs.work(node) for node in self._sites.view.nodes) or 1
        self._total_traffic = (
            sum(planner.costs.fp32_extra(site) + planner.costs.launch for site in self._sites.all.values()) or 1
        )
        bench = reference.bench
        is_drawn = bench.target.arithmetic.sums_in_16_bits(planner.facts.fmt) and not bench.on_provider
        self._trust = _TRUST_IN_DRAWS if is_drawn else 1.0
        self.tuned: dict[str, Why] = {}
        self.problem: str | None = None
        """Why tuning did not help, if the result is still out of tolerance."""

    def tune_nodes(self, first: Attempt) -> Attempt:
        units = {key: unit for unit in self._planner.units for key in unit}
        free = [key for key in self._rounding(first.plan) if key not in first.plan.forced]
        candidates = list(
            dict.fromkeys(tuple(k for k in units.get(key, [key]) if k not in first.plan.forced) for key in free)
        )

        def plan_for(pins: Mapping[str, Why]) -> Plan:
            return self._planner.plan(self._with_moves_between(first.plan, pins))

        best = self._tune(first, candidates, plan_for)
        self.tuned = {key: why for key, why in best.plan.fp32.items() if why.rule is Rule.TUNER}
        return best

    def tune_weights(self, first: Attempt) -> Attempt:
        """Give fp32 weights back to those fp32 nodes that 16-bit storage harms most."""
        readers = {site.key for name in first.plan.stored_weights for site in self._sites.readers[name]}
        candidates = [(key,) for key in self._sites.all if key in readers and key not in first.plan.low]
        return self._tune(first, candidates, lambda pins: self._planner.plan(self.tuned, exact_weights=pins))

    def _tune(
        self,
        first: Attempt,
        candidates: Sequence[tuple[str, ...]],
        plan_for: Callable[[Mapping[str, Why]], Plan],
    ) -> Attempt:
        margin = MARGIN * self._trust
        if first.outcome.score <= margin:
            return first
        if not candidates or not self.budget.left:
            self.problem = self._out_of_trials() if candidates else None
            return first
        reference, count = self._reference, len(self._reference.samples)

        def cost(members: Sequence[int]) -> float:
            return self._cost([key for member in members for key in candidates[member]])

        search = Search(len(candidates), cost, self.budget)

        def plan_moving(groups: Sequence[Group]) -> Plan:
            return plan_for(_reasons(groups, search.groups, candidates))

        def leaves_nothing(groups: Sequence[Group]) -> bool:
            return self._nothing_left(first.plan, plan_moving(groups))

        def selection(trials: Trials) -> list[Group]:
            """Empty if the first attempt, which passes without a margin, is better than nothing in 16 bits."""
            moved, reached = search.select(trials.full, margin, first.outcome.score)
            if leaves_nothing(moved):
                if first.outcome.score <= 1:
                    return []
                moved, reached = search.select(trials.full, 1, first.outcome.score)  # no margin, then
            safer = search.extend(moved, reached, COMFORT * self._trust, COMFORT_ALLOWANCE)
            return moved if leaves_nothing(safer) else safer

        switched = {key for keys in candidates for key in keys}
        always = [key for key in self._rounding(first.plan) if key not in switched]
        switchable = make_switchable(self._sites, first.plan, candidates, always, reference.bench.target.arithmetic)
        focus = Focus().widened(first.outcome, count)
        with open_trials(switchable, first.plan, reference, focus, self._total_work) as trials:
            search.rank(self._families(candidates), trials.quick, margin)
            moved = selection(trials)

        best = first
        while moved:
            plan = plan_moving(moved)
            if self.budget.left:
                self.budget.spend()
            tried = self._attempt(plan)
            if self._nothing_left(first.plan, plan):
                self.problem = self._why_empty(tried, search.cut_short)
                return best
            best = min(best, tried, key=lambda attempt: attempt.outcome.score)
            if tried.outcome.score <= (1 + MARGIN) / 2 * self._trust or not self.budget.left:
                break
            # If what failed was not tried, choose again with it. A prediction moves far more than is needed.
            wider = focus.widened(tried.outcome, count, above=margin)
            if wider != focus and self.budget.left > _TRIALS_TO_SELECT:
                focus = wider
                with open_trials(switchable, first.plan, reference, focus, self._total_work) as trials:
                    moved = selection(trials)
            else:
                more = search.extend(moved, tried.outcome.score, margin)
                moved = [] if more == moved else more
        self.problem = self._out_of_trials()
        return best

    def _families(self, candidates: Sequence[tuple[str, ...]]) -> list[list[int]]:
        """The products, which are dear to move, and all the rest."""
        is_product = [any(self._sites.all[key].node.op in DOT_PRODUCTS for key in keys) for keys in candidates]
        return [[index for index, flag in enumerate(is_product) if flag == kind] for kind in (True, False)]

    def _out_of_trials(self) -> str:
        more = "" if self.budget.left else "; --max-trials allows more"
        return f"the tuner did not meet the tolerance in {self.budget.used} trials{more}"

    def _why_empty(self, tried: Attempt, cut_short: bool) -> str:
        if tried.outcome.score > 1:
            return "the tolerance cannot be met, even with every product that the tuner may move in fp32"
        doubt = f", as far as {self.budget.used} trials show; --max-trials allows more" * cut_short
        return f"the tolerance is met only with nothing left in 16 bits (no MatMul, Conv or the like){doubt}"

    def _nothing_left(self, first: Plan, plan: Plan) -> bool:
        def products(low: Iterable[str]) -> bool:
            return any(self._sites.all[key].node.op in DOT_PRODUCTS for key in low)

        if products(first.low):
            return not products(plan.low)
        return not (self._rounding(plan) or plan.stored_weights)

    def _rounding(self, plan: Plan) -> list[str]:
        """The low sites that round anything themselves, in graph order."""
        return [key for key, site in self._sites.all.items() if key in plan.low and rounds(self._sites.view, site)]

    def _cost(self, keys: Iterable[str]) -> float:
        """The share of the multiply-adds, and of the bytes and kernel launches that fp32 and its Casts add."""
        costs = self._planner.costs
        sites = [self._sites.all[key] for key in keys]
        work, traffic = sum(costs.work(site.node) for site in sites), sum(map(costs.fp32_extra, sites))
        return work / self._total_work + _TRAFFIC_WEIGHT * (traffic + costs.fence(sites)) / self._total_traffic + 1e-9

    def _with_moves_between(self, plan: Plan, pins: Mapping[str, Why]) -> dict[str, Why]:
        """A 16-bit Reshape between two fp32 nodes would round what the trial did not."""
        sites, view = self._sites, self._sites.view
        passing = {key for key in plan.low if not rounds(view, sites.all[key])}

        def exact(name: str, reached: Collection[str]) -> bool:
            writer = sites.writer.get(name)
            return writer is None or writer.key not in plan.low or writer.key in pins or writer.key in reached

        from_exact: set[str] = set()
        for key, site in sites.all.items():
            if key in passing and any(exact(name, from_exact) for name in site.reads if name not in view.constants):
                from_exact.add(key)

        def from_exact_value(step: Step) -> bool:
            writer = sites.writer.get(step.source)
            return writer is not None and writer.key in from_exact and step.source in sites.writer[step.result].reads

        pinned_results = {name for key in pins for name in sites.all[key].writes}
        between = view.upstream(pinned_results, lambda step: step.result in sites.writer and from_exact_value(step))
        why = Why(Rule.TUNER, "passes a value between nodes that need fp32")
        return {**{sites.writer[name].key: why for name in between}, **pins}


def rounds(view: View, site: Site) -> bool:
    """Whether the site computes, or narrows a table of weights, as opposed to moving 16-bit data."""
    op = site.node.op
    if op in LOOKUPS and site.node.inputs[0] in view.constants:
        return True
    return (
        op not in MOVES
        and op not in SHAPE_READERS
        and not any(view.types[n].container for n in (*site.reads, *site.writes))
    )


def _reasons(moved: Sequence[Group], groups: Sequence[Group], candidates: Sequence[tuple[str, ...]]) -> dict[str, Why]:
    total = sum(group.squared for group in groups) or 1.0
    pins = {}
    for group in moved:
        keys = [key for member in group.members for key in candidates[member]]
        share = f"{group.squared / total:.0%}" if group.squared >= 0.01 * total else "under 1%"
        company = f"with {len(keys) - 1} nodes near it, " if len(keys) > 1 else ""
        pins.update(dict.fromkeys(keys, Why(Rule.TUNER, f"{company}adds {share} of the error")))
    return pins
