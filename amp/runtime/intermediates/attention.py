"""An attention op in elementary ops: its projections, its scores, and the scores plus their bias."""

from __future__ import annotations

from typing import NamedTuple

from onnx import NodeProto

from amp.graph.patterns.fused_attention import FusedAttention, KeyMask, read_call
from amp.model.builder import Builder
from amp.model.formats import ENDLESS, FLOAT
from amp.policy.dispatch import FP32_SCORES, UNSCALED_SCORES, reachable
from amp.policy.targets import Intermediates
from amp.runtime.intermediates.kernel import Kernel

_LOWEST = -3.4028234663852886e38


class _Losses(NamedTuple):
    """Where the kernel loses digits. The defaults are the op's definition."""

    stores_scores: bool = True
    stores_unscaled: bool = False
    sums_in_fp16: bool = False


def write_attention(kernel: Kernel, node: NodeProto, attention: FusedAttention, inside: Intermediates) -> None:
    """All tensors in between are [batch, heads, length, size], whichever way the op gets them."""
    out = kernel.out
    query, key, value = _operands(kernel, attention)
    new_keys = _size(out, key, 2)
    key, value = _with_cache(out, attention, key, value)
    past_length = out.op("Sub", _size(out, key, 2), new_keys)
    if attention.heads is None or attention.heads != attention.key_heads:
        key, value = (_for_each_head(out, name, query) for name in (key, value))

    losses = _losses(kernel, node, inside)
    scores = _scores(kernel, attention, losses, query, key)
    weights = kernel.store(_weights(out, attention, scores, past_length))
    mixed = kernel.matmul(weights, value, sums_in_fp16=losses.sums_in_fp16)
    _join_heads(out, mixed, attention.operands[0], node.output[0])
    if attention.gives_scores:
        beside = out.keep(node)
        beside.output[:3] = [name and out.names.fresh("amp_unused") for name in node.output[:3]]


def _losses(kernel: Kernel, node: NodeProto, inside: Intermediates) -> _Losses:
    """The worst of the kernels that the op may get, on any card and any input."""
    call = read_call(kernel.view, node) if inside.attention else None
    kernels = reachable(inside.attention, call, kernel.fmt.name) if call else set()
    if not kernels:
        return _Losses()
    ways = {each.scores for each in kernels}
    return _Losses(ways != {FP32_SCORES}, UNSCALED_SCORES in ways, any(each.sums_in_fp16 for each in kernels))


def _operands(kernel: Kernel, attention: FusedAttention) -> list[str]:
    out, counts = kernel.out, (attention.heads, attention.key_heads, attention.key_heads)
    if attention.weight:
        joined = kernel.hold(kernel.matmul(attention.operands[0], attention.weight))
        if attention.bias:
            joined = kernel.hold(out.op("Add", joined, attention.bias))
        return [_split_heads(out, part, attention.heads) for part in _three_parts(out, joined, attention.widths)]
    operands = [_split_heads(out, name, count) for name, count in zip(attention.operands, counts, strict=True)]
    return _with_bias(kernel, attention, operands) if attention.bias else operands


def _three_parts(out: Builder, joined: str, widths: tuple[int, ...]) -> list[str]:
    if widths:
        middle = widths[0] + widths[1]
        return [out.slice(joined, 2, *span) for span in ((0, widths[0]), (widths[0], middle), (middle, ENDLESS))]
    stacked = out.reshape(joined, [0, 0, 3, -1])
    return [out.op("Gather", stacked, out.ints(part), axis=2) for part in range(3)]


def _with_bias(kernel: Kernel, attention: FusedAttention, operands: list[str]) -> list[str]:
    out, start, biased = kernel.out, kernel.out.ints(0), []
    for given, operand in zip(attention.operands, operands, strict=True):
        shape = out.op("Concat", _size(out, operand, 1), out.ints([1]), _size(out, operand, 3), axis=0)
        width = out.op("ReduceProd", shape, keepdims=0)
        bias = out.op("Gather", attention.bias, out.op("Add", out.positions(width), start))
        # Keys and values that come with an axis for the heads have their bias already.
        lacks_bias = out.cast(out.op("Equal", out.op("Size", out.op("Shape", given)), out.ints(3)), FLOAT)
        biased.append(kernel.hold(out.op("Add", operand, out.op("Mul", out.op("Reshape", bias, shape), lacks_bias))))
        start = out.op("Add", start, width)
    return biased


def _split_heads(out: Builder, name: str, heads: int | None) -> str:
    """From [batch, length, heads * size]. A tensor that has an axis for the heads already comes out as it is."""
    if heads is None:
        return name
    batch, length = _size(out, name, 0), _size(out, name, -2)
    apart = _heads_apart(out, name)
    within = out.op("Div", out.ints([heads]), apart)
    size = out.op("Div", _size(out, name, -1), within)
    parted = out.op("Transpose", _shaped(out, name, batch, apart, length, within, size), perm=[0, 1, 3, 2, 4])
    return _shaped(out, parted, batch, out.ints([heads]), length, size)


def _join_heads(out: Builder, result: str, query: str, to_name: str) -> None:
    """Give the result the layout that the query came in."""
    batch, heads, length, size = (_size(out, result, axis) for axis in range(4))
    apart = _heads_apart(out, query)
    within = out.op("Div", heads, apart)
    joined = out.op("Transpose", _shaped(out, result, batch, apart, within, length, size), perm=[0, 1, 3, 2, 4])
    shape = out.op("Concat", out.slice(out.op("Shape", query), 0, 0, -1), out.op("Mul", within, size), axis=0)
    out.op("Reshape", joined, shape, to_name=to_name)


