"""The attention ops, read into one description, and what a runtime looks at when it picks a kernel for one."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from amp.choices import Word
from amp.graph.patterns.steps import made_by
from amp.graph.shapes.dims import Dim, Dims, terms_of
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model import walk
from amp.model.builder import attribute

STANDARD, JOINED = "Attention", "com.microsoft.Attention"
MULTI_HEAD, GROUPED = "com.microsoft.MultiHeadAttention", "com.microsoft.GroupQueryAttention"
BIAS_PORTS = {STANDARD: 3, JOINED: 5, MULTI_HEAD: 5}
"""For each op that `read_attention` reads, the position of the input that it adds to the scores."""
ALIGNMENT = 8
"""Fused kernels load 128 bits at a time, which are 8 numbers."""


class Trait(Word):
    """What may rule a kernel out. Targets store these spellings."""

    BIAS = "bias"
    ALIGNED = "aligned"
    """The keys are known to be a multiple of 8, and for onnxruntime's own ops the queries too."""
    LENGTHS = "lengths"
    STARTS = "lengths and starts"
    INTEGER_MASK = "integer mask"
    CAUSAL = "causal"
    WINDOW = "window"
    SOFTCAP = "soft cap"
    CACHE = "cache"
    CROSS = "other keys"
    """The keys are not known to be as many as the queries."""
    SPLIT_KEYS = "split keys"
    """The keys come with an axis for the heads."""
    UNEVEN_HEADS = "uneven heads"
    """The values' heads differ in size from the keys'."""
    ODD_HEADS = "odd heads"
    """Their size is no multiple of 8."""
    OWN_SCALE = "own scale"
    """It is not 1 over the root of the head's size."""


class AttentionCall(NamedTuple):
    """An attention op, as far as it decides the kernel."""

    op: str
    traits: frozenset[Trait]
    head_size: int | None

    @classmethod
    def of(cls, op: str, traits: dict[Trait, object], head_size: Dim | None, scale: float | None) -> AttentionCall:
        size = head_size if isinstance(head_size, int) else None
        has_own_scale = scale and size and not math.isclose(scale, size**-0.5, rel_tol=1e-4)
        traits = {**traits, Trait.OWN_SCALE: has_own_scale, Trait.ODD_HEADS: size and size % ALIGNMENT}
        return cls(op, frozenset(trait for trait, holds in traits.items() if holds), size)


def is_aligned(size: Dim | None) -> bool:
    return size is not None and all(factor % ALIGNMENT == 0 for _, factor in terms_of(size))


class KeyMask(Enum):
    """How a mask of integers or booleans says which keys count."""

    FLAGS = auto()
    """Booleans that broadcast to the scores."""
    LENGTHS = auto()
    """A length for each row of the batch."""
    STARTS = auto()
    """The same, followed by where each row's queries and keys start."""
    ROWS = auto()
    """Integers of shape [batch, keys] or [batch, queries, keys]."""


@dataclass(frozen=True)
class FusedAttention:
    """Absent inputs and outputs are empty names."""

    operands: tuple[str, ...]
    """Q, K and V, or the one input that `weight` projects to all three."""
    heads: int | None
    """None if the operands have an axis for the heads."""
    key_heads: int | None
    scale: float | None
    causal: bool
    score_bias: str
    past: tuple[str, ...]
    """Keys and values, or one tensor that stacks them."""
    present: tuple[str, ...]
    mask: str
    padding: KeyMask | None
    filter_value: float | None = None
    """What is added to the scores of padding. None if such keys are left out altogether."""
    weight: str = ""
    bias: str = ""
    """Added to Q, K and V."""
    widths: tuple[int, ...] = ()
    """Of Q, K and V in `weight`, if they differ."""
    softcap: float = 0.0
    lengths: str = ""
    """How many of the keys are in use, where the cache is kept outside the op."""
    window: tuple[int, int] = (-1, -1)
    """How far a query sees to the left and to the right; -1 is no limit."""
    gives_scores: bool = False


def read_attention(view: View, node: NodeProto) -> FusedAttention | None:
    """None for another op, and for packed operands, a shared cache, built-in rotation or an unusual mask."""
    op = walk.op_name(node)
    if op == STANDARD:
        return _standard(view, node)
    return _onnxruntimes(view, node) if op in BIAS_PORTS else None


def read_call(view: View, node: NodeProto) -> AttentionCall | None:
    """None for another op, and for one that amp cannot read."""
    op = walk.op_name(node)
    if op == GROUPED:
        return _grouped_call(view, node)
    attention = read_attention(view, node)
    if attention is None:
        return None
    if attention.weight:
        width = attention.widths[0] * 3 if attention.widths else _shape(view, attention.weight)[-1]
        head_size = value_size = _part(width, 3 * (attention.heads or 0))
        queries = keys = _shape(view, attention.operands[0])
        is_square = True
    else:
        queries, keys, values = (_shape(view, name) for name in attention.operands)
        head_size = _part(queries[-1], 1 if len(queries) == 4 else attention.heads)
        value_size = _part(values[-1], 1 if len(values) == 4 else attention.key_heads)
        is_square = queries[-2] is not None and queries[-2] == keys[-2]
    cached = _shape(view, attention.past[0])[-2] if attention.past else 0
    key_count = None if cached is None or keys[-2] is None else cached + keys[-2]
    traits: dict[Trait, object] = {
        Trait.ALIGNED: is_aligned(key_count) and (op == STANDARD or is_aligned(queries[-2])),
        Trait.STARTS: attention.padding is KeyMask.STARTS,
        Trait.BIAS: attention.score_bias or attention.padding is KeyMask.FLAGS,
        Trait.LENGTHS: attention.padding is KeyMask.LENGTHS,
        Trait.INTEGER_MASK: attention.padding is KeyMask.ROWS,
        Trait.CAUSAL: attention.causal,
        Trait.WINDOW: max(attention.window) >= 0,
        Trait.SOFTCAP: attention.softcap,
        Trait.CACHE: attention.past or any(attention.present),
        Trait.CROSS: attention.past or not is_square,
        Trait.SPLIT_KEYS: len(keys) == 4,
        Trait.UNEVEN_HEADS: head_size and value_size and head_size != value_size,
    }
    return AttentionCall.of(op, traits, head_size, attention.scale)


