"""How long a model may take before it counts as hung: a multiple of what the original took."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from amp.graph.loops import is_open_loop
from amp.model import walk
from amp.model.model import Model
from amp.runtime.providers import CPU

UNMEASURED_SECONDS = 3600.0
"""For the original itself, which has nothing to be held against."""


class Allowance(NamedTuple):
    seconds: float
    times_original: float

    def given(self, original_seconds: float | None) -> float:
        if original_seconds is None:
            return UNMEASURED_SECONDS
        return self.seconds + self.times_original * original_seconds


# Only a real hang waits these out, and a false one would cost a good model its verdict, so they are wide.
_ON_CPU = Allowance(60, 300)
_ON_PROVIDER = Allowance(300, 2000)  # it may compile kernels first, or be a GPU in software
_OPEN_LOOP = Allowance(5, 100)  # here a hang is likely, and its scan outputs fill the memory meanwhile


@dataclass
class Pace:
    """The original's slowest load and slowest run so far, in seconds."""

    load: float | None = None
    run: float | None = None

    def load_limit(self, provider: str) -> float:
        return (_ON_CPU if provider == CPU else _ON_PROVIDER).given(self.load)


def run_allowance(model: Model, provider: str, *, is_twin: bool) -> Allowance:
    if provider != CPU:
        return _ON_PROVIDER
    # The twin meets such a loop first. The file itself may run on fp16 kernels that are very slow.
    has_open_loop = any(map(is_open_loop, walk.nodes(model.proto.graph)))
    return _OPEN_LOOP if has_open_loop and is_twin else _ON_CPU
