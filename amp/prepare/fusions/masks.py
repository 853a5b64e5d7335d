"""The mask of a Softmax that stays decomposed, rewritten so that it fits 16 bits.

Scores are the largest tensors of a transformer, and a mask of the lowest float would keep them in fp32. The
mask is still made in fp32, once. Each lowering gives the original's weights, even in a row that is masked whole.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from amp.graph.masks.reach import MASKING
from amp.graph.patterns.steps import is_read_only_by, made_by
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.prepare.editing import Emitter
from amp.prepare.fusions.masking import SWALLOWING, Mask
from amp.prepare.fusions.scores import RESHAPES, Scores, ScoreStep, all_scores, uniform_value
from amp.prepare.match import Kind, Lowering, Match
from amp.prepare.record import LoweringId


def find(view: View) -> Iterator[Match]:
    for scores in view.once(all_scores) if view.model.opset >= 9 else ():
        mask = Mask(view, _last_run(view, scores))
        if not mask.steps or None in mask.term_shapes() or not mask.rank or _fits_as_it_is(mask, scores):
            continue
        nodes = (scores.softmax, *(step.node for step in mask.steps))
        yield Match(Kind.MASK, mask.steps[-1].node.outputs[0], nodes, [_lowering(view, mask, scores)])


def _last_run(view: View, scores: Scores) -> list[ScoreStep]:
    """The steps that can be made anew as one: no Reshape lies between them, and nothing else reads them."""
    steps, reader = list(scores.steps), scores.softmax
    run: list[ScoreStep] = []
    for step in reversed(steps):
        is_soft_fill = step.node.op == "Where" and (_fill(view, step) or 0) > SWALLOWING
        if is_soft_fill or step.node.scope is not reader.scope:
            break
        if not is_read_only_by(view, step.node.outputs[0], [reader]) or (run and step.node.op in RESHAPES):
            break
        if step.node.op not in RESHAPES:
            run.insert(0, step)
        reader = step.node
    return run


def _fill(view: View, step: ScoreStep) -> float | None:
    return uniform_value(view, next(name for name in step.node.inputs[1:] if name != step.scores))


def _fits_as_it_is(mask: Mask, scores: Scores) -> bool:
    """16 bits hold -inf, and a fill just before the Softmax saturates to the same effect."""
    if not mask.may_mask or mask.masking_levels == (-math.inf,):
        return True
    first = mask.steps[0].node
    return len(mask.steps) == 1 and first.op == "Where" and first.outputs[0] == scores.softmax.inputs[0]


def _lowering(view: View, mask: Mask, scores: Scores) -> Lowering:
    source, result = mask.steps[0].scores, mask.steps[-1].node.outputs[0]
    factor = math.prod(step.factor for step in mask.steps)
    levels = mask.masking_levels
    guard_is_idle = bool(scores.guard) and not mask.may_be_infinite and scores.weights not in view.outputs

    def fitted(out: Emitter) -> str:
        if not mask.may_be_infinite or not scores.guard:
            return mask.levelled(out)
        # The guard gives zeros for a row of -inf, so that row has to stay.
        is_finite = mask.shared(out, "finite", lambda: out.op("Greater", mask.top(out), out.constant(-math.inf)))
        return mask.shared(
            out, "fitted", lambda: out.op("Where", is_finite, mask.levelled(out), out.constant(-math.inf))
        )

    def build(out: Emitter) -> None:
        scaled = source if factor == 1 else out.op("Mul", source, out.constant(factor))
        if levels and levels[-1] <= SWALLOWING:
            kept = mask.shared(out, "kept", lambda: out.op("Greater", mask.total(out), out.constant(MASKING)))
            fill = out.constant(-out.fmt.largest) if len(levels) == 1 else fitted(out)
            out.define("Where", [kept, scaled, fill], [result])
        else:
            out.define("Add", [_swallowed(out, mask, scaled) if mask.may_swallow else scaled, fitted(out)], [result])
        if guard_is_idle:
            out.aliases[scores.weights] = scores.softmax.outputs[0]

    return Lowering(LoweringId("Softmax", ("narrow_mask",)), build, absorbs=scores.guard if guard_is_idle else ())


def _swallowed(out: Emitter, mask: Mask, scores: str) -> str:
    """The scores, with 0 in each row that the mask swallows whole. The queries are the cheaper place for that."""
    alive = mask.rows_above(out, SWALLOWING)
    matmul = made_by(out.view, scores, "MatMul")
    if matmul and is_read_only_by(out.view, scores, [mask.steps[0].node]):
        ranks = [len(symbolic(out.view).shapes.get(name, ())) for name in matmul.inputs]
        if min(ranks) > 1:
            return out.op("MatMul", out.op("Mul", matmul.inputs[0], alive), matmul.inputs[1])
    return out.op("Mul", scores, alive)
