"""A target's [fusion] table: the fused ops that amp may emit for it, and what their kernels take."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from amp.policy.dispatch import AttentionKernel, read_kernels
from amp.policy.tables import check_keys, check_strings

_STANDARD_FUSED = ("Attention", "LayerNormalization", "RMSNormalization", "RotaryEmbedding", "Gelu", "Swish")


@dataclass(frozen=True)
class Fusion:
    fp16: tuple[str, ...] = _STANDARD_FUSED
    """The fused ops that amp may emit. Where several would serve, the first is the fastest."""
    bf16: tuple[str, ...] = _STANDARD_FUSED
    integer_masks: bool = False
    """Whether onnxruntime's own attention ops take a mask of integers there."""
    square_bias: bool = False
    """Whether they take a bias only where the keys are known to be a multiple of 8 whenever the queries are."""
    split_heads: bool = False
    """Whether the standard Attention wants four axes, and takes neither a cache nor grouped keys."""
    raises_opset: bool = False
    """Whether amp raises the opset by itself, where only the standard Attention reaches a fast kernel."""
    opset: int = 0
    """The opset to which amp raises an older model that spells its norms out, since the runtime prefers one op."""
    own_attention: bool = False
    """Whether the runtime fuses decomposed attention itself."""
    fp32_residuals: bool = False
    """Whether it fuses the Casts around a transformer's norms and sums, so that those stay fp32 at no cost in time."""
    packs_projections: bool = False
    """Whether a decoding step is faster with one matmul for Q, K and V, and a Split, than with three matmuls."""
    kernels: tuple[AttentionKernel, ...] = ()
    """The kernels behind the attention ops, in the order in which the runtime tries them."""

    def ops(self, dtype: str) -> tuple[str, ...]:
        return self.fp16 if dtype == "fp16" else self.bf16


def read_fusion(given: Mapping[str, Any], where: str, spelt: Callable[[str], str]) -> Fusion:
    """`spelt` checks an op's name."""
    kinds = {"bool": bool, "int": int}
    check_keys(given, {known.name: kinds.get(str(known.type), list) for known in fields(Fusion)}, where)
    values: dict[str, Any] = dict(given)
    for name, value in given.items():
        if name == "kernels":
            values[name] = read_kernels(value, where, spelt)
        elif isinstance(value, list):
            values[name] = tuple(map(spelt, check_strings(value, f"{where}: {name}")))
    return Fusion(**values)
