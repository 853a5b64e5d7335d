"""The ways to give a mask to a fused op, the smallest first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from onnx import TensorProto, helper

from amp.choices import Padding
from amp.graph.patterns.fused_attention import GROUPED, STANDARD
from amp.graph.view import View
from amp.model.formats import FLOAT
from amp.policy.fusion import Fusion
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention.mask_parts import MaskParts, PaddingFlags, given_as, is_as_large, swallowing_padding
from amp.prepare.fusions.attention.matching import Attention
from amp.prepare.fusions.masking import BATCH, KEY, largest_bias


@dataclass(frozen=True)
class OpSizes:
    """Reads a fused op's sizes from its operands at run time, each as a vector of one element."""

    out: Emitter
    queries: str
    keys: str
    axes: tuple[int, int]
    """Those of the queries and of the keys along which the tokens lie."""
    past: str
    """The keys in the cache, if the op takes it."""

    def batch(self) -> str:
        return self.out.sizes(self.queries, [0])

    def query_count(self) -> str:
        return self.out.sizes(self.queries, [self.axes[0]])

    def key_count(self) -> str:
        new = self.out.sizes(self.keys, [self.axes[1]])
        return self.out.op("Add", self.out.sizes(self.past, [2]), new) if self.past else new


Make = Callable[[Emitter, OpSizes], str]


@dataclass(frozen=True)
class MaskInputs:
    features: tuple[str, ...]
    causal: bool = False
    window: int = 0
    lengths: Make | None = None
    """For each row of the batch, how many keys are kept."""
    integers: Make | None = None
    """1 for each key that is kept, as [batch, keys] or [batch, queries, keys]."""
    bias: Make | None = None
    suits: Callable[[Fusion], bool] = lambda target: True
    padding: Padding = Padding.ANY
    inexact_rows: bool = False
    """Whether a query whose keys are all masked gets another result than in the original."""
    zeroes_rows: bool = False
    """Whether such a query, or its result, is set to 0 to prevent that."""
    empty_sequences: PaddingFlags | None = None
    """If it is prevented before the projections: the flags that tell which sequences are empty."""


def ways_to_mask(
    view: View, attention: Attention, parts: MaskParts | None, op: str, *, with_past: bool
) -> Iterator[MaskInputs]:
    is_square = attention.queries.sizes["S"] == attention.keys.sizes["S"]
    # The ops count a query's position on from their own cache.
    if parts is not None and (is_square or with_past or not parts.causal):
        yield from _named_ways(view, attention, parts, op)
    if op != GROUPED and parts != MaskParts():
        yield from _bias_ways(view, attention, parts, is_aligned=op == STANDARD or _is_aligned(attention))


def _named_ways(view: View, attention: Attention, parts: MaskParts, op: str) -> Iterator[MaskInputs]:
    if not all(given_as(view, flags) for flags in parts.padding):
        return
    features = ("causal",) * parts.causal + ("window",) * bool(parts.window)
    unpadded = MaskInputs((*features, "unpadded"), causal=parts.causal, window=parts.window, padding=Padding.NONE)
    if op == GROUPED:  # whatever the mask, it counts the positions itself
        yield from [unpadded] * parts.causal
    elif not parts.window:
        yield unpadded if parts.padding else MaskInputs(features, causal=parts.causal)
        flags = parts.only_padding
        if op != STANDARD and flags and _is_of_a_sequence(view, flags) and is_as_large(view, attention, flags):
            yield MaskInputs(
                ("lengths",),
                lengths=lambda out, sizes: _lengths(out, sizes, attention, flags),
                suits=lambda target: target.integer_masks,
                padding=Padding.RIGHT,
            )


def _bias_ways(view: View, attention: Attention, parts: MaskParts | None, *, is_aligned: bool) -> Iterator[MaskInputs]:
    mask = attention.mask
    may_mask_a_row = mask.may_mask and not (parts and not parts.padding)  # an order leaves each query its own key
    make = _padding_bias(view, attention, parts) or _bias(attention, levelled=mask.grows_with_length)
    plain = MaskInputs(("bias",), bias=make)
    ways = [replace(plain, inexact_rows=may_mask_a_row)]
    if may_mask_a_row:
        swallowing = swallowing_padding(view, attention)
        padding = parts.padding if parts and not parts.window else tuple(filter(None, [swallowing]))
        if padding and all(_is_of_a_sequence(view, flags) for flags in padding):  # every query sees the first key
            ways.append(replace(plain, features=("bias", "right_padded"), padding=Padding.RIGHT))
        if swallowing and view.model.opset >= 9:
            ways.append(replace(plain, features=("bias", "exact_sequences"), empty_sequences=swallowing))
        zeroes = mask.may_swallow or (attention.zeroes_infinite_rows and mask.may_be_infinite)
        exact = MaskInputs(("bias", "exact_rows"), bias=_bias(attention, levelled=True), zeroes_rows=zeroes)
        ways = [*ways, exact] if zeroes else [exact, *ways]  # first, if it costs a layer nothing
    for way in ways:
        yield replace(way, suits=lambda target: is_aligned or not target.square_bias)
        if not is_aligned:
            # A mask of integers, though it masks nothing, steers to the one kernel that takes any bias.
            yield replace(
                way,
                features=(*way.features, "key_mask"),
                integers=lambda out, sizes: _all_keys(out, sizes, attention),
                suits=lambda target: target.integer_masks,
            )


