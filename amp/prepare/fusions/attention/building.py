"""Emitting one fused attention, from a wiring and a way to mask."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from onnx import TensorProto, helper

from amp.graph.patterns.fused_attention import GROUPED, JOINED, MULTI_HEAD, STANDARD
from amp.graph.view import View
from amp.model.formats import FLOAT
from amp.prepare.editing import Emitter
from amp.prepare.fusions.attention import empty_rows, projections
from amp.prepare.fusions.attention.angle_tables import angle_tables
from amp.prepare.fusions.attention.arranging import SPLIT
from amp.prepare.fusions.attention.mask_inputs import MaskInputs, OpSizes
from amp.prepare.fusions.attention.mask_parts import PaddingFlags
from amp.prepare.fusions.attention.matching import Attention
from amp.prepare.fusions.attention.wirings import Wiring
from amp.prepare.fusions.masking import SWALLOWING

_QUERIES, _KEYS, _VALUES = range(3)


def build(out: Emitter, attention: Attention, wiring: Wiring, masking: MaskInputs) -> None:
    mask, axes = attention.mask, wiring.operands[0].axes
    data = _data(out, wiring, masking.empty_sequences)
    sizes = _sizes(out, wiring, data)
    make_integers = masking.lengths or masking.integers
    integers = make_integers(out, sizes) if make_integers else ""
    bias = masking.bias(out, sizes) if masking.bias else ""
    if masking.zeroes_rows and mask.may_swallow:
        data[0] = empty_rows.with_zero_rows(out, data[0], axes, mask, SWALLOWING)

    past = [node.inputs[0] for node in wiring.caches]
    if wiring.op == GROUPED:
        inputs = [*data, *(past or ("", "")), *_grouped_inputs(out, attention, wiring, sizes)]
    else:
        biases = projections.joined_bias(out, wiring.parts) if wiring.parts else ""
        inputs = {
            STANDARD: [*data, bias, *past],
            JOINED: [*data, biases, integers, "", bias],
            MULTI_HEAD: [*data, biases, integers, bias, *past],
        }[wiring.op]
    result = out.op(wiring.op, *inputs, **_attributes(attention, wiring, masking))
    presents = [node.outputs[0] for node in wiring.caches]
    if wiring.op == GROUPED and not presents:  # CUDA's kernel needs somewhere to put the keys
        presents = [out.names.fresh("amp_unused") for _ in range(2)]
        # Without a cache among the inputs, the op's schema does not give their type.
        out.graph.value_info.extend(helper.make_tensor_value_info(name, FLOAT, None) for name in presents)
    out.graph.node[-1].output.extend(presents)

    if masking.zeroes_rows and attention.zeroes_infinite_rows and mask.may_be_infinite:
        result = empty_rows.with_zero_rows(out, result, axes, mask, -math.inf)
    target = attention.result
    attention.arrange_result(out, result, axes)
    out.name_last(target.name, after=out.view.producer[target.name])
    out.annotate(target.name, *presents)


def total_scale(attention: Attention, wiring: Wiring) -> float:
    queries, keys, _ = wiring.operands
    return attention.scale * queries.stop.scale * keys.stop.scale


def can_be_built(view: View, wiring: Wiring, masking: MaskInputs) -> bool:
    if masking.zeroes_rows:  # the queries must have their bias, and be a tensor of their own
        return not wiring.parts
    if not masking.empty_sequences or wiring.op == JOINED or wiring.memory:
        return True
    is_remade = wiring.caches or wiring.split_matmuls
    return not is_remade and projections.sole_matmul(view, wiring.operands[1]) is not None


def _data(out: Emitter, wiring: Wiring, empty: PaddingFlags | None) -> list[str]:
    """The op's first inputs."""
    if wiring.op == JOINED:
        source = wiring.matmuls[0].inputs[0]
        source = empty_rows.averaged_in_one_matmul(out, source, empty) if empty else source
        return [source, projections.joined_weight(out, wiring.matmuls)]
    if wiring.packed:
        return [wiring.packed, "", ""]
    if wiring.matmuls:
        packed = projections.packed_matmul(out, wiring.matmuls, wiring.matmuls[0].inputs[0])
        if any(part.bias for part in wiring.parts):
            packed = out.op("Add", packed, projections.joined_bias(out, wiring.parts))
        return [packed, "", ""]
    if wiring.split_matmuls:
        projections.remake_packed(out, wiring.split_matmuls, with_biases=not wiring.parts)
    return [_projected_anew(out, wiring, place, empty) or _as_it_is_made(out, wiring, place) for place in range(3)]


def _as_it_is_made(out: Emitter, wiring: Wiring, place: int) -> str:
    operand = wiring.operands[place]
    if wiring.parts:
        return operand.stretched(out, wiring.parts[place].unbiased)
    return (replace(operand, rotary=None) if wiring.rotates_inside else operand).emit(out, wiring.rotary_op)


def _projected_anew(out: Emitter, wiring: Wiring, place: int, empty: PaddingFlags | None) -> str:
    """The operand, if its matmul is packed or its source changes. All layers share a change to their source."""
    operand = wiring.operands[place]
    matmul, part = projections.sole_matmul(out.view, operand), projections.projection(out.view, operand)
    if matmul is None or part is None or wiring.split_matmuls:
        return ""
    source = given = matmul.inputs[0]
    if empty and wiring.memory:
        values = projections.sole_matmul(out.view, wiring.operands[_VALUES])
        if values and place != _QUERIES and given == values.inputs[0]:
            source = empty_rows.averaged_where_empty(out, source, empty)
    elif empty and place == _KEYS:
        source = empty_rows.zeroed_where_empty(out, source, empty)
    source = operand.stretched(out, source)
    if matmul in wiring.memory.get(given, ()):
        return projections.one_of_packed(out, matmul, wiring.memory[given], source, with_biases=not wiring.parts)
    if source == given:
        return ""
    result = projections.made_from(out, matmul, source)
    return out.op("Add", result, part.bias) if part.bias and not wiring.parts else result


def _sizes(out: Emitter, wiring: Wiring, data: list[str]) -> OpSizes:
    queries_axis, keys_axis = (2 if operand.axes == SPLIT else 1 for operand in wiring.operands[:2])
    past = wiring.caches[0].inputs[0] if wiring.caches else ""
    keys = data[0] if wiring.matmuls or wiring.packed else data[1]
    return OpSizes(out, data[0], keys, (queries_axis, keys_axis), past)


def _grouped_inputs(out: Emitter, attention: Attention, wiring: Wiring, sizes: OpSizes) -> list[str]:
    """The place of each sequence's last key, the number of keys, and the tables of a rotary embedding."""
    batch, keys, rotary = attention.queries.sizes["B"], attention.keys.sizes["S"], wiring.operands[0].rotary

    def last_keys() -> str:
        last = out.cast(out.op("Sub", sizes.key_count(), out.ints([1])), TensorProto.INT32)
        return out.op("Expand", last, sizes.batch())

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
    if masking.integers or masking.lengths:
        attributes["mask_filter_value"] = max((-1e30, *attention.mask.masking_levels))  # finite, even if added twice
    return attributes
