"""The interface of a runtime: it loads a model, runs it, and describes what it made of it.

A backend is only ever made in a worker process, so it may crash or hang. Every run of amp waits for a worker to
start, so a backend's file imports its runtime only when it is used, and nothing that needs onnx.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, ClassVar, NamedTuple


class Profile(NamedTuple):
    """What the samples show of each input. An engine is built for a range of sizes."""

    shapes: dict[str, list[tuple[int, ...]]]
    integers: dict[str, list[Any]]
    """The values of small integer inputs, which may be sizes."""


@dataclass(frozen=True)
class Load:
    """All that it takes to load a model."""

    content: bytes
    weights_folder: str | None
    """Where the external data that `content` names lies."""
    provider: str
    options: Mapping[str, str]
    """The user's --provider-option."""
    custom_ops: tuple[str, ...]
    profile: Profile
    extended: bool = False
    """Whether onnxruntime's optimiser stops at ORT_ENABLE_EXTENDED, as it does in many applications."""


@dataclass(frozen=True)
class Engine:
    """The layers that a runtime has compiled a model to. Reports hold it."""

    builder: str
    """Such as "TensorRT-RTX 1.7.1"."""
    device: str
    """What it was built for, such as "SM 89"."""
    layers: int
    """Those that compute or move data."""
    fused_attentions: int
    products: int
    """Matmuls and convolutions. A fused attention is one."""
    fp32_products: int
    ran: bool = False
    """Whether the verdict comes from running it."""
    is_native: bool = True
    """False if the device only emulates the model's 16-bit format."""

    @property
    def hides_rounding(self) -> bool:
        """Whether it computes in fp32 what another device would compute in 16 bits."""
        return not self.is_native or self.fp32_products == self.products

    def describe(self) -> str:
        return (
            f"{self.builder} built it for {self.device}{'' if self.ran else ', and nothing ran there'}: "
            f"{self.layers} layers, {self.fused_attentions} fused attentions, "
            f"{self.fp32_products} of {self.products} matmuls in fp32"
        )


@dataclass(frozen=True)
class Description:
    """What a runtime made of a model. A backend fills in what it can tell."""

    engine: Engine | None = None
    cpu_nodes: tuple[str, ...] = ()
    """The nodes that it left to the CPU."""
    ops: Mapping[str, int] = field(default_factory=dict)
    """How often each op type stands in its optimised graph."""
    caveat: str = ""
    """Why a run that passes, with these options, proves too little."""
    advice: str = ""
    """What to try if a run fails with these options."""


class Backend(ABC):
    """Any exception counts as the runtime's refusal of the model, and its text is shown to the user."""

    name: ClassVar[str]
    """For `--provider`, for a target's `builder`, and of amp's extra that installs it."""
    title: ClassVar[str]
    """What reports call it."""
    package: ClassVar[str]
    """The module that it needs."""
    runs: ClassVar[bool] = True
    """False if it can only build, as for a device that need not be there."""

    @classmethod
    def is_installed(cls) -> bool:
        return find_spec(cls.package) is not None

    @abstractmethod
    def __init__(self, load: Load) -> None:
        """Load the model."""

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """All outputs, by name."""
        raise RuntimeError(f"{self.title} builds models, and does not run them")

    @abstractmethod
    def describe(self) -> Description: ...
