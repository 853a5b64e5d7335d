"""The interface of a fusion: it finds matches in a view, and offers for each the lowerings that it could take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from amp.choices import Padding, Word
from amp.graph.assumptions import Assumption
from amp.graph.nodes import Node
from amp.graph.view import View
from amp.policy.targets import Fusion
from amp.prepare.editing import Emitter
from amp.prepare.record import LoweringId


class Kind(Word):
    ATTENTION = "attention"
    NORM = "norm"
    BATCH_NORM = "batch norm"
    ACTIVATION = "activation"
    ROTARY = "rotary embedding"
    MASK = "mask"
    CONSTANT = "constant"
    SHORTCUT = "shortcut"


@dataclass(frozen=True)
class Lowering:
    """One way to compute a match's result."""

    id: LoweringId
    build: Callable[[Emitter], object]
    """Emits nodes that make the match's result anew. What is then read no more is removed."""
    ops: tuple[str, ...] = ()
    """The fused ops that it needs, the main one first."""
    absorbs: Sequence[Node] = ()
    """Nodes that it takes in beside those of the match."""
    suits: Callable[[Fusion], bool] = lambda target: True
    cost: Callable[[Fusion, str], tuple[int, ...]] = lambda target, dtype: ()
    """The lowest is taken. Among equals, the target's order of ops decides, and then the order of the lowerings."""
    last_resort: bool = False
    assumes: tuple[Assumption, ...] = ()
    """If a sample contradicts one, the next lowering is taken. Otherwise the result states them."""
    padding: Padding = Padding.ANY
    """What the user must have said of the masks, at the least."""
    branches: bool = False
    """Whether it decides at run time, with an If. That is not done once the user has said how inputs are padded."""
    with_fallbacks: Callable[[], Iterable[Lowering]] | None = None
    """If it needs a second way for the other inputs: itself with each of those, priced by that way."""


@dataclass(frozen=True)
class Match:
    kind: Kind
    result: str
    """The value that is made anew, by which a plan names the match."""
    nodes: Sequence[Node]
    """The first gives the match its name in reports."""
    lowerings: Sequence[Lowering] = ()
    """Of those with one main op, the best comes first."""
    obstacle: str = ""
    """Why there is no lowering."""


Finder = Callable[[View], Iterable[Match]]


class Obstacle(Exception):
    """Raised by a matcher that has recognised its pattern and cannot fuse it; the message says why."""
