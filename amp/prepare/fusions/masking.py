"""All that is done to the scores before a Softmax, as one tensor to add: what it holds, and versions of it that fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import numpy as np

from amp.graph.masks.cases import Cases, Element, combined
from amp.graph.masks.elements import Elements, position
from amp.graph.masks.reach import MASKING, stays_huge
from amp.graph.ops import FORMULAS, LOOKUPS
from amp.graph.patterns.steps import other_input
from amp.graph.shapes.dims import Dims, alternatives
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import Step, View
from amp.model.formats import BOOL, FLOAT, FP16
from amp.prepare.editing import Emitter
from amp.prepare.fusions.scores import RESHAPES, ScoreStep, uniform_value

SWALLOWING = -1e8
"""Added to a score in fp32, this leaves nothing of it, so a row that is masked whole is uniform."""
BATCH, HEAD, QUERY, KEY = map(position, ("batch", "head", "query", "key"))
_LOWEST = float(np.finfo(np.float32).min)


class Mask:
    def __init__(self, view: View, steps: Sequence[ScoreStep], heads: int = 0) -> None:
        """With `heads`, scores of three axes have the batch and that many heads together in the first."""
        self._view, self._heads = view, heads
        self.steps: list[ScoreStep] = []
        for step in steps:
            is_nothing = (
                step.node.op in ("Add", "Sub") and uniform_value(view, other_input(step.node, step.scores)) == 0
            )
            if step.node.op not in RESHAPES and not is_nothing and (self.steps or step.is_masking):
                self.steps.append(step)

    @cached_property
    def cases(self) -> Cases | None:
        total: Cases | None = Cases.always(0)
        for step in self.steps:
            operands = []
            for name in step.node.inputs:
                if name == step.scores:
                    operands.append(total)
                elif self._is_soft_fill(step, name):
                    operands.append(Cases.always(self._swallowing_fill(step)))
                else:
                    operands.append(self._cases_of(name, step))
            total = combined(FORMULAS[step.node.op], operands)
        return total

    @cached_property
    def masking_levels(self) -> tuple[float, ...]:
        """What it adds to a masked score, lowest first, if it is known to add 0 to all others; otherwise nothing."""
        levels = self.cases.levels if self.cases else ()
        if all(level == 0 or level <= MASKING for level in levels):
            return tuple(level for level in levels if level)
        return ()

    def may_hold(self, lowest: float, highest: float) -> bool:
        """Whether it may hold a masking value from this range."""
        if self.cases:
            return any(lowest <= level <= highest for level in self.cases.levels)
        return not self._view.once(_possibly_masking).isdisjoint(self.terms)

    @property
    def may_mask(self) -> bool:
        return self.may_hold(-math.inf, MASKING)

    @property
    def may_swallow(self) -> bool:
        return self.may_hold(_LOWEST, SWALLOWING)

    @property
    def may_be_infinite(self) -> bool:
        return self.may_hold(-math.inf, -math.inf)

    @property
    def grows_with_length(self) -> bool:
        """Whether it may hold a bias such as ALiBi, so large on a long input that 16 bits lose what sets keys apart."""
        return self.cases is None and not self._view.once(_growing_with_length).isdisjoint(self.terms)

    @property
    def terms(self) -> list[str]:
        """The tensors that it is made from."""
        terms = []
        for step in self.steps:
            terms += [name for name in step.node.inputs if name != step.scores]
        return terms

    def term_shapes(self) -> list[Dims | None]:
        """Each with four axes, of which the first two only say whether it varies along them."""
        padded: list[Dims | None] = []
        for name in self.terms:
            shape = symbolic(self._view).shapes.get(name)
            if shape is not None and self._has_joined_heads(name):
                shape = (shape[0], *shape)
            padded.append(None if shape is None else (1, 1, 1, 1, *shape)[-4:])
        return padded

    def unexpanded(self) -> Mask:
        """The same mask in its smallest shape, if all that it holds comes from flags of [batch, keys]."""
        flags = self.cases.facts[0] if self.cases and len(self.cases.facts) == 1 else None
        if not isinstance(flags, Element) or flags.index != (BATCH, KEY) or flags.levels != (0, 1):
            return self
        batch, keys = symbolic(self._view).shapes[flags.tensor]
        shapes = [shape for shape in self.term_shapes() if shape]
        reads_all = all(alternatives(batch) <= alternatives(shape[0]) and shape[3] == keys for shape in shapes)
        return UnexpandedMask(self, flags) if reads_all and len(shapes) == 1 and self._view.model.opset >= 9 else self

    def total(self, out: Emitter) -> str:
        """In fp32: what the steps would make of scores that are all 0."""

        def make() -> str:
            total = ""
            for step in self.steps:
                inputs = [total if name == step.scores else self._term(out, step, name) for name in step.node.inputs]
                if step.node.op == "Add" and not total:
                    total = "".join(inputs)
                else:
                    total = out.op(step.node.op, *(name or out.constant(0.0) for name in inputs))
            return total

        return self.shared(out, "total", make)

    def clipped(self, out: Emitter) -> str:
        """It fits 16 bits, but a row that is masked whole is not the original's."""
        if not self.may_mask:
            return self.total(out)
        return self.shared(out, "clipped", lambda: _clip(out, self.total(out)))

    def levelled(self, out: Emitter) -> str:
        """It fits 16 bits, and gives the same weights: a Softmax does not see what is taken from a whole row."""

        def make() -> str:
            finite_top = out.op("Max", self.top(out), out.constant(_LOWEST)) if self.may_be_infinite else self.top(out)
            return _clip(out, out.op("Sub", self.total(out), finite_top))

        return self.shared(out, "levelled", make)

    def top(self, out: Emitter) -> str:
        """The largest value of each row."""
        return self.shared(out, "top", lambda: out.reduce("ReduceMax", self.total(out), [self.rank - 1], keepdims=1))

    def rows_above(self, out: Emitter, level: float) -> str:
        """1 for each row with a value above the level, and 0 for the others."""
        return self.shared(
            out, ("above", level), lambda: out.cast(out.op("Greater", self.top(out), out.constant(level)), FLOAT)
        )

    @cached_property
    def rank(self) -> int:
        """Of the total."""
        shapes = symbolic(self._view).shapes
        return max(len(shapes[name]) + self._has_joined_heads(name) for name in self.terms)

    def shared(self, out: Emitter, what: Hashable, make: Callable[[], str]) -> str:
        """Layers with the same mask share each version of it."""
        return out.shared((what, self._identity), make)

    @cached_property
    def _identity(self) -> Hashable:
        parts: list[Hashable] = [self._heads]
        for step in self.steps:
            parts.append(step.node.op)
            for name in step.node.inputs:
                stored = self._view.small_constant(name)
                parts.append(None if name == step.scores else name if stored is None else (stored.shape, *stored.flat))
        return tuple(parts)

    def _cases_of(self, name: str, step: ScoreStep) -> Cases | None:
        within = symbolic(self._view).shapes.get(step.node.outputs[0])
        return self._view.once(Elements).cases(name, self._index(step), within=within)

    def _term(self, out: Emitter, step: ScoreStep, name: str) -> str:
        if self._is_soft_fill(step, name):
            return out.constant(self._swallowing_fill(step))
        if self._has_joined_heads(name):
            sizes = out.op("Concat", out.ints([-1, self._heads]), out.sizes(name, [1, 2]), axis=0)
            return out.op("Reshape", name, sizes)
        return name

    def _is_soft_fill(self, step: ScoreStep, name: str) -> bool:
        """A fill replaces a score, which only a swallowing value does by being added."""
        is_fill = step.node.op == "Where" and name != step.node.inputs[0]
        return is_fill and (uniform_value(self._view, name) or 0) > SWALLOWING

    def _swallowing_fill(self, step: ScoreStep) -> float:
        """A value that still swallows after the scalings that follow."""
        return 2 * SWALLOWING / math.prod(later.factor for later in self.steps[self.steps.index(step) :])

    def _has_joined_heads(self, name: str) -> bool:
        shapes = symbolic(self._view).shapes
        step = next(step for step in self.steps if name in step.node.inputs)
        is_joined = self._heads > 0 and len(shapes.get(step.scores, ())) == 3
        return is_joined and len(shapes.get(name, ())) == 3 and shapes[name][0] != 1

    def _index(self, step: ScoreStep) -> Dims:
        if len(symbolic(self._view).shapes.get(step.scores, ())) == 3:
            return (BATCH if self._heads <= 1 else BATCH * self._heads + HEAD, QUERY, KEY)
        return BATCH, HEAD, QUERY, KEY


