"""Giving each large weight of a conversion 4, 8 or 16 bits.

1. Round every weight to each of its formats, with the samples.
2. Try the fewest bits for all. If that is within tolerance and no size is asked for, it is the smallest model.
3. Measure each weight's effect on the outputs, which orders the ways to spend more bytes.
4. Spend all that --max-size allows, or else as few as the tolerance needs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from amp.choices import Level, Origin
from amp.graph.view import View
from amp.graph.work.costs import Costs
from amp.model.blobs import Scratch
from amp.model.save import most_bytes
from amp.pipeline.references import References
from amp.pipeline.request import Request
from amp.pipeline.stages.conversion import Conversion, rewritten
from amp.plan.planner import Planner
from amp.plan.weights import Weight, find_weights
from amp.policy.weight_formats import Storage
from amp.quantise.effects import measure_effects
from amp.quantise.ladder import FLOAT_BITS, Choice, Ladder, Option, size_of
from amp.quantise.moments import measure, most_used_rows
from amp.quantise.rounding import Feedback, round_matrix
from amp.rewrite.quantised import Rounded
from amp.runtime.noise import with_fixed_draws
from amp.runtime.runner import emulated
from amp.verification.findings import SizeTrial
from amp.verification.reference import Reference
from amp.verification.runs import Runs

_MARGIN = 0.7  # of the tolerance; the rest is for inputs that neither the rounding nor the search has seen


def quantised(conversion: Conversion, original: View, references: References, request: Request) -> Conversion:
    """A replay keeps its plan's bits, and only rounds anew."""
    plan, planner = replace(conversion.plan, fewest_bits=request.bits), Planner(conversion.facts)
    conversion = replace(conversion, plan=plan)
    assert request.bits is not None
    weights = find_weights(planner, plan, request.bits)
    if request.saved:
        weights = [_as_planned(weight, plan.bits) for weight in weights]
    weights = [weight for weight in weights if weight.formats]
    if not weights:
        note = f"--bits found no weight that is large enough, and that {request.target.name} has a format for"
        return replace(conversion, plan=replace(plan, bits={}), notes=(*conversion.notes, note))
    roundings, notes = _rounded(conversion, weights, references)
    search = _Search(conversion, planner, roundings, None if request.saved else references.for_tuning)
    choice, problem = search.fewest, None
    if not request.saved:
        choice, problem = search.best(original.model.size(), request)
    result = search.rewritten(choice)
    return replace(
        conversion,
        plan=result.plan,
        view=result.view,
        outcome=None,
        problem=problem or (conversion.problem if conversion.unrepaired else None),
        notes=(*conversion.notes, *notes),
        size_trials=tuple(sorted(search.trials, key=lambda trial: trial.size)),
    )


def _as_planned(weight: Weight, bits: Mapping[str, int]) -> Weight:
    """With the planned format alone, or where the target lacks that, with the next larger one."""
    planned = max(bits.get(name, 0) for name in weight.copies) or FLOAT_BITS
    return replace(weight, formats=tuple(each for each in weight.formats if each.bits >= planned)[:1])


def _rounded(
    conversion: Conversion, weights: list[Weight], references: References
) -> tuple[dict[Weight, list[Rounded]], list[str]]:
    view, plan, harness, scratch = conversion.facts.view, conversion.plan, references.harness, Scratch()
    roundings, starved, done = {weight: list[Rounded]() for weight in weights}, list[tuple[int, int]](), 0
    most_used = most_used_rows(view, weights, references.for_rounding, harness)
    for group, moments in measure(view, weights, references.for_rounding, harness):
        feedback = Feedback.of(moments) if moments else None
        if moments and moments.vectors < len(moments.gram):
            starved += [(len(moments.gram), moments.vectors)] * len(group)
        for weight in group:
            harness.progress("rounding the weights", done, len(weights))
            matrix, done = weight.matrix(view), done + 1
            for stored in weight.formats:
                fmt = None if plan.level is Level.WEIGHTS or stored.storage is Storage.CAST else plan.fmt
                codes, scales, loss = round_matrix(matrix, stored, fmt, feedback)
                kept = scratch.keep(codes.tobytes()), scratch.keep(scales.tobytes())
                rounded = Rounded(weight, stored, *kept, loss)
                if rows := list(most_used.get(weight, [])):
                    lost = matrix[rows] - rounded.values()[rows]
                    rounded = replace(rounded, exact_rows=dict(zip(map(int, rows), lost, strict=True)))
                roundings[weight].append(rounded)
    if not references.for_rounding:
        return roundings, ["without samples, each weight was rounded to its nearest value, which loses more"]
    if starved:
        inputs, vectors = max(starved, key=lambda pair: pair[0] / pair[1])
        return roundings, [
            f"the samples are too few to round {len(starved)} weights well: a layer with {inputs} inputs saw only "
            f"{vectors} vectors; more samples would lower the error"
        ]
    return roundings, []


