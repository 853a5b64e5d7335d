"""Emitting one fused attention, from a wiring and a way to mask."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from amp.graph.patterns.fused_attention import GROUPED, JOINED, MULTI_HEAD, STANDARD
from amp.prepare.branching import define_either
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention import projections
from amp.prepare.fusions.attention.aligning import Alignment
from amp.prepare.fusions.attention.angle_tables import angle_tables
from amp.prepare.fusions.attention.arranging import SPLIT
from amp.prepare.fusions.attention.mask_inputs import MaskInputs
from amp.prepare.fusions.attention.matching import Attention
from amp.prepare.fusions.attention.sizes import OpSizes
from amp.prepare.fusions.attention.stretching import TensorAxis, node_order
from amp.prepare.fusions.attention.wirings import Wiring
from amp.prepare.fusions.masking import SWALLOWING, Mask


def build(out: Emitter, attention: Attention, wiring: Wiring, masking: MaskInputs) -> None:
    """One op. If its guard may fail, the user has said that it will not, and the result is NaN if it does."""
    (result, *presents), _ = _emit(out, attention, wiring, masking, enforcing=True)
    target, known = attention.result.name, [node.outputs[0] for node in wiring.caches]
    out.rename({result: target, **dict(zip(presents, known, strict=True))})
    out.annotate(target, *known)


def build_either(out: Emitter, attention: Attention, *ways: tuple[Wiring, MaskInputs]) -> None:
    """An If, which takes the first way for inputs that keep to its guard, and the second for all others."""
    (fast, sizes), (fallback, _) = (_emit(out, attention, *way) for way in ways)
    wiring, masking = ways[0]
    results = [attention.result.name, *(node.outputs[0] for node in wiring.caches)]
    define_either(out, masking.guard.condition(out, sizes), fast, fallback, results)
    out.annotate(*results)


def _emit(
    out: Emitter, attention: Attention, wiring: Wiring, masking: MaskInputs, *, enforcing: bool = False
) -> tuple[list[str], OpSizes]:
    """The attention's result and the new caches, under new names."""
    mask, axes = attention.mask, wiring.operands[0].axes
    data = _data(out, wiring)
    sizes = _sizes(out, attention, wiring, data)
    alignment = Alignment.needed(attention, wiring) if masking.aligns else Alignment()
    lengths = masking.lengths(out, sizes) if masking.lengths else ""
    bias = alignment.bias(out, sizes, masking.bias(out, sizes)) if masking.bias else ""
    if masking.zeroes_rows and mask.may_swallow:
        data[0] = _with_zero_rows(out, data[0], axes, mask, SWALLOWING)
    if enforcing and masking.guard.positions:  # the new cache would be wrong too, so the NaN goes in with the keys
        keys = int(bool(data[1]))
        data[keys] = masking.guard.enforced(out, sizes, data[keys], attention.result.name)
    data = alignment.operands(out, wiring, sizes, data)

    if wiring.op == STANDARD:  # onnx infers a width of 0 for the op's result if it does not know the operands'
        for name, operand in zip(data, wiring.operands, strict=True):
            heads, size = operand.stop.layout.sizes["H"] * operand.repeats, operand.stop.layout.sizes["D"]
            out.declare(name, [None, heads, None, size] if operand.axes == SPLIT else [None, None, heads * size])

    past = [node.inputs[0] for node in wiring.caches]
    if wiring.op == GROUPED:
        inputs = [*data, *(past or ("", "")), *_grouped_inputs(out, attention, wiring, sizes)]
    else:
        biases = projections.joined_bias(out, wiring.parts) if wiring.parts else ""
        inputs = {
            STANDARD: [*data, bias, *past],
            JOINED: [*data, biases, lengths, "", bias],
            MULTI_HEAD: [*data, biases, lengths, bias, *past],
        }[wiring.op]
    result = out.op(wiring.op, *inputs, **_attributes(attention, wiring, masking))
    # CUDA's GroupQueryAttention needs somewhere to put the keys, and without a cache its schema gives them no type.
    presents = [out.names.fresh("amp_present") for _ in range(2 if past or wiring.op == GROUPED else 0)]
    out.graph.node[-1].output.extend(presents)
    if not past:
        for name in presents:
            out.declare(name, None)

    result, *presents = alignment.results(out, sizes, result, presents if past else [])
    if masking.zeroes_rows and attention.zeroes_infinite_rows and mask.may_be_infinite:
        result = _with_zero_rows(out, result, axes, mask, -math.inf)
    result = attention.arranged_result(out, result, axes)
    return [
        masking.guard.enforced(out, sizes, result, attention.result.name) if enforcing else result,
        *presents,
    ], sizes


def _with_zero_rows(out: Emitter, name: str, axes: str, mask: Mask, level: float) -> str:
    """A tensor with a row for each query, with zeros where the query's mask has no value above the level."""
    rows = by_head = mask.rows_above(out, level)
    if axes != SPLIT and mask.rank >= 3:
        rows = mask.shared(out, ("by token", level), lambda: out.reduce("ReduceMax", by_head, [mask.rank - 3]))
    return out.op("Mul", name, rows)