def _heads_apart(out: Builder, name: str) -> str:
    """The length of the heads' axis, or 1 where there is none. It is read at run time, as a rank may be unknown."""
    between = out.slice(out.op("Shape", name), 0, 1, -2)
    return out.op("ReduceProd", out.op("Concat", between, out.ints([1]), axis=0))


def _with_cache(out: Builder, attention: FusedAttention, key: str, value: str) -> tuple[str, str]:
    past = list(attention.past)
    if len(past) == 1:
        past = [out.op("Gather", past[0], out.ints(part)) for part in range(2)]
    if past:
        key, value = out.op("Concat", past[0], key, axis=2), out.op("Concat", past[1], value, axis=2)
    if len(attention.present) == 2:
        for name, present in zip((key, value), attention.present, strict=True):
            if present:
                out.op("Identity", name, to_name=present)
    elif attention.present[0]:
        parts = [out.on_axes("Unsqueeze", name, [0]) for name in (key, value)]
        out.op("Concat", *parts, axis=0, to_name=attention.present[0])
    return key, value


def _for_each_head(out: Builder, grouped: str, query: str) -> str:
    heads = _size(out, query, 1)
    group = out.op("Div", heads, _size(out, grouped, 1))
    return out.op("Gather", grouped, out.op("Div", out.positions(out.reshape(heads, [])), group), axis=1)


def _scores(kernel: Kernel, attention: FusedAttention, losses: _Losses, query: str, key: str) -> str:
    out = kernel.out

    def scaled(name: str) -> str:
        if attention.scale is None:
            return out.op("Div", name, out.op("Sqrt", out.cast(_size(out, query, 3), FLOAT)))
        return out.op("Mul", name, out.constant(attention.scale))

    turned = out.op("Transpose", key, perm=[0, 1, 3, 2])
    scores = kernel.matmul(query, turned, sums_in_fp16=losses.sums_in_fp16)
    scores = scaled(kernel.hold(scores) if losses.stores_unscaled else scores)
    if losses.stores_scores:
        scores = kernel.hold(scores)
    if attention.softcap:
        cap = out.constant(attention.softcap)
        scores = out.op("Mul", out.op("Tanh", out.op("Div", scores, cap)), cap)
    if not attention.score_bias:
        return scores
    biased = out.op("Add", scores, _as_long_as(out, attention, attention.score_bias, scores))
    # The sum is not watched: a mask in it may be large, so the overflow hazard works it out from its parts.
    return kernel.store(biased) if losses.stores_scores else biased


def _as_long_as(out: Builder, attention: FusedAttention, mask: str, scores: str) -> str:
    """The standard op lets a mask end before keys that are not in use."""
    if not attention.lengths:
        return mask
    last = out.op("Sub", _size(out, mask, -1), out.ints([1]))
    return out.op("Gather", mask, out.op("Min", _places(out, scores, 3), last), axis=-1)


def _weights(out: Builder, attention: FusedAttention, scores: str, past_length: str) -> str:
    """The Softmax of the scores, over the keys that each query sees."""
    keys = _places(out, scores, 3)
    hidden = _out_of_sight(out, attention, scores, past_length)
    if attention.padding is KeyMask.FLAGS:
        hidden.append(out.op("Not", _as_long_as(out, attention, attention.mask, scores)))
    elif attention.padding:
        if attention.padding is not KeyMask.ROWS:
            lengths = out.reshape(out.op("Gather", attention.mask, _places(out, scores, 0)), [-1, 1, 1, 1])
            kept = out.op("Less", out.cast(keys, FLOAT), out.cast(lengths, FLOAT))
        else:
            rows = _shaped(out, attention.mask, out.ints([0, 1, -1]), _size(out, scores, 3))
            kept = out.op("Greater", out.cast(rows, FLOAT), out.constant(0))
        penalty = out.op("Mul", out.cast(out.op("Not", kept), FLOAT), out.constant(attention.filter_value or 0.0))
        scores = out.op("Add", scores, penalty)
    for flags in hidden:
        scores = out.op("Where", flags, out.constant(float("-inf")), scores)
    weights = out.op("Softmax", scores, axis=3)
    if attention.filter_value is not None or not (attention.mask or attention.score_bias or attention.lengths):
        return weights
    # The standard op gives zeros for a query that sees no key.
    sees_none = out.op("Less", out.reduce("ReduceMax", scores, [3], keepdims=1), out.constant(_LOWEST))
    return out.op("Where", sees_none, out.constant(0), weights)


def _out_of_sight(out: Builder, attention: FusedAttention, scores: str, past_length: str) -> list[str]:
    """Flags for the keys that a query's position, or the length in use, hides from it."""
    hidden, start = [], past_length
    left, right = attention.window[0], 0 if attention.causal else attention.window[1]
    keys = out.cast(_places(out, scores, 3), FLOAT)
    if attention.lengths:
        lengths = out.reshape(attention.lengths, [-1, 1, 1, 1])
        hidden.append(out.op("Not", out.op("Less", keys, out.cast(lengths, FLOAT))))
        start = out.op("Sub", lengths, _size(out, scores, 2))
    if left >= 0 or right >= 0:
        queries = out.op("Add", out.reshape(_places(out, scores, 2), [-1, 1]), start)
        ahead = out.op("Sub", keys, out.cast(queries, FLOAT))
        if right >= 0:
            hidden.append(out.op("Greater", ahead, out.constant(right)))
        if left >= 0:
            hidden.append(out.op("Less", ahead, out.constant(-left)))
    return hidden


def _size(out: Builder, name: str, axis: int) -> str:
    return out.sizes(name, [axis])


def _places(out: Builder, name: str, axis: int) -> str:
    return out.positions(out.sizes(name, axis))


def _shaped(out: Builder, name: str, *sizes: str) -> str:
    return out.op("Reshape", name, out.op("Concat", *sizes, axis=0))
