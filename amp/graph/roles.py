"""What each input of a model is, inferred once from what the graph does with it.

A name only breaks a tie, where the graph treats two readings of an input alike.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from amp.graph.masks.flags import flag_inputs
from amp.graph.masks.reach import MASKING
from amp.graph.nodes import Node
from amp.graph.ops import ATTENTIONS, DOT_PRODUCTS, INTEGER_PRODUCTS, MOVES, RECURRENT
from amp.graph.patterns.state import Pair, cache_axis, find_pairs
from amp.graph.patterns.steps import scalar
from amp.graph.view import View
from amp.model.builder import attribute
from amp.model.formats import BOOL, FLOAT_TYPES, INTEGERS

_LAYERS = DOT_PRODUCTS | INTEGER_PRODUCTS
_ORDERINGS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# For ops that look things up: the position of each input of ids, and of its table.
_TABLES = {"Gather": {1: 0}, "com.microsoft.EmbedLayerNormalization": {0: 2, 1: 4}}
_MOST_SEGMENTS = 4  # a table with more rows is not one of token types


@dataclass(frozen=True)
class Roles:
    state: tuple[Pair, ...]
    """The outputs that the caller feeds back, with their inputs."""
    caches: Mapping[str, int]
    """The state inputs that grow with each step, as a KV cache does, each with its time axis."""
    masks: tuple[str, ...]
    """They say which tokens count, in any shape and spelling."""
    padding_masks: tuple[str, ...]
    """The masks of [batch, tokens], with 1 for a token and 0 for padding."""
    ids: Mapping[str, int]
    """The integers that are looked up, each with the rows of its smallest table."""
    segments: tuple[str, ...]
    """The ids of a tiny table, such as token types."""
    positions: tuple[str, ...]
    """Integers that count on from step to step: one for each token, or a single offset."""
    lengths: tuple[str, ...]
    switches: tuple[str, ...]
    """Booleans that pick the branch of an If which reads the cache."""
    tokens: str | None
    """The input of [batch, tokens, ...] that brings the new tokens to the cache, as ids or as features."""
    context: frozenset[str]
    """The inputs of another sequence than the cache's, such as an encoder's results and their mask."""


def roles_of(view: View) -> Roles:
    return view.once(_infer)


def _infer(view: View) -> Roles:
    state = find_pairs(view)
    caches = {pair.input: axis for pair in state if (axis := cache_axis(view, pair)) is not None}
    inputs = [value.name for value in view.root.graph.input if value.name not in view.defaults]
    context = frozenset(inputs) - caches.keys() - _own_sequence(view, caches) if caches else frozenset[str]()
    uses = [_Uses(view, name) for name in inputs if name not in (pair.input for pair in state)]

    masks = [use for use in uses if use.is_mask()]
    others = [use for use in uses if use not in masks]
    ids = {use.name: rows for use in others if (rows := use.table_rows())}
    own = [use for use in others if use.name not in context]
    tokens = _tokens(view, [use for use in own if use.rank > 1], ids) if caches else None
    segments = [name for name, rows in ids.items() if rows <= _MOST_SEGMENTS and name != tokens]
    counts = [use for use in own if use.elem in INTEGERS and use.name not in (tokens, *segments)]
    # A table of positions is read like any other, so without a cache or an angle only the name can tell.
    positions = [use for use in counts if caches or (use.rank == 2 and (use.is_angle() or "position" in use.name))]
    return Roles(
        state=state,
        caches=caches,
        masks=tuple(use.name for use in masks),
        padding_masks=tuple(use.name for use in masks if use.rank == 2 and use.keeps_with_ones()),
        ids=ids,
        segments=tuple(segments),
        positions=tuple(use.name for use in positions),
        lengths=tuple(use.name for use in counts if use not in positions and use.is_length()),
        switches=tuple(use.name for use in others if caches and use.elem == BOOL and use.is_read_by("If")),
        tokens=tokens,
        context=context,
    )


def _own_sequence(view: View, caches: Mapping[str, int]) -> set[str]:
    """All that the first attention on a cache reads. A decoder turns to its encoder only after that."""
    reached = view.downstream(caches)
    attentions = (node for node in view.nodes if node.op == "Softmax" or node.op in ATTENTIONS)
    first = next((node for node in attentions if not reached.isdisjoint(node.inputs)), None)
    return view.upstream(first.inputs) if first else set(view.types)


def _tokens(view: View, candidates: list[_Uses], ids: Mapping[str, int]) -> str | None:
    """The ids that the model predicts, or else its features, or else the ids of its largest table."""
    widths = {size for value in view.root.graph.output for size in view.shapes.get(value.name, ())[-1:]}

    def likelihood(use: _Uses) -> tuple[bool, bool, int]:
        return ids.get(use.name, 0) in widths, use.elem in FLOAT_TYPES, ids.get(use.name, 0)

    return max(candidates, key=likelihood).name if candidates else None


def _attention_inputs(view: View) -> set[str]:
    """All that reaches the scores of an attention with no layer in between."""
    starts = [name for node in view.nodes if node.op in ATTENTIONS for name in node.inputs[3:]]
    weights = view.upstream(
        (node.inputs[0] for node in view.nodes if node.op in ("MatMul", "Einsum")),
        lambda step: step.node.op not in _LAYERS,
    )
    starts += [node.inputs[0] for node in view.nodes if node.op == "Softmax" and node.outputs[0] in weights]
    return view.upstream(starts, lambda step: step.node.op not in _LAYERS)


class _Uses:
    """What reads one input, behind the nodes that only move or cast it."""

    def __init__(self, view: View, name: str) -> None:
        self._view, self.name = view, name
        self.elem, self.rank = view.elem(name), len(view.shapes.get(name, ()))

        def copies(node: Node, source: str) -> bool:
            return (node.op == "Cast" or node.op in MOVES) and source == node.inputs[0] and node.op != "Where"

        self._same = view.downstream([name], lambda step: not step.node.bodies and copies(step.node, step.source))

    def _readers(self) -> Iterator[tuple[Node, int]]:
        for value in self._same:
            yield from ((node, node.inputs.index(value)) for node in self._view.readers.get(value, []))

    def is_read_by(self, *ops: str) -> bool:
        return any(node.op in ops for node, _ in self._readers())

    def is_mask(self) -> bool:
        if self.name in flag_inputs(self._view):
            return True
        is_number = self.table_rows() or self.is_angle() or self.is_read_by(*_LAYERS - ATTENTIONS, "Softmax")
        if self.rank < 2 or is_number:
            return False
        if self.elem == BOOL:
            return not self.is_read_by("If")
        is_in_scores = self.name in self._view.once(_attention_inputs) and not self.is_read_by(*_ORDERINGS)
        return is_in_scores or "mask" in self.name.lower()  # a factor in a pooling may be a mask or a weight

    def keeps_with_ones(self) -> bool:
        """Not so a bias, which keeps with 0, nor flags that are true for padding."""
        if self.elem in FLOAT_TYPES and self.is_read_by("Add"):
            return False
        fills = (scalar(self._view, node.inputs[1]) for node, at in self._readers() if node.op == "Where" and not at)
        return self.elem != BOOL or all(fill is None or fill > MASKING for fill in fills)

    def table_rows(self) -> int | None:
        tables = ((node, _TABLES.get(node.op, {}).get(position)) for node, position in self._readers())
        shapes = ((node, self._view.shapes.get(node.inputs[table])) for node, table in tables if table is not None)
        rows = (shape[attribute(node.proto, "axis", 0)] for node, shape in shapes if shape)
        return min(filter(None, rows), default=None)

    def is_angle(self) -> bool:
        """Whether it turns a rotary embedding, or a sinusoid. A matmul with the frequencies is no layer."""
        view = self._view
        if self.elem not in INTEGERS:
            return False
        products = {name for node, _ in self._readers() if node.op in ("MatMul", "Mul") for name in node.outputs}
        angles = view.downstream(products, lambda step: step.node.op in MOVES or step.node.op == "Cast")
        readers = (node.op for name in (*angles, *self._same) for node in view.readers.get(name, []))
        return any(op in ("Sin", "Cos") or op.endswith("RotaryEmbedding") for op in readers)

    def is_length(self) -> bool:
        return self.rank < 2 and self.is_read_by(*_ORDERINGS, *RECURRENT)
