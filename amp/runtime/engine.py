"""What a runtime made of a model. The worker sends it, so it imports nothing that needs onnx."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


class Profile(NamedTuple):
    """What the samples show of each input. An engine is built for a range of sizes."""

    shapes: dict[str, list[tuple[int, ...]]]
    integers: dict[str, list[Any]]
    """The values of small integer inputs, which may be sizes."""


@dataclass(frozen=True)
class Engine:
    builder: str
    """Such as "TensorRT-RTX 1.7.1"."""
    device: str
    """What it was built for, such as "SM 89"."""
    layers: int
    """Those that compute or move data."""
    fused_attentions: int
    products: int
    """Layers that multiply matrices or convolve. A fused attention is one."""
    fp32_products: int
    ran: bool = False
    """Whether the verdict comes from running it."""
    is_native: bool = True
    """False if the device only emulates the model's 16-bit format."""

    def describe(self) -> str:
        return (
            f"{self.builder} built it for {self.device}{'' if self.ran else ', and nothing ran there'}: "
            f"{self.layers} layers, {self.fused_attentions} fused attentions, "
            f"{self.fp32_products} of {self.products} products in fp32"
        )