def _grouped_call(view: View, node: NodeProto) -> AttentionCall:
    query, key, _, past, *_, bias = _padded(node.input, 11)
    heads = attribute(node, "num_heads", 0) + (0 if key else 2 * attribute(node, "kv_num_heads", 0))
    traits: dict[Trait, object] = {
        Trait.BIAS: bias,
        Trait.CAUSAL: attribute(node, "causal", 1),
        Trait.WINDOW: attribute(node, "local_window_size", -1) >= 0,
        Trait.SOFTCAP: attribute(node, "softcap"),
        Trait.CACHE: past,
        Trait.CROSS: past,
    }
    return AttentionCall.of(GROUPED, traits, _part(_shape(view, query)[-1], heads), attribute(node, "scale"))


def _shape(view: View, name: str) -> tuple[Dim | None, ...]:
    """With at least two axes, which are None where they are not known."""
    shape: Dims | tuple[int | None, ...] = symbolic(view).shapes.get(name) or view.shapes.get(name, ())
    return shape if len(shape) > 1 else (None, None)


def _part(width: Dim | None, parts: int | None) -> int | None:
    return width // parts if isinstance(width, int) and parts else None


def _standard(view: View, node: NodeProto) -> FusedAttention:
    query, key, value, mask, past_key, past_value, lengths = _padded(node.input, 7)
    _, present_key, present_value, scores = _padded(node.output, 4)
    is_flags = view.elem(mask) == TensorProto.BOOL
    return FusedAttention(
        operands=(query, key, value),
        heads=attribute(node, "q_num_heads"),
        key_heads=attribute(node, "kv_num_heads"),
        scale=attribute(node, "scale"),
        causal=bool(attribute(node, "is_causal")),
        score_bias="" if is_flags else mask,
        past=(past_key, past_value) if past_key else (),
        present=(present_key, present_value),
        mask=mask if is_flags else "",
        padding=KeyMask.FLAGS if is_flags else None,
        softcap=attribute(node, "softcap", 0.0),
        lengths=lengths,
        window=(attribute(node, "left_window_size", -1), attribute(node, "right_window_size", -1)),
        gives_scores=bool(scores),
    )


def _onnxruntimes(view: View, node: NodeProto) -> FusedAttention | None:
    operands: tuple[str, ...]
    if node.op_type == "Attention":
        source, weight, bias, mask, stacked, score_bias, shared_cache = _padded(node.input, 7)
        operands, past, present = (source,), [stacked], _padded(node.output, 2)[1:]
    else:
        query, key, value, bias, mask, score_bias, *past, shared_cache = _padded(node.input, 9)
        operands, weight, present = (query, key, value), "", _padded(node.output, 3)[1:]
    padding = _padding(view, mask, operands[0]) if mask else None
    if not all(operands) or shared_cache or attribute(node, "do_rotary") or (mask and not padding):
        return None
    return FusedAttention(
        operands=operands,
        heads=attribute(node, "num_heads"),
        key_heads=attribute(node, "num_heads"),
        scale=attribute(node, "scale") or None,
        causal=bool(attribute(node, "unidirectional")),
        score_bias=score_bias,
        past=tuple(filter(None, past)),
        present=tuple(present),
        mask=mask,
        padding=padding,
        filter_value=attribute(node, "mask_filter_value", -10000.0),  # onnxruntime's default
        weight=weight,
        bias=bias,
        widths=tuple(attribute(node, "qkv_hidden_sizes", ())),
        gives_scores=any(node.output[3:]),
    )


def _padding(view: View, mask: str, query: str) -> KeyMask | None:
    if made_by(view, mask, "com.microsoft.EmbedLayerNormalization") or _counts_keys(view, mask):
        return KeyMask.LENGTHS
    if _has_starts(view, mask):
        return KeyMask.STARTS
    if len(view.shapes.get(mask, ())) in (2, 3):
        return KeyMask.ROWS
    shapes = symbolic(view).shapes
    shape = shapes.get(mask) or view.shapes.get(mask, ())
    if len(shape) == 1:  # a longer vector holds where the rows start, too
        return KeyMask.LENGTHS if shape == shapes.get(query, ())[:1] else None
    return KeyMask.ROWS if len(shape) in (2, 3) else None


def _has_starts(view: View, mask: str) -> bool:
    """Whether it is the lengths, and the places where the rows of queries and of keys start, as amp joins them."""
    cast = made_by(view, mask, "Cast")
    joined = made_by(view, cast.inputs[0], "Concat") if cast else None
    return joined is not None and [bool(made_by(view, name, "Range")) for name in joined.inputs] == [False, True, True]


def _counts_keys(view: View, mask: str) -> bool:
    total = made_by(view, mask, "ReduceSum")
    return total is not None and not attribute(total.proto, "keepdims", 1) and len(view.shapes.get(mask, (0,))) == 1


def _padded(names: Iterable[str], count: int) -> list[str]:
    return [*names, *[""] * count][:count]