class _Search:
    def __init__(
        self, floats: Conversion, planner: Planner, roundings: dict[Weight, list[Rounded]], reference: Reference | None
    ) -> None:
        """`floats` is the conversion with no weight quantised."""
        self._floats, self._planner, self._roundings, self._reference = floats, planner, roundings, reference
        self.fewest = Ladder(self._options(dict.fromkeys(roundings, 1.0))).at(0)
        self.trials: list[SizeTrial] = []

    def best(self, original_size: int, request: Request) -> tuple[Choice, str | None]:
        """With a sentence, if the size and the tolerance cannot both be met."""
        limit, tunes = request.settings.gates.most_bytes(original_size), request.settings.converting.tune
        if not tunes or (limit is None and self._reference is None):
            return self.fewest, None
        if limit is None:
            score = self._score(self.fewest)
            if score <= _MARGIN or request.deadline.has_passed:
                return self.fewest, None
            ladder = self._ladder(request)
            return ladder.at(self._rung_within_tolerance(ladder, (ladder.at(0), score), request)), None

        ladder = self._ladder(request)
        choice = self._within(ladder, limit)
        score = self._score(choice) if self._reference else 0.0
        size = self._size(choice)
        if score <= 1 and size <= limit:
            return choice, None
        if score > 1:
            enough = ladder.at(self._rung_within_tolerance(ladder, (choice, score), request))
            size = max(self._size(enough), size_of(enough) + self._overhead)
        needs = "the tolerance needs" if score > 1 else f"with --bits {request.bits}, the smallest model has"
        share = math.ceil(1000 * size / original_size) / 1000
        return choice, f"{needs} a size of {share:g} ({size / 1e6:.3g} MB), which is more than --max-size allows"

    def rewritten(self, choice: Choice) -> Conversion:
        chosen = [
            rounded
            for weight, option in choice.items()
            for rounded in self._roundings[weight]
            if rounded.format.bits == option.bits
        ]
        bits = {name: rounded.format.bits for rounded in chosen for name in rounded.weight.copies}
        plan = replace(self._floats.plan, bits=bits, stored_weights=self._floats.plan.stored_weights - bits.keys())
        return rewritten(self._floats.facts, plan, rounded=chosen)

    def _ladder(self, request: Request) -> Ladder:
        """Without samples, every weight is taken to matter alike."""
        effects, facts, reference = dict.fromkeys(self._roundings, 1.0), self._floats.facts, self._reference
        if reference and reference.samples.origin is not Origin.MADE_UP:
            outcome = self._floats.outcome
            costs = Costs(self._floats.view, outcome.measures) if outcome else self._planner.costs
            work = max(1, sum(map(costs.work, (self._floats.view if outcome else facts.view).nodes)))
            fewest = [own[0] for own in self._roundings.values()]
            effects = measure_effects(facts.view, fewest, reference, work, request.settings.converting.max_trials)
        return Ladder(self._options(effects))

    def _options(self, effects: Mapping[Weight, float]) -> dict[Weight, list[Option]]:
        plan, sites, options = self._floats.plan, self._planner.sites, {}
        for weight, roundings in self._roundings.items():
            readers = [(name, site.key) for name in weight.copies for site in sites.readers[name]]
            wide = {name for name, key in readers if key not in plan.low and name not in plan.stored_weights}
            elements, is_low = weight.rows * weight.columns, all(key in plan.low for _, key in readers)
            own = []
            for rounded in roundings:
                has_low_scales = is_low and rounded.format.storage is not Storage.CAST
                size = elements * rounded.format.bits // 8 + len(rounded.stored_scales) // (1 + has_low_scales)
                if rounded.exact_rows:
                    size += 4 * weight.rows + (2 if is_low else 4) * weight.columns * (len(rounded.exact_rows) + 1)
                own.append(Option(rounded.format.bits, size, rounded.loss * effects[weight]))
            options[weight] = [*own, Option(FLOAT_BITS, 2 * elements * (len(weight.copies) + len(wide)), 0.0)]
        return options

    @cached_property
    def _overhead(self) -> int:
        """The bytes of the graph, and of the weights that have no choice."""
        return self._size(self.fewest) - size_of(self.fewest)

    def _within(self, ladder: Ladder, limit: float) -> Choice:
        """The options' sizes are estimates, so the real size has the last word."""
        room = limit - self._overhead
        while True:
            choice = ladder.within(room)
            excess = self._size(choice) - limit
            if excess <= 0 or size_of(choice) <= size_of(self.fewest):
                return choice
            room = size_of(choice) - excess

    def _rung_within_tolerance(self, ladder: Ladder, failed: tuple[Choice, float], request: Request) -> int:
        """Quantising may always add a little to what the 16-bit arithmetic has used up."""
        used = self._floats.outcome.score if self._floats.outcome else 0.0
        goal = (1 + min(used, 1)) / 2 if used > _MARGIN else _MARGIN

        def score_at(rung: int) -> float:
            return math.inf if request.deadline.has_passed else self._score(ladder.at(rung))

        return ladder.lowest_rung(score_at, failed, goal)

    def _size(self, choice: Choice) -> int:
        return most_bytes(self.rewritten(choice).view.model)

    def _score(self, choice: Choice) -> float:
        """Of the real file, unless only the twin rounds as the target does."""
        assert self._reference is not None
        result, harness = self.rewritten(choice), self._reference.harness
        rounds_activations = any(each.accuracy_level for weight in choice for each in weight.formats)
        if result.plan.level is Level.WEIGHTS or rounds_activations or harness.on_provider:
            model, runtime = with_fixed_draws(result.view), harness.runtime
        else:
            model, runtime = emulated(result.view, harness.arithmetic), harness.cpu
        run = Runs(self._reference, result.plan.fmt, None, "trying a size").of_model(model, runtime)
        worst = max((check.error for check in run.checks), default=math.inf)
        self.trials.append(SizeTrial(result.view.model.size(), worst, run.score))
        return run.score
