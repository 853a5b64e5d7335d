"""The formats in which a target runs weights of 8 and 4 bits fast. A target's [[quantised.formats]] lists them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from amp.choices import Word
from amp.codec import decode
from amp.errors import InputError
from amp.policy.tables import check_keys

HOLD_THEIR_WEIGHTS = frozenset({"com.microsoft.Attention", "com.microsoft.EmbedLayerNormalization"})
"""Fused ops that take a matmul or a table in, and only as floats. With --bits, the next best lowering is used."""


class Use(Word):
    """What a node does with a weight."""

    MATMUL = "matmul"
    """The second operand of a plain MatMul or Gemm, with two axes."""
    TABLE = "table"
    """Its rows are looked up, as an embedding table's are."""
    OTHER = "other"
    """Convolutions, recurrent ops and all other dot products."""


class Storage(Word):
    PACKED = "packed"
    """MatMulNBits and GatherBlockQuantized read the integers as they are."""
    DEQUANTIZE = "DequantizeLinear"
    CAST = "Cast"
    """A Cast and a Mul, which the runtime folds when it loads the model, or merges with the reader."""


@dataclass(frozen=True)
class WeightFormat:
    """Integers around zero, with a scale for each block of a row."""

    uses: frozenset[Use]
    bits: int
    storage: Storage
    block: int = 0
    """How many inputs share a scale; 0 for all of them."""
    accuracy_level: int = 0
    """MatMulNBits' attribute. At 4, the kernel rounds its activations to 8 bits too."""
    only_decoders: bool = False
    """Whether it is fast only for the few rows of a step on top of a KV cache."""

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise ValueError(f"bits must be 4 or 8, not {self.bits}")
        if self.storage is Storage.CAST and self.bits != 8:
            raise ValueError("the storage Cast takes 8 bits")
        if self.block not in (16, 32, 64, 128, 256) and (self.block or self.storage is Storage.PACKED):
            raise ValueError(f"block must be a power of two from 16 to 256, not {self.block}")
        if self.storage is Storage.PACKED and Use.OTHER in self.uses:
            raise ValueError("only matmuls and tables can be packed")

    @property
    def first_opset(self) -> int:
        if self.storage is not Storage.DEQUANTIZE:
            return 0
        return 21 if self.block or self.bits == 4 else 19


@dataclass(frozen=True)
class Quantised:
    formats: tuple[WeightFormat, ...] = ()
    """For each number of bits, a weight gets the first one that serves all its readers."""
    computes_in_fp32: bool = False
    """Whether 16-bit arithmetic would only slow a quantised model down."""


def read_quantised(table: Mapping[str, Any], where: str) -> Quantised:
    check_keys(table, {"formats": list, "computes_in_fp32": bool}, where)
    keys = {"uses": list, "bits": int, "storage": str, "block": int, "accuracy_level": int, "only_decoders": bool}
    try:
        quantised: Quantised = decode(Quantised, dict(table), "quantised")
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error
    for entry in table.get("formats", ()):
        check_keys(entry, keys, where)
    return quantised
