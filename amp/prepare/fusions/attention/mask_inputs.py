"""The ways to give a mask to a fused op, the smallest first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from amp.graph.masks.cases import Element, Fact, NotNegative, combined
from amp.graph.shapes.dims import Dims
from amp.model.formats import FLOAT
from amp.policy.targets import Fusion
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention.matching import Attention
from amp.prepare.fusions.masking import BATCH, KEY, QUERY
from amp.prepare.fusions.scores import MASKING


@dataclass(frozen=True)
class Queries:
    """A tensor from which to read the batch and the number of queries, at run time."""

    name: str
    axis: int


Make = Callable[[Emitter, Queries], str]


@dataclass(frozen=True)
class MaskInputs:
    features: tuple[str, ...]
    causal: bool = False
    integers: Make | None = None
    """1 for each key that is kept, as [batch, keys] or [batch, queries, keys]."""
    bias: Make | None = None
    suits: Callable[[Fusion], bool] = lambda target: True
    inexact_rows: bool = False
    for_exact_rows: bool = False


def ways_to_mask(attention: Attention, *, standard: bool, with_past: bool) -> Iterator[MaskInputs]:
    mask = attention.mask
    if not mask.steps or (mask.cases and not mask.cases.facts and not mask.may_mask):
        yield MaskInputs(())
        return
    is_square = attention.queries.sizes["S"] == attention.keys.sizes["S"]
    causal, keys = _as_flags(attention)
    if causal and not (is_square or with_past):
        causal, keys = False, None
    if causal and not keys:
        yield MaskInputs(("causal",), causal=True)
    if keys and not standard:
        # The kernels add their own value in fp32, as the original does.
        is_exact = not causal and len(mask.masking_levels) == 1 and not mask.may_be_infinite
        features = ("causal", "key_mask") if causal else ("key_mask",)
        yield MaskInputs(features, causal, keys, suits=lambda target: target.integer_masks, inexact_rows=not is_exact)
    if all(shape and shape[3] == 1 for shape in mask.term_shapes()) and attention.keys.sizes["S"] != 1:
        return  # the kernels do not broadcast along the keys
    for exact in (False, True) if mask.may_mask else (False,):
        yield from _general_ways(attention, is_square=is_square or standard, exact=exact)


def filter_value(attention: Attention) -> float:
    """What a kernel is to add for a 0 in a mask of integers. It must stay finite when it is added twice."""
    return max((-math.inf, *attention.mask.masking_levels)[-1], -1e30)


def _general_ways(attention: Attention, *, is_square: bool, exact: bool) -> Iterator[MaskInputs]:
    mask, sizes = attention.mask, attention.queries.sizes
    shapes: list[Dims] = [shape for shape in mask.term_shapes() if shape]
    key = (exact, sizes["B"], sizes["S"])

    def bias(out: Emitter, queries: Queries) -> str:
        def make() -> str:
            fitting = mask.levelled(out) if exact else mask.clipped(out)
            if mask.rank == 4 and any(shape[2] == sizes["S"] for shape in shapes):
                return fitting
            # The kernels do not broadcast along the queries.
            wanted = out.op("Concat", out.ints([1, 1]), out.sizes(queries.name, [queries.axis]), out.ints([1]), axis=0)
            return out.op("Expand", fitting, wanted)

        return mask.shared(out, ("bias", key), make)

    def rows(out: Emitter, queries: Queries) -> str:
        def make() -> str:
            kept = out.op("Greater", mask.levelled(out) if exact else mask.total(out), out.constant(MASKING))
            flags = out.cast(out.on_axes("Squeeze", kept, [1]) if mask.rank == 4 else kept, TensorProto.INT32)
            return out.op(
                "Expand", flags, out.op("Concat", out.sizes(queries.name, [0, queries.axis]), out.ints([1]), axis=0)
            )

        return mask.shared(out, ("rows", key), make)

    def all_keys(out: Emitter, queries: Queries) -> str:
        def make() -> str:
            wanted = out.op("Concat", out.sizes(queries.name, [0]), out.sizes(bias(out, queries), [3]), axis=0)
            return out.op("ConstantOfShape", wanted, value=helper.make_tensor("one", TensorProto.INT32, [1], [1]))

        return mask.shared(out, ("all keys", key), make)

    def way(
        features: tuple[str, ...], integers: Make | None, bias: Make | None, suits: Callable[[Fusion], bool]
    ) -> MaskInputs:
        return MaskInputs(
            features + ("exact_rows",) * exact, False, integers, bias, suits, mask.may_mask and not exact, exact
        )

    yield way(("bias",), None, bias, lambda target: is_square or not target.square_bias)
    if not is_square:
        if mask.masking_levels and all(shape[1] == 1 for shape in shapes):
            yield way(("row_mask",), rows, None, lambda target: target.integer_masks)
        # A mask of integers, though it masks nothing, steers to the kernel that takes any bias.
        yield way(("bias", "key_mask"), all_keys, bias, lambda target: target.integer_masks)


def _as_flags(attention: Attention) -> tuple[bool, Make | None]:
    """Whether the mask is causal, and its padding of the keys; neither, if it is anything more than those."""
    mask = attention.mask
    kept = combined(lambda values: values == 0, [mask.cases]) if mask.masking_levels else None
    if kept is None or np.count_nonzero(kept.values) != 1:
        return False, None
    causal, keys = False, None
    for fact, place in zip(kept.facts, np.argwhere(kept.values)[0], strict=True):
        if _is_causal(attention, fact, holds=bool(place)):
            causal = True
        elif isinstance(fact, Element) and _is_of_keys(fact) and keys is None:
            keys = _key_mask(attention, fact, keeps_higher=bool(place))
        else:
            return False, None
    return causal, keys


def _is_causal(attention: Attention, fact: Fact, *, holds: bool) -> bool:
    if not isinstance(fact, NotNegative):
        return False
    earlier = attention.keys.sizes["S"] - attention.queries.sizes["S"]
    return (fact.amount if holds else -fact.amount - 1) == QUERY + earlier - KEY


def _is_of_keys(fact: Element) -> bool:
    places = [place for place in fact.index or () if place != 0]
    return len(fact.levels) == 2 and places in ([KEY], [BATCH, KEY])


def _key_mask(attention: Attention, fact: Element, *, keeps_higher: bool) -> Make | None:
    batch = attention.queries.sizes["B"]

    def emit(out: Emitter, queries: Queries) -> str:
        flags, shape = fact.tensor, out.shape(fact.tensor)
        assert fact.index is not None
        if fact.levels != (0, 1) or not keeps_higher:
            middle = out.constant((max(fact.levels[0], -3e38) + fact.levels[1]) / 2)
            flags = out.op("Greater" if keeps_higher else "Less", out.cast(flags, FLOAT), middle)
        if flags != fact.tensor or out.view.elem(flags) != TensorProto.INT32:
            flags = out.cast(flags, TensorProto.INT32)
        spare = [axis for axis, place in enumerate(fact.index) if place == 0]
        if len(shape) != 2 or fact.index[1] != KEY:
            flags = out.on_axes("Squeeze", flags, spare) if spare else flags
        elif shape[0] == batch:
            return flags
        if BATCH in fact.index and shape[fact.index.index(BATCH)] == batch:
            return flags
        return out.op("Expand", flags, out.op("Concat", out.sizes(queries.name, [0]), out.ints([1]), axis=0))

    return lambda out, queries: out.shared((fact, keeps_higher, batch), lambda: emit(out, queries))