class UnexpandedMask(Mask):
    """A mask that is only padding, made from its flags, and so without the axis of queries that the graph gives it."""

    def __init__(self, mask: Mask, flags: Element) -> None:
        super().__init__(mask._view, mask.steps, mask._heads)
        self._flags = flags

    @property
    def terms(self) -> list[str]:
        return [self._flags.tensor]

    def term_shapes(self) -> list[Dims | None]:
        batch, keys = symbolic(self._view).shapes[self._flags.tensor]
        return [(batch, 1, 1, keys)]

    @cached_property
    def rank(self) -> int:
        return 4

    def total(self, out: Emitter) -> str:
        def make() -> str:
            assert self.cases
            is_set = out.cast(out.reshape(self._flags.tensor, [0, 1, 1, -1]), BOOL)
            return out.op("Where", is_set, *(out.constant(value) for value in self.cases.values[::-1]))

        return self.shared(out, "total", make)

    @cached_property
    def _identity(self) -> Hashable:
        return self._flags, *(self.cases.values.tolist() if self.cases else ())


def largest_bias(out: Emitter) -> float:
    """It leaves room for the scores, and for the headroom that amp keeps."""
    return 16000.0 if out.fmt is FP16 else 1e30


def _clip(out: Emitter, name: str) -> str:
    limit = largest_bias(out)
    if out.opset < 11:
        return out.op("Clip", name, min=-limit, max=limit)
    return out.op("Clip", name, out.constant(-limit), out.constant(limit))


