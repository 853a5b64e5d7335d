"""What an input must be like for a fast lowering to be right, and the nodes that check it at run time."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import NamedTuple

from onnx import TensorProto

from amp.graph.ops import DOT_PRODUCTS, MEANS, MOVES, NORMS, SUMS
from amp.graph.patterns.guarded import GUARD
from amp.graph.view import Step, View
from amp.model.formats import FLOAT
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention.mask_parts import PaddingFlags
from amp.prepare.fusions.attention.sizes import OpSizes
from amp.prepare.fusions.masking import BATCH

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Exp", "Erf", "Tanh", "Sigmoid", "Gelu", "Cast"}
_KEEP_NAN = (MOVES - {"Where"}) | DOT_PRODUCTS | NORMS | SUMS | MEANS | _ARITHMETIC | {"Softmax", "LogSoftmax"}


class Guard(NamedTuple):
    unpadded: tuple[PaddingFlags, ...] = ()
    """They keep every token."""
    right_padded: PaddingFlags | None = None
    """Each row keeps some tokens at its start, and no others."""
    positions: tuple[str, ...] = ()
    """Inputs of [batch, tokens] that count on from the cache's length."""
    plain_step: bool = False
    """Several tokens on top of a cache come in a batch of 1. The op itself refuses anything else."""
    small_batch: bool = False
    """The batch is one that every kernel takes."""

    def condition(self, out: Emitter, sizes: OpSizes) -> str:
        """True if the inputs keep to it."""

        def make() -> str:
            tests = self._test_of_values(out, sizes)
            if self.small_batch:
                tests.append(out.op("Less", out.reshape(sizes.batch(), []), out.ints(12288)))
            if self.plain_step:
                others = [out.op("Sub", size, out.ints([1])) for size in (sizes.batch(), sizes.query_count())]
                excess = out.op("Mul", out.op("Mul", *others), out.sizes(sizes.past, [2]))
                tests.append(out.op("Equal", out.reshape(excess, []), out.ints(0)))
            reduce(partial(out.op, "And"), tests)
            name = out.graph.node[-1].output[0] = out.names.fresh(GUARD)
            return name

        return out.shared(self, make)

    def enforced(self, out: Emitter, sizes: OpSizes, value: str, result: str) -> str:
        """The value, which leads to `result`; or NaN if the inputs break the guard. Later layers hand that on."""
        reached = out.nan_reaches.setdefault(self, set())
        if result in reached or not (tests := self._test_of_values(out, sizes)):
            return value
        reached |= out.view.downstream([result], lambda step: _keeps_nan(out.view, step))
        return out.op("Where", tests[0], value, out.constant(math.nan))

    def _test_of_values(self, out: Emitter, sizes: OpSizes) -> list[str]:
        """One boolean, or none if no value can be wrong. Each part is a tensor that has a 0 only where one is."""
        parts = [_kept(out, flags) for flags in self.unpadded]
        if flags := self.right_padded:
            # If a row keeps n tokens, those must be its first n. All other places get n, which shows an empty row.
            kept, lengths = _kept_keys(out, flags), key_lengths(out, flags)
            parts.append(out.op("Where", out.op("Less", out.positions(out.sizes(kept, 1)), lengths), kept, lengths))
        for name in self.positions:
            ends = [out.op("Sub", sizes.key_count(), sizes.query_count()), sizes.key_count()]
            counted = out.op("Range", *(out.reshape(end, []) for end in ends), out.ints(1))
            parts.append(out.op("Equal", _as_int64(out, name), counted))
        parts = [out.cast(part, FLOAT) for part in parts]  # CUDA reduces integers by way of two more Casts
        if len(parts) > 1:
            parts = [out.op("Concat", *(out.reshape(part, [-1]) for part in parts), axis=0)]
        return [out.cast(out.reduce("ReduceMin", part), TensorProto.BOOL) for part in parts]


def shows_nan(view: View, name: str) -> bool:
    """Whether NaN in this value would show in every output that depends on it. A Relu or an ArgMax may hide it."""
    outputs = view.downstream([name]).intersection(value.name for value in view.root.graph.output)
    return outputs <= view.downstream([name], lambda step: _keeps_nan(view, step))


def _kept_keys(out: Emitter, flags: PaddingFlags) -> str:
    """1 or 0 for each key, as [batch, keys]."""
    has_batch = BATCH in (flags.element.index or ())

    def make() -> str:
        kept = _kept(out, flags)
        rows = out.sizes(kept, [(flags.element.index or ()).index(BATCH)]) if has_batch else out.ints([1])
        is_matrix = len(out.shape(flags.element.tensor)) == 2 and has_batch
        return kept if is_matrix else out.op("Reshape", kept, out.op("Concat", rows, out.ints([-1]), axis=0))

    return out.shared(("kept keys", flags), make)


def key_lengths(out: Emitter, flags: PaddingFlags) -> str:
    """How many keys each row keeps, as [batch, 1]."""

    def make() -> str:
        kept = _kept_keys(out, flags)
        return out.op("ReduceSum", kept, axes=[1]) if out.opset < 13 else out.op("ReduceSum", kept, out.ints([1]))

    return out.shared(("lengths", flags), make)


def _kept(out: Emitter, flags: PaddingFlags) -> str:
    name = flags.element.tensor
    if flags.element.levels != (0, 1) or not flags.keeps_higher:
        name = out.op("Greater" if flags.keeps_higher else "Less", out.cast(name, FLOAT), out.constant(flags.middle))
    return _as_int64(out, name)


def _as_int64(out: Emitter, name: str) -> str:
    return name if out.view.elem(name) == TensorProto.INT64 else out.cast(name, TensorProto.INT64)


def _keeps_nan(view: View, step: Step) -> bool:
    return step.node.op in _KEEP_NAN and view.elem(step.result) == FLOAT
