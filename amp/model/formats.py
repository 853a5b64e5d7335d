"""The 16-bit float formats."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

Array = NDArray[Any]
FLOAT: int = TensorProto.FLOAT
BOOL: int = TensorProto.BOOL
FP32_WHOLE = 2**23
"""Beyond this, every fp32 value is a whole number."""
ENDLESS = 2**31 - 1
"""Exporters write this, or more, for a Slice that has no end and for a Loop that has no count."""


@dataclass(frozen=True)
class Format:
    name: str
    elem_type: int
    schema_name: str
    numpy_type: type
    largest: float
    smallest_normal: float
    smallest: float
    """The smallest subnormal; half of it, or less, rounds to zero."""
    epsilon: float
    tolerance: float
    first_opset: int
    """The first opset in which onnxruntime can Cast to it."""

    def round(self, values: Array) -> Array:
        """Round to nearest even."""
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            return values.astype(self.numpy_type)


FP16 = Format("fp16", TensorProto.FLOAT16, "float16", np.float16, 65504.0, 2.0**-14, 2.0**-24, 2.0**-10, 2e-2, 7)
BF16 = Format(
    "bf16",
    TensorProto.BFLOAT16,
    "bfloat16",
    ml_dtypes.bfloat16,
    (2 - 2.0**-7) * 2.0**127,
    2.0**-126,
    2.0**-133,
    2.0**-7,
    8e-2,
    13,
)
FORMATS = {fmt.name: fmt for fmt in (FP16, BF16)}
LOW_TYPES = {fmt.elem_type: fmt for fmt in (FP16, BF16)}
FLOAT_TYPES = frozenset({FLOAT, TensorProto.DOUBLE, *LOW_TYPES})
WIDE_INTEGERS = frozenset(getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (16, 32, 64))
INTEGERS = WIDE_INTEGERS | {TensorProto.INT8, TensorProto.UINT8}
