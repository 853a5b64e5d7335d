"""The interface of a fusion: it finds matches in a view, and offers for each the forms that it could take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from amp.choices import Word
from amp.graph.nodes import Node
from amp.graph.view import View
from amp.policy.targets import Fusion
from amp.prepare.editing import Emitter


class Kind(Word):
    ATTENTION = "attention"
    NORM = "norm"
    ACTIVATION = "activation"
    ROTARY = "rotary embedding"
    MASK = "mask"
    CONSTANT = "constant"
    SHORTCUT = "shortcut"


@dataclass(frozen=True)
class Form:
    name: str
    """Plans store it, so what it builds must never change."""
    build: Callable[[Emitter], object]
    """Emits nodes that make the match's result anew. What is then read no more is removed."""
    ops: tuple[str, ...] = ()
    """The fused ops that it needs, the main one first."""
    absorbs: Sequence[Node] = ()
    """Nodes that it takes in beside those of the match."""
    suits: Callable[[Fusion], bool] = lambda target: True
    alias: str = ""
    """What version 1 plans call it."""
    last_resort: bool = False
    inexact_rows: bool = False
    """Whether a row of attention that is masked whole comes out finite, but not as in the original."""
    for_exact_rows: bool = False
    """Whether it spends a kernel on such rows."""


@dataclass(frozen=True)
class Match:
    kind: Kind
    result: str
    """The value that is made anew, by which a plan names the match."""
    nodes: Sequence[Node]
    """The first gives the match its name in reports."""
    forms: Sequence[Form] = ()
    """Of those with one main op, the best comes first."""
    obstacle: str = ""
    """Why there is no form."""


Finder = Callable[[View], Iterable[Match]]


class Obstacle(Exception):
    """Raised by a matcher that has recognised its pattern and cannot fuse it; the message says why."""
