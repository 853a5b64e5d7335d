"""The ways to mask that version 2 plans name. A replay builds them as they were; nothing else chooses them.

A mask of integers rules out CUDA's fused kernels. This bias is neither expanded along the keys, nor levelled where it
grows with the length.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from onnx import TensorProto, helper

from amp.graph.masks.reach import MASKING
from amp.graph.patterns.fused_attention import GROUPED, STANDARD
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention.mask_inputs import MaskInputs, OpSizes, key_flags
from amp.prepare.fusions.attention.mask_parts import MaskParts
from amp.prepare.fusions.attention.matching import Attention


def replayed_ways(attention: Attention, parts: MaskParts | None, op: str) -> list[MaskInputs]:
    if op == GROUPED or not attention.mask.steps:
        return []
    ways = [*_general_ways(attention, exact=False), *_general_ways(attention, exact=True)]
    if parts and len(parts.padding) == 1 and parts.padding[0].is_of_keys and not parts.window:
        ways.append(_key_mask(attention, parts))
    return [replace(way, suits=lambda target: False) for way in ways if op != STANDARD or not way.integers]


def _key_mask(attention: Attention, parts: MaskParts) -> MaskInputs:
    mask = attention.mask
    return MaskInputs(
        ("causal", "key_mask") if parts.causal else ("key_mask",),
        causal=parts.causal,
        integers=lambda out, sizes: key_flags(out, sizes, attention, parts.padding[0]),
        # The kernels add their own value in fp32, as the original does.
        inexact_rows=parts.causal or len(mask.masking_levels) != 1 or mask.may_be_infinite,
    )


def _general_ways(attention: Attention, *, exact: bool) -> Iterator[MaskInputs]:
    mask, queries = attention.mask, attention.queries.sizes["S"]
    shapes = [shape for shape in mask.term_shapes() if shape]
    key = (exact, attention.queries.sizes["B"], queries)

    def bias(out: Emitter, sizes: OpSizes) -> str:
        def make() -> str:
            fitting = mask.levelled(out) if exact else mask.clipped(out)
            if mask.rank == 4 and any(shape[2] == queries for shape in shapes):
                return fitting
            wanted = out.op("Concat", out.ints([1, 1]), sizes.query_count(), out.ints([1]), axis=0)
            return out.op("Expand", fitting, wanted)

        return mask.shared(out, ("bias", key), make)

    def rows(out: Emitter, sizes: OpSizes) -> str:
        def make() -> str:
            kept = out.op("Greater", mask.levelled(out) if exact else mask.total(out), out.constant(MASKING))
            flags = out.cast(out.on_axes("Squeeze", kept, [1]) if mask.rank == 4 else kept, TensorProto.INT32)
            batch_and_queries = out.sizes(sizes.queries, [0, sizes.axes[0]])
            return out.op("Expand", flags, out.op("Concat", batch_and_queries, out.ints([1]), axis=0))

        return mask.shared(out, ("rows", key), make)

    def all_keys(out: Emitter, sizes: OpSizes) -> str:
        def make() -> str:
            wanted = out.op("Concat", sizes.batch(), out.sizes(bias(out, sizes), [3]), axis=0)
            return out.op("ConstantOfShape", wanted, value=helper.make_tensor("one", TensorProto.INT32, [1], [1]))

        return mask.shared(out, ("all keys", key), make)

    way = MaskInputs(("exact_rows",) * exact, inexact_rows=mask.may_mask and not exact, zeroes_rows=exact)
    yield replace(way, features=("bias", *way.features), bias=bias)
    yield replace(way, features=("bias", "key_mask", *way.features), bias=bias, integers=all_keys)
    if mask.masking_levels and all(shape[1] == 1 for shape in shapes):
        yield replace(way, features=("row_mask", *way.features), integers=rows)
