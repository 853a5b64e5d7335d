"""Everything that the user asks of a conversion, as one checked value."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import translate
from functools import cache

from amp.errors import InputError, unknown
from amp.graph.nodes import Node
from amp.model.formats import Format
from amp.policy.lists import Lists
from amp.policy.tables import choose
from amp.policy.targets import Target

LEVELS = ("conservative", "balanced", "aggressive", "weights")


@dataclass(frozen=True)
class Policy:
    form: Format
    level: str
    lists: Lists
    target: Target
    keep_fp32: tuple[str, ...] = ()
    force_low: tuple[str, ...] = ()
    io: tuple[tuple[str, str], ...] = ()
    """Patterns, each with "keep" or "low". The last that matches counts."""
    low_weights: bool = False
    fuse_norms: bool = True
    freeze_initializers: bool = False

    def __post_init__(self) -> None:
        choose("level", self.level, LEVELS)
        for _, mode in self.io:
            choose("io mode", mode, ("keep", "low"))
        if not self.target.computes_in(self.form.name) and not self.stores_weights:
            raise InputError(
                f"target {self.target.name} has no {self.form.name} kernels; "
                "choose another --dtype, or --level weights to store the weights alone in 16 bits"
            )

    @property
    def stores_weights(self) -> bool:
        """Whether the weights of fp32 nodes are stored in 16 bits."""
        return self.low_weights or self.level == "weights" or self.target.store_weights

    def low_io(self, names: Sequence[str]) -> frozenset[str]:
        """Which of the model's fp32 inputs and outputs become 16-bit."""
        modes = {}
        for pattern, mode in self.io:
            matched = [name for name in names if matches(pattern, [name])]
            if not matched and pattern != "*":
                raise unknown("fp32 input or output", pattern, names, where="--io")
            modes.update(dict.fromkeys(matched, mode))
        return frozenset(name for name, mode in modes.items() if mode == "low")


def io_rules(io: str | Mapping[str, str] | Iterable[str]) -> tuple[tuple[str, str], ...]:
    """From "low", ["past*=low"] or {"past*": "low"}. A bare mode is the default, wherever it stands."""
    if isinstance(io, Mapping):
        rules = list(io.items())
    else:
        rules = [(name or "*", mode) for name, _, mode in (item.rpartition("=") for item in as_tuple(io))]
    return tuple(sorted(rules, key=lambda rule: rule[0] != "*"))


def as_tuple(value: str | Iterable[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def matches(pattern: str, names: Iterable[str]) -> bool:
    """A name also matches itself, though it may hold a glob's special characters."""
    glob = _glob(pattern)
    return any(name and (name == pattern or glob.match(name)) for name in names)


def matches_node(pattern: str, node: Node) -> bool:
    return matches(pattern, node.names)


@cache
def _glob(pattern: str) -> re.Pattern[str]:
    return re.compile(translate(pattern))