def total_scale(attention: Attention, wiring: Wiring) -> float:
    queries, keys, _ = wiring.operands
    return attention.scale * queries.stop.scale * keys.stop.scale


def _data(out: Emitter, wiring: Wiring) -> list[str]:
    """The op's first inputs."""
    if wiring.op == JOINED:
        return [wiring.matmuls[0].inputs[0], projections.joined_weight(out, wiring.matmuls)]
    if wiring.packed:
        return [wiring.packed, "", ""]
    if wiring.matmuls:
        return [projections.packed_matmul(out, wiring.matmuls, wiring.matmuls[0].inputs[0], wiring.parts), "", ""]
    if wiring.split_matmuls:
        projections.remake_packed(out, wiring.split_matmuls, with_biases=not wiring.parts)
    return [_projected_anew(out, wiring, place) or _as_it_is_made(out, wiring, place) for place in range(3)]


def _as_it_is_made(out: Emitter, wiring: Wiring, place: int) -> str:
    operand = wiring.operands[place]
    if wiring.parts:
        return operand.stretched(out, wiring.parts[place].unbiased)
    return (replace(operand, rotary=None) if wiring.rotates_inside else operand).emit(out, wiring.rotary_op)


def _projected_anew(out: Emitter, wiring: Wiring, place: int) -> str:
    """The operand, if its matmul is packed or its source is stretched, which all layers then share."""
    operand = wiring.operands[place]
    matmul, part = projections.sole_matmul(out.view, operand), projections.projection(out.view, operand)
    if matmul is None or part is None or wiring.split_matmuls:
        return ""
    given = matmul.inputs[0]
    source = operand.stretched(out, given)
    if matmul in wiring.memory.get(given, ()):
        return projections.one_of_packed(out, matmul, wiring.memory[given], source, with_biases=not wiring.parts)
    if source == given:
        return ""
    result = projections.made_from(out, matmul, source)
    return out.op("Add", result, part.bias) if part.bias and not wiring.parts else result


def _sizes(out: Emitter, attention: Attention, wiring: Wiring, data: list[str]) -> OpSizes:
    queries_axis, keys_axis = (2 if operand.axes == SPLIT else 1 for operand in wiring.operands[:2])
    queries, keys = attention.queries.sizes, data[0] if wiring.matmuls or wiring.packed else data[1]
    own = {
        "batch": (queries["B"], TensorAxis(data[0], 0)),
        "queries": (queries["S"], TensorAxis(data[0], queries_axis)),
        "keys": (queries["S"] if wiring.caches else attention.keys.sizes["S"], TensorAxis(keys, keys_axis)),
    }
    first = min((attention.node, *wiring.absorbs), key=out.view.once(node_order).__getitem__)
    return OpSizes(out, first, own, wiring.caches[0].inputs[0] if wiring.caches else "")


def _grouped_inputs(out: Emitter, attention: Attention, wiring: Wiring, sizes: OpSizes) -> list[str]:
    """The place of each sequence's last key, the number of keys, and the tables of a rotary embedding."""
    batch, keys, rotary = attention.queries.sizes["B"], attention.keys.sizes["S"], wiring.operands[0].rotary

    def last_keys() -> str:
        """A Range reads its ends on the host, and writes on the card, so that no Memcpy node is needed."""
        end, one = out.shared(("key count", keys), count), out.constant(1, np.int32)
        return out.op("Expand", out.op("Range", out.op("Sub", end, one), end, one), sizes.batch())

    def count() -> str:
        return out.cast(out.reshape(sizes.key_count(), []), TensorProto.INT32)

    counts = [out.shared(("last keys", batch, keys), last_keys), out.shared(("key count", keys), count)]
    return [*counts, *angle_tables(out, rotary, sizes, keys)] if rotary and wiring.rotates_inside else counts


def _attributes(attention: Attention, wiring: Wiring, masking: MaskInputs) -> dict[str, Any]:
    queries, keys, _ = wiring.operands
    heads, key_heads = attention.queries.sizes["H"], keys.stop.layout.sizes["H"] * keys.repeats
    attributes: dict[str, Any] = {"scale": total_scale(attention, wiring)}
    if wiring.op == GROUPED:
        attributes.update(num_heads=heads, kv_num_heads=key_heads, do_rotary=int(wiring.rotates_inside))
    elif wiring.op != STANDARD:
        attributes["num_heads"] = heads
    elif queries.axes != SPLIT:
        attributes.update(q_num_heads=heads, kv_num_heads=key_heads)
    if masking.causal and wiring.op != GROUPED:
        attributes["is_causal" if wiring.op == STANDARD else "unidirectional"] = 1
    if masking.window:
        attributes["local_window_size"] = masking.window
    if attention.softcap:
        attributes["softcap"] = attention.softcap
    if masking.lengths:
        attributes["mask_filter_value"] = max((-1e30, *attention.mask.masking_levels))  # finite, even if added twice
    return attributes
