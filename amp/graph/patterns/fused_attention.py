"""The three attention ops, read into one description."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from onnx import NodeProto, TensorProto

from amp.graph.patterns.steps import made_by
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model import walk
from amp.model.builder import attribute

BIAS_PORTS = {"Attention": 3, "com.microsoft.Attention": 5, "com.microsoft.MultiHeadAttention": 5}
"""For each op that is read here, the position of the input that it adds to the scores."""

_FILTER_VALUE = -10000.0  # onnxruntime's default


class Padding(Enum):
    """How a mask of integers or booleans says which keys count."""

    FLAGS = auto()
    """Booleans that broadcast to the scores."""
    LENGTHS = auto()
    """A length for each row of the batch."""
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
    padding: Padding | None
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
    if op == "Attention":
        return _standard(view, node)
    return _onnxruntimes(view, node) if op in BIAS_PORTS else None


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
        padding=Padding.FLAGS if is_flags else None,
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
        filter_value=attribute(node, "mask_filter_value", _FILTER_VALUE),
        weight=weight,
        bias=bias,
        widths=tuple(attribute(node, "qkv_hidden_sizes", ())),
        gives_scores=any(node.output[3:]),
    )


def _padding(view: View, mask: str, query: str) -> Padding | None:
    if made_by(view, mask, "com.microsoft.EmbedLayerNormalization"):
        return Padding.LENGTHS
    if len(view.shapes.get(mask, ())) in (2, 3):
        return Padding.ROWS
    shapes = symbolic(view).shapes
    shape = shapes.get(mask) or view.shapes.get(mask, ())
    if len(shape) == 1:  # a longer vector holds where the rows start, too
        return Padding.LENGTHS if shape == shapes.get(query, ())[:1] else None
    return Padding.ROWS if len(shape) in (2, 3) else None


def _padded(names: Iterable[str], count: int) -> list[str]:
    return [*names, *[""] * count][:count]