def _possibly_masking(view: View) -> set[str]:
    """The values that a masking constant, a float input or a logarithm can reach at its full size."""
    sources = [value.name for scope in view.scopes for value in scope.graph.input if view.elem(value.name) == FLOAT]
    sources += [node.outputs[0] for node in view.nodes if node.op in ("Log", "ConstantOfShape")]
    for name, tensor in view.constants.items():
        is_read_whole = any(node.op != "Gather" and stays_huge(node, name) for node in view.readers.get(name, []))
        if tensor.data_type == FLOAT and is_read_whole and np.abs(view.model.array(tensor)).max(initial=0) >= -MASKING:
            sources.append(name)

    def passes_on(edge: Step) -> bool:
        return stays_huge(edge.node, edge.source) and view.elem(edge.result) == FLOAT

    return view.downstream(sources, passes_on)


def _growing_with_length(view: View) -> set[str]:
    """The values that are computed from positions, from a float input, or from a stored table cut to the length."""
    sources = [value.name for value in view.root.graph.input if view.elem(value.name) == FLOAT]
    for node in view.nodes:
        is_cut = node.op == "Slice" and node.inputs[0] in view.constants and view.elem(node.inputs[0]) == FLOAT
        if is_cut or node.op in ("Range", "CumSum"):
            sources.append(node.outputs[0])

    def passes_on(edge: Step) -> bool:
        is_index = edge.node.op in LOOKUPS and edge.source != edge.node.inputs[0]
        return stays_huge(edge.node, edge.source) and not is_index

    return view.downstream(sources, passes_on)
