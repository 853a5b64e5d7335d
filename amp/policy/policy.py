"""Everything that the user asks of a conversion, as one checked value."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import translate
from functools import cache

from amp.choices import IoMode, Level
from amp.errors import InputError, suggestion, unknown
from amp.graph.nodes import Node
from amp.graph.patterns.state import Pair
from amp.graph.view import View
from amp.model.formats import Format
from amp.policy.lists import Lists
from amp.policy.targets import Target
from amp.settings import Precision

_SUGGESTED_FROM = 5000  # nodes; comparing a misspelt name with more takes long


@dataclass(frozen=True)
class Policy:
    fmt: Format
    lists: Lists
    target: Target
    precision: Precision
    bits: int | None = None
    """The fewest that a weight may get, if weights are quantised."""

    def __post_init__(self) -> None:
        if not self.target.computes_in(self.fmt.name) and not self.stores_weights:
            raise InputError(
                f"target {self.target.name} has no {self.fmt.name} kernels; "
                "choose another --dtype, or --level weights to store the weights alone in 16 bits"
            )
        if self.bits and not any(each.bits == self.bits for each in self.target.quantised.formats):
            raise InputError(
                f"--bits {self.bits}: the table of target {self.target.name} has no such format that is known to run "
                "fast there; choose another --target, or add [[quantised.formats]] to a target file of your own"
            )

    @property
    def keeps_computation(self) -> bool:
        """Whether only the way in which weights are stored may change."""
        return self.level is Level.WEIGHTS and not self.bits

    @property
    def level(self) -> Level:
        return self.precision.level

    @property
    def stores_weights(self) -> bool:
        """Whether the weights of fp32 nodes are stored in 16 bits."""
        return self.precision.low_weights or self.level is Level.WEIGHTS or self.target.store_weights

    def keeps(self, node: Node) -> str | None:
        """The pattern of --keep-fp32 that names the node."""
        return _first_match(self.precision.keep_fp32, node)

    def forces(self, node: Node) -> str | None:
        """The pattern of --force-low that names the node."""
        return _first_match(self.precision.force_low, node)

    def low_io(self, names: Sequence[str], pairs: Iterable[Pair] = ()) -> frozenset[str]:
        """Which of these inputs and outputs become 16-bit. A bare mode is the default; then the last match counts.

        A pattern that matches one end of a pair sets both, or the output could not be fed back.
        """
        modes = {}
        pairs = [pair for pair in pairs if set(pair) <= set(names)]
        for pattern, mode in sorted(self.precision.io, key=lambda rule: rule[0] != "*"):
            matched = {name for name in names if matches(pattern, [name])}
            if not matched and pattern != "*":
                raise unknown("fp32 input or output", pattern, names, where="--io")
            matched.update(*(pair for pair in pairs if not matched.isdisjoint(pair)))
            modes.update(dict.fromkeys(matched, mode))
        return frozenset(name for name, mode in modes.items() if mode is IoMode.LOW)

    def check_patterns(self, view: View) -> None:
        for pattern in self.precision.keep_fp32:
            _check_pattern(view, pattern, "--keep-fp32", "--deny")
        for pattern in self.precision.force_low:
            _check_pattern(view, pattern, "--force-low", "--allow")


def _check_pattern(view: View, pattern: str, flag: str, flag_for_ops: str) -> None:
    if any(matches(pattern, node.names) for node in view.nodes):
        return
    if any(pattern == node.op for node in view.nodes):
        raise InputError(f"{flag} {pattern!r} matches no node's name; for an op type, use {flag_for_ops}")
    labels = [node.label for node in view.nodes[:_SUGGESTED_FROM]]
    raise InputError(f"{flag} {pattern!r} matches no node and no node's output{suggestion(pattern, labels)}")


def _first_match(patterns: Iterable[str], node: Node) -> str | None:
    for pattern in patterns:
        if matches(pattern, node.names):
            return pattern
    return None


def matches(pattern: str, names: Iterable[str]) -> bool:
    """A name also matches itself, though it may hold a glob's special characters."""
    glob = _glob(pattern)
    return any(name and (name == pattern or glob.match(name)) for name in names)


@cache
def _glob(pattern: str) -> re.Pattern[str]:
    return re.compile(translate(pattern))
