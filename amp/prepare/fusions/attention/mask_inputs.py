"""The ways to give a mask to a fused op, the smallest first.

A bias serves for every mask. A causal flag, lengths or no mask at all are faster, and come with a guard.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from onnx import TensorProto

from amp.choices import Padding
from amp.graph.patterns.fused_attention import GROUPED, STANDARD
from amp.graph.shapes.dims import Dim
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention.guards import Guard, key_lengths
from amp.prepare.fusions.attention.mask_parts import MaskParts, PaddingFlags, given_as, is_as_large
from amp.prepare.fusions.attention.matching import Attention
from amp.prepare.fusions.attention.sizes import OpSizes
from amp.prepare.fusions.masking import BATCH, KEY

Make = Callable[[Emitter, OpSizes], str]


@dataclass(frozen=True)
class MaskInputs:
    features: tuple[str, ...]
    causal: bool = False
    window: int = 0
    lengths: Make | None = None
    """How many keys each row of the batch keeps, and where its queries and its keys start."""
    bias: Make | None = None
    aligns: bool = False
    """Whether the op gets more tokens, all masked, so that the bias has the shape that a fused kernel needs."""
    zeroes_rows: bool = False
    """Whether a query whose keys are all masked, or its result, is set to 0 to get the original's result."""
    guard: Guard = Guard()  # noqa: RUF009  it is a tuple
    stated_by: Padding | None = Padding.ANY
    """The least that --padding must say for the guard to hold; None if it does not speak of these flags."""


def ways_to_mask(
    view: View, attention: Attention, parts: MaskParts | None, op: str, *, with_past: bool
) -> Iterator[MaskInputs]:
    is_square = attention.queries.sizes["S"] == attention.keys.sizes["S"]
    # The ops count a query's position on from their own cache.
    if parts is not None and (is_square or with_past or not parts.causal):
        yield from _named_ways(view, attention, parts, op)
    if op != GROUPED and parts != MaskParts():
        way = _bias_way(attention, parts)
        yield way
        if view.model.opset >= 11:
            yield replace(way, features=(*way.features, "aligned"), aligns=True)


def _named_ways(view: View, attention: Attention, parts: MaskParts, op: str) -> Iterator[MaskInputs]:
    if (op == GROUPED and not parts.causal) or (op != GROUPED and parts.window):
        return
    given = [given_as(view, flags) for flags in parts.padding]
    flags = parts.only_padding
    # An image's mask is padded along two axes, and so has gaps when it is flat.
    is_of_a_sequence = flags and len(view.shapes.get(given[0], (0, 0))) == 2 and is_as_large(view, attention, flags)
    if flags and is_of_a_sequence and op != STANDARD and _size_along(view, flags, KEY) == attention.keys.sizes["S"]:
        yield MaskInputs(
            ("lengths",),
            lengths=lambda out, sizes: _lengths_and_starts(out, sizes, attention, flags),
            guard=Guard(right_padded=flags),
            stated_by=Padding.RIGHT if given[0] and flags.keeps_higher else None,
        )
    yield MaskInputs(
        ("causal",) * parts.causal + ("window",) * bool(parts.window) + ("unpadded",) * bool(parts.padding),
        causal=parts.causal,
        window=parts.window,
        guard=Guard(unpadded=parts.padding),
        stated_by=Padding.NONE if all(given) else None,
    )


def _size_along(view: View, flags: PaddingFlags, place: Dim) -> Dim:
    sizes = dict(zip(flags.element.index or (), symbolic(view).shapes[flags.element.tensor], strict=True))
    return sizes.get(place, 1)


def _bias_way(attention: Attention, parts: MaskParts | None) -> MaskInputs:
    """In fp32 a large mask swallows the scores of a row that it masks whole, so that all keys have one probability.

    No mask that fits 16 bits does that. A query of zeros does, once the row's largest value is taken off its bias.
    """
    mask, queries, keys = attention.mask, attention.queries.sizes["S"], attention.keys.sizes["S"]
    may_mask_a_row = mask.may_mask and not (parts and not parts.padding)  # an order leaves each query its own key
    levelled = may_mask_a_row or mask.grows_with_length
    shapes = [shape for shape in mask.term_shapes() if shape]
    is_whole = any(shape[2] == queries for shape in shapes) and any(shape[3] == keys for shape in shapes)

    def make(out: Emitter, sizes: OpSizes) -> str:
        bias = mask.levelled(out) if levelled else mask.clipped(out)
        if is_whole and mask.rank == 4:
            return bias
        # The kernels broadcast a bias along the batch and the heads only.
        return out.op(
            "Expand", bias, out.op("Concat", out.ints([1, 1]), sizes.query_count(), sizes.key_count(), axis=0)
        )

    return MaskInputs(
        ("bias",),
        bias=lambda out, sizes: mask.shared(out, ("whole bias", levelled, queries, keys), lambda: make(out, sizes)),
        zeroes_rows=may_mask_a_row and (mask.may_swallow or (attention.zeroes_infinite_rows and mask.may_be_infinite)),
    )


def _lengths_and_starts(out: Emitter, sizes: OpSizes, attention: Attention, flags: PaddingFlags) -> str:
    """Lengths alone would select a kernel of CUDA's that cuts the queries by them too."""
    batch, queries, keys = attention.queries.sizes["B"], attention.queries.sizes["S"], attention.keys.sizes["S"]

    def starts(count: str) -> str:
        end = out.op("Add", out.op("Mul", sizes.batch(), count), out.ints([1]))
        return out.op("Range", out.ints(0), out.reshape(end, []), out.reshape(count, []))

    def make() -> str:
        lengths = out.reshape(key_lengths(out, flags), [-1])
        if _size_along(out.view, flags, BATCH) != batch:
            lengths = out.op("Expand", lengths, sizes.batch())
        of_queries = starts(sizes.query_count())
        of_keys = of_queries if queries == keys else starts(sizes.key_count())
        return out.cast(out.op("Concat", lengths, of_queries, of_keys, axis=0), TensorProto.INT32)

    return out.shared(("lengths and starts", flags, batch, queries, keys), make)
