"""The ways to hand an attention's queries, keys and values to each op, with what the op takes over."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from amp.graph.nodes import Node
from amp.graph.patterns.fused_attention import GROUPED, JOINED, MULTI_HEAD, STANDARD
from amp.graph.view import View
from amp.prepare.fusions import rotary as rope
from amp.prepare.fusions.attention import projections
from amp.prepare.fusions.attention.heads import Heads, Operand, flat, split
from amp.prepare.fusions.attention.matching import Attention
from amp.prepare.fusions.attention.projections import Projection
from amp.prepare.fusions.attention.stretching import node_order

Memory = Mapping[str, tuple[Node, ...]]
"""For a tensor such as an encoder's states, the matmuls that make the keys and values of cross-attention from it."""


@dataclass(frozen=True)
class Wiring:
    op: str
    operands: tuple[Operand, Operand, Operand]
    caches: tuple[Node, ...] = ()
    """The Concats of the keys and of the values, whose work the op takes over."""
    parts: tuple[Projection, ...] = ()
    """If the biases are added as one, by the op or just before it."""
    matmuls: tuple[Node, ...] = ()
    """If the op makes its operands itself, or takes them side by side from one matmul."""
    packed: str = ""
    """The tensor that holds the operands side by side, if the model has one and the op takes it."""
    split_matmuls: tuple[Node, ...] = ()
    """If one matmul and a Split stand in for three matmuls."""
    memory: Memory = field(default_factory=dict)
    """If the keys and values of several layers come from one matmul."""
    rotates_inside: bool = False
    """Whether the op applies the rotary embedding itself."""
    plain: bool = False
    """Whether it is for the targets that want four axes, no cache and no groups."""

    @property
    def features(self) -> tuple[str, ...]:
        features = {
            "four_axes": self.plain,
            "packed": self.split_matmuls or self.packed or (self.op == GROUPED and self.matmuls),
            "packed_memory": self.memory,
            "biases": self.op == MULTI_HEAD and self.parts,
            "rotary": self.rotary_op or self.rotates_inside,
            "cache": self.caches,
        }
        return tuple(name for name, is_taken in features.items() if is_taken)

    @property
    def rotary_op(self) -> str:
        if self.rotates_inside or not any(operand.rotary for operand in self.operands):
            return ""
        return rope.STANDARD if self.op == STANDARD else rope.CONTRIB

    @property
    def absorbs(self) -> list[Node]:
        nodes = [*self.caches, *self.matmuls, *self.split_matmuls]
        for operand in self.operands:
            nodes += operand.rotary.nodes if operand.rotary else ()
        for part in self.parts:
            nodes += part.nodes
        return nodes

    def as_fallback_of(self, fast: Wiring) -> Wiring | None:
        """This wiring, changed to read the weights as `fast` packs them, so that they are stored once."""
        packs = self.parts or self.matmuls or self.packed or self.split_matmuls or self.memory
        if packs or self.caches != fast.caches:
            return None
        return replace(self, split_matmuls=fast.matmuls or fast.split_matmuls, memory=fast.memory)

    def copies(self, attention: Attention) -> int:
        """How often all the keys are copied on their way to the op: to append to a cache, and to repeat groups."""
        keys = attention.keys
        is_repeated = bool(keys.grouped) and (self.plain or self.op == MULTI_HEAD)
        return is_repeated + (bool((keys.grouped or keys).cache) and not self.caches)


def shared_memory(view: View, cross_attentions: Iterable[Attention]) -> Memory:
    by_source: dict[str, list[Node]] = {}
    for attention in cross_attentions:
        for heads in (attention.keys, attention.values):
            matmul = projections.sole_matmul(view, flat(heads, rotating=False))
            if matmul and matmul.scope is attention.node.scope:
                by_source.setdefault(matmul.inputs[0], []).append(matmul)
    # One matmul and a Split are no fewer launches than two matmuls.
    return {name: group for name, nodes in by_source.items() if len(group := projections.packable(view, nodes)) > 2}


def wirings(view: View, attention: Attention, memory: Memory) -> Iterator[Wiring]:
    """For each op, the one that takes most in comes first."""
    queries, keys, values = attention.queries, attention.keys, attention.values
    yield Wiring(STANDARD, (split(queries), split(keys), split(values)), plain=True)
    ungrouped = keys, values
    if keys.grouped and values.grouped and keys.grouped.sizes["H"] == values.grouped.sizes["H"]:
        ungrouped = keys.grouped, values.grouped
    pairs = {STANDARD: ungrouped, GROUPED: ungrouped} | ({} if attention.softcap else {MULTI_HEAD: (keys, values)})
    for op, pair in pairs.items():
        for caches, new in _with_and_without_cache(view, attention, *pair):
            if op == MULTI_HEAD and caches and keys.sizes["D"] != values.sizes["D"]:
                continue  # its two caches have one size of head
            matmuls = _matmuls_to_split(view, attention, queries, *new, has_cache=bool(caches))
            for rotating in (True, False):
                must_be_flat = op == GROUPED or (op == MULTI_HEAD and bool(caches))
                must_be_flat |= op == MULTI_HEAD and keys.sizes["D"] != values.sizes["D"]  # or CUDA refuses them
                wiring = Wiring(op, _operands(op, queries, new, rotating=rotating, must_be_flat=must_be_flat), caches)
                for way in _with_projections(view, attention, wiring):
                    if matmuls and not way.matmuls:
                        yield replace(way, split_matmuls=matmuls)
                    matmul = projections.sole_matmul(view, way.operands[2])
                    if matmul and matmul in memory.get(matmul.inputs[0], ()) and not way.matmuls:
                        yield replace(way, memory=memory)
                    yield way