def _is_of_a_sequence(view: View, flags: PaddingFlags) -> bool:
    """Whether `--padding right` speaks of them. An image's mask is padded along two axes, and so has gaps when flat."""
    return flags.is_of_keys and flags.keeps_higher and len(view.shapes.get(given_as(view, flags), ())) == 2


def _is_aligned(attention: Attention) -> bool:
    """Whether the keys are a multiple of 8 whenever the queries are."""
    queries, keys = attention.queries.sizes["S"], attention.keys.sizes["S"]
    if isinstance(queries, int) and queries % 8:
        return True
    return queries == keys or (isinstance(keys, int) and keys % 8 == 0)


def _bias(attention: Attention, *, levelled: bool) -> Make:
    mask, queries, keys = attention.mask, attention.queries.sizes["S"], attention.keys.sizes["S"]
    shapes = [shape for shape in mask.term_shapes() if shape]
    is_whole = any(shape[2] == queries for shape in shapes) and any(shape[3] == keys for shape in shapes)

    def make(out: Emitter, sizes: OpSizes) -> str:
        bias = mask.levelled(out) if levelled else mask.clipped(out)
        return bias if is_whole and mask.rank == 4 else _expanded(out, bias, sizes)

    return lambda out, sizes: mask.shared(out, ("whole bias", levelled, queries, keys), lambda: make(out, sizes))


def _padding_bias(view: View, attention: Attention, parts: MaskParts | None) -> Make | None:
    """For a mask that is only padding, straight from the flags. Exporters go over a whole matrix up to six times."""
    mask, flags = attention.mask, parts.only_padding if parts else None
    if flags is None or view.model.opset < 9:
        return None
    element, wanted = flags.element, (attention.queries.sizes["S"], attention.keys.sizes["S"])
    if element.levels != (0, 1) or (element.index or ())[0] != BATCH or not is_as_large(view, attention, flags):
        return None

    def make(out: Emitter, sizes: OpSizes) -> str:
        is_set = out.cast(out.reshape(element.tensor, [0, 1, 1, -1]), TensorProto.BOOL)
        levels = [out.constant(0.0), out.constant(max(mask.masking_levels[0], -largest_bias(out)))]
        return _expanded(out, out.op("Where", is_set, *(levels if flags.keeps_higher else levels[::-1])), sizes)

    return lambda out, sizes: out.shared((flags, mask.masking_levels, wanted), lambda: make(out, sizes))


def _expanded(out: Emitter, bias: str, sizes: OpSizes) -> str:
    """The kernels broadcast a bias along the batch and the heads only."""
    return out.op("Expand", bias, out.op("Concat", out.ints([1, 1]), sizes.query_count(), sizes.key_count(), axis=0))


def _all_keys(out: Emitter, sizes: OpSizes, attention: Attention) -> str:
    def make() -> str:
        one = helper.make_tensor("one", TensorProto.INT32, [1], [1])
        return out.op("ConstantOfShape", out.op("Concat", sizes.batch(), sizes.key_count(), axis=0), value=one)

    return out.shared(("all keys", attention.queries.sizes["B"], attention.keys.sizes["S"]), make)


def _lengths(out: Emitter, sizes: OpSizes, attention: Attention, flags: PaddingFlags) -> str:
    """How many keys each row of the batch keeps, as 32-bit integers."""
    fact, wanted = flags.element, (attention.queries.sizes["B"], attention.keys.sizes["S"])

    def make() -> str:
        kept, shape = fact.tensor, out.shape(fact.tensor)
        assert fact.index is not None
        if fact.levels != (0, 1) or not flags.keeps_higher:
            kept = out.op(
                "Greater" if flags.keeps_higher else "Less", out.cast(kept, FLOAT), out.constant(flags.middle)
            )
        if kept != fact.tensor or out.view.elem(kept) != TensorProto.INT32:
            kept = out.cast(kept, TensorProto.INT32)
        if fact.index[1:] != (KEY,) and (spare := [axis for axis, place in enumerate(fact.index) if place == 0]):
            kept, shape = out.on_axes("Squeeze", kept, spare), tuple(s for a, s in enumerate(shape) if a not in spare)
        if shape != wanted:
            kept = out.op("Expand", kept, out.op("Concat", sizes.batch(), sizes.key_count(), axis=0))
        if out.opset < 13:
            return out.op("ReduceSum", kept, axes=[1], keepdims=0)
        return out.op("ReduceSum", kept, out.ints([1]), keepdims=0)

    return out.shared(("lengths", flags, wanted), make)
