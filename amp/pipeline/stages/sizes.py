"""For which sizes of the inputs a verdict holds, in a model whose sums grow with a dynamic axis."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from amp.graph.shapes.growth import Growth, Shapes
from amp.graph.view import View
from amp.graph.work.costs import Measures
from amp.measure.calibrate import calibrate, longest_axes
from amp.model.formats import LOW_TYPES, Format
from amp.pipeline.stages.conversion import Conversion
from amp.plan.reasons import limit, number
from amp.verification.reference import Reference
from amp.verification.verifier import Outcome


def sized_conversion(outcome: Outcome, conversion: Conversion) -> Outcome:
    """The hazards have kept what grows in range, unless the user overruled them."""
    facts, plan = conversion.facts, conversion.plan
    low = set(plan.low_io)
    for key in plan.forced - plan.rescales.keys():
        low.update(name for _, name in facts.sites.all[key].tensors())
    outgrown = _outgrown(facts.growth, facts.measures, dict.fromkeys(sorted(low), plan.fmt))
    if outgrown and not facts.max_shapes:
        return _with_blind_spot(outcome, f"the verdict holds for the samples' sizes alone: {outgrown}")
    return _judged(outcome, facts.growth, outgrown)


def sized_verification(outcome: Outcome, converted: View, reference: Reference, max_shapes: Shapes) -> Outcome:
    """Measuring the ranges takes another run, which is made only if the user states a size."""
    if outcome.verification.faults:
        return outcome
    if not max_shapes:
        growth = Growth(converted, replace(outcome.measures, input_shapes=longest_axes(reference.samples)), {})
        if not growth.axes:
            return outcome
        axes = " and ".join(map(growth.spelt, sorted(growth.axes)))
        grows = f"values grow with {axes}; --max-shape checks a larger input"
        return _with_blind_spot(outcome, f"the verdict holds for the samples' sizes alone, as {grows}")
    harness = reference.harness
    measures = calibrate(
        converted, reference.samples, harness.cpu, harness.progress, inside=harness.target.arithmetic.inside
    )
    growth = Growth(converted, measures, max_shapes)
    low = {name: LOW_TYPES[kind.elem] for name, kind in converted.types.items() if kind.elem in LOW_TYPES}
    return _judged(outcome, growth, _outgrown(growth, measures, low))


def _outgrown(growth: Growth, measures: Measures, low: Mapping[str, Format]) -> str | None:
    """A sentence about the first of these 16-bit tensors that longer inputs take out of range."""
    for name, fmt in low.items():
        largest = measures.ranges[name].largest if name in measures.ranges else 0.0
        inner = measures.inside.get(name, 0.0) * growth.factor_inside(name)
        for what, reach in ((repr(name), largest * growth.factor(name)), (f"the sum behind {name!r}", inner)):
            if reach > fmt.largest:
                return f"with {_lengths(growth)}, {what} may reach {number(reach)}, {limit(fmt)}"
    return None


def _judged(outcome: Outcome, growth: Growth, outgrown: str | None) -> Outcome:
    found = outcome.verification
    if not growth.axes:
        return outcome
    if outgrown:
        return replace(outcome, verification=replace(found, faults=(*found.faults, outgrown)))
    return _with_blind_spot(outcome, f"values grow with the input: their ranges hold for {_lengths(growth)}")


def _with_blind_spot(outcome: Outcome, sentence: str) -> Outcome:
    found = outcome.verification
    return replace(outcome, verification=replace(found, blind_spots=(*found.blind_spots, sentence)))


def _lengths(growth: Growth) -> str:
    return " and ".join(f"{growth.spelt(axis)} up to {growth.limits[axis]}" for axis in sorted(growth.axes))