def _with_projections(view: View, attention: Attention, wiring: Wiring) -> Iterator[Wiring]:
    found = [projections.projection(view, operand) for operand in wiring.operands]
    parts = tuple(filter(None, found)) if all(found) else ()
    matmuls = projections.packable(view, [projections.matmul_of(view, part) for part in parts])
    is_stretched = any(operand.is_stretched for operand in wiring.operands)
    if matmuls and (is_stretched or matmuls[0].scope is not attention.node.scope):
        matmuls = ()
    is_rotated = any(operand.rotary for operand in wiring.operands)
    if wiring.op == GROUPED:
        if not _fits_grouped(view, wiring):
            return
        wiring = replace(wiring, rotates_inside=_can_rotate_inside(wiring))
        if not (is_stretched or wiring.rotary_op) and (packed := projections.cut_from(view, parts)):
            yield replace(wiring, packed=packed)
        if matmuls and not wiring.rotary_op:
            yield replace(wiring, parts=parts, matmuls=matmuls)
    elif wiring.op == MULTI_HEAD and not is_rotated:
        is_plain = matmuls and matmuls[0].op == "MatMul" and len({part.width for part in parts}) == 1
        if is_plain and not wiring.caches:
            yield replace(wiring, op=JOINED, parts=parts, matmuls=matmuls)
        if any(part.bias for part in parts):
            yield replace(wiring, parts=parts)
    yield wiring


def _fits_grouped(view: View, wiring: Wiring) -> bool:
    queries, keys, values = (operand.stop.layout.sizes for operand in wiring.operands)
    size = queries["D"]
    is_regular = isinstance(size, int) and size % 8 == 0 and values["D"] == size
    return is_regular and keys["S"] == queries["S"] and view.model.opset >= 11


def _can_rotate_inside(wiring: Wiring) -> bool:
    """The op rotates queries and keys by the same angles, and only heads that are a multiple of 16."""
    first, second = (operand.rotary for operand in wiring.operands[:2])
    if first is None or second is None or (first.cos, first.sin) != (second.cos, second.sin):
        return False
    return isinstance(first.shape[3], int) and first.shape[3] % 16 == 0


def _matmuls_to_split(view: View, attention: Attention, *operands: Heads, has_cache: bool) -> tuple[Node, ...]:
    """Where launches and weights take the time: with a cache, or with few bits.

    The branch of a merged decoder that has no cache packs too, so that both read the one packed weight.
    """
    sources = [flat(heads, rotating=True).stop.name for heads in operands]
    matmuls = projections.packable(view, [projections.nearest_matmul(view, name) for name in sources])
    if not matmuls or matmuls[0].scope is not attention.node.scope:
        return ()
    is_shared = any(reader.scope is not matmuls[0].scope for reader in view.readers[matmuls[0].inputs[1]])
    return matmuls if has_cache or is_shared or matmuls[0].op == projections.QUANTISED else ()


def _with_and_without_cache(
    view: View, attention: Attention, keys: Heads, values: Heads
) -> Iterator[tuple[tuple[Node, ...], tuple[Heads, Heads]]]:
    if keys.cache and values.cache and keys.inner and values.inner and keys.cache is not values.cache:
        caches = keys.cache, values.cache
        is_self_attention = keys.inner.sizes["S"] == attention.queries.sizes["S"]
        needs = [*attention.mask.terms, attention.queries.stops[0].name, *keys.cache.inputs, *values.cache.inputs]
        if is_self_attention and _can_take_over(view, attention, caches, needs):
            yield caches, (keys.inner, values.inner)
    yield (), (keys, values)


def _can_take_over(view: View, attention: Attention, caches: tuple[Node, ...], needs: list[str]) -> bool:
    """The op cannot make a tensor that its own inputs are made from, even by its shape alone."""
    order = view.once(node_order)
    first = min(order[node] for node in caches)
    if any(node.scope is not attention.node.scope for node in caches):
        return False
    dependent = {node.outputs[0] for node in caches}
    for node in view.nodes[first : order[attention.node]]:
        if node.bodies or not dependent.isdisjoint(node.inputs):
            dependent.update(node.outputs)
    return dependent.isdisjoint(needs)


def _operands(
    op: str, queries: Heads, pair: tuple[Heads, Heads], *, rotating: bool, must_be_flat: bool
) -> tuple[Operand, Operand, Operand]:
    """With three axes or with four, whichever needs fewer Transposes."""
    keys, values = pair
    as_flat = flat(queries, rotating=rotating), flat(keys, rotating=rotating), flat(values, rotating=False)
    as_split = split(queries) if op == STANDARD else as_flat[0], split(keys), split(values)
    if must_be_flat:
        return as_flat
    return min(as_flat, as_split, key=lambda operands: sum(operand.transposes for operand in operands))
