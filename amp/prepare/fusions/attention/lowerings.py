"""The fused ops that an attention can become: each wiring with each way to mask, priced by the kernel that it gets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

from amp.choices import Padding
from amp.graph.assumptions import Assumed, Assumption
from amp.graph.nodes import Node
from amp.graph.patterns.fused_attention import GROUPED, JOINED, MULTI_HEAD, STANDARD, AttentionCall, Trait, is_aligned
from amp.graph.view import View
from amp.model.formats import FORMATS
from amp.policy.dispatch import reachable, routes
from amp.policy.fusion import Fusion
from amp.prepare.fusions.attention import projections
from amp.prepare.fusions.attention.aligning import Alignment
from amp.prepare.fusions.attention.angle_tables import position_inputs
from amp.prepare.fusions.attention.arranging import SPLIT
from amp.prepare.fusions.attention.building import build, build_either, total_scale
from amp.prepare.fusions.attention.guards import shows_nan
from amp.prepare.fusions.attention.heads import Heads, flat
from amp.prepare.fusions.attention.mask_inputs import MaskInputs, ways_to_mask
from amp.prepare.fusions.attention.mask_parts import given_as, mask_parts
from amp.prepare.fusions.attention.matching import Attention, core_nodes, lies_between_matmuls, match
from amp.prepare.fusions.attention.wirings import Memory, Wiring, shared_memory, wirings
from amp.prepare.fusions.rotary import Rotary
from amp.prepare.fusions.scores import all_scores
from amp.prepare.match import Kind, Lowering, Match, Obstacle
from amp.prepare.record import LoweringId


def find(view: View) -> list[Match]:
    return view.once(_matches)


def _matches(view: View) -> list[Match]:
    matches, found = [], []
    by_softmax = {scores.softmax: scores for scores in view.once(all_scores)}
    for softmax in (node for node in view.nodes if node.op == "Softmax"):
        nodes: list[Node] = []
        try:
            if softmax not in by_softmax:
                raise Obstacle("its Softmax is not known to run in fp32 along the last axis")
            nodes = core_nodes(view, by_softmax[softmax])
            found.append((match(view, by_softmax[softmax], nodes), tuple(dict.fromkeys((softmax, *nodes)))))
        except Obstacle as obstacle:
            if nodes or lies_between_matmuls(view, softmax):
                matches.append(Match(Kind.ATTENTION, softmax.outputs[0], (softmax, *nodes), obstacle=str(obstacle)))
    memory = shared_memory(view, [attention for attention, _ in found if not _is_self_attention(view, attention)])
    for attention, named in found:
        matches.append(Match(Kind.ATTENTION, attention.result.name, named, list(_lowerings(view, attention, memory))))
    return matches


def _lowerings(view: View, attention: Attention, memory: Memory) -> Iterator[Lowering]:
    ways = _ways(view, attention, memory)
    is_loud = cache(lambda: shows_nan(view, attention.result.name))
    for way in ways:
        if not any(way.masking.guard):
            yield way.lowering()
    # With the user's word, no mask is better than lengths. Without it, lengths serve more of the inputs.
    for way in sorted(ways, key=lambda way: bool(way.masking.lengths)):
        if any(way.masking.guard) and way.masking.stated_by:
            yield way.on_trust(way.masking.stated_by, is_loud)
    for way in ways:
        if any(way.masking.guard):
            yield way.with_guard([other for other in ways if not any(other.masking.guard)])


def _ways(view: View, attention: Attention, memory: Memory) -> list[_Way]:
    parts = mask_parts(attention)

    @cache
    def maskings(op: str, *, with_past: bool) -> list[MaskInputs]:
        return list(ways_to_mask(view, attention, parts, op, with_past=with_past))

    @cache
    def positions(rotary: Rotary) -> tuple[str, ...] | None:
        return position_inputs(view, rotary, [given_as(view, flags) for flags in parts.padding] if parts else ())

    ways: dict[LoweringId, _Way] = {}
    for wiring in wirings(view, attention, memory):
        for masking in maskings(wiring.op, with_past=bool(wiring.caches)):
            guard, rotary = masking.guard, wiring.operands[0].rotary
            if wiring.op == GROUPED:  # whatever the mask, it counts the positions itself
                counted = positions(rotary) if rotary and wiring.rotates_inside else ()
                if counted is None:
                    continue
                may_fail = bool(wiring.caches) and 1 not in (attention.queries.sizes["B"], attention.queries.sizes["S"])
                guard = guard._replace(positions=counted, plain_step=may_fail)
            way = _Way(attention, wiring, replace(masking, guard=guard))
            if way.can_be_built(view):
                ways.setdefault(way.id, way)
    return list(ways.values())


def _is_self_attention(view: View, attention: Attention) -> bool:
    """Whether the queries' own tokens are among the keys."""
    keys = attention.keys.grouped or attention.keys
    new_keys = keys.inner if keys.cache and keys.inner else keys
    tokens = attention.queries.sizes["S"]
    if new_keys.sizes["S"] != tokens or not isinstance(tokens, int):
        return new_keys.sizes["S"] == tokens

    def source(heads: Heads) -> str | None:
        matmul = projections.nearest_matmul(view, flat(heads, rotating=True).stop.name)
        return matmul.inputs[0] if matmul else None

    return source(new_keys) is not None and source(new_keys) == source(attention.queries)  # fixed sizes may just agree


@dataclass(frozen=True)
class _Way:
    """One op, with its operands and its mask."""

    attention: Attention
    wiring: Wiring
    masking: MaskInputs

    @property
    def id(self) -> LoweringId:
        return LoweringId(self.wiring.op, (*self.wiring.features, *self.masking.features))

    def can_be_built(self, view: View) -> bool:
        wiring, masking = self.wiring, self.masking
        if masking.zeroes_rows and wiring.parts:  # the queries must have their bias, and be a tensor of their own
            return False
        # The starts count whole tokens, so the keys must have their heads side by side.
        if masking.lengths and (wiring.caches or wiring.operands[1].axes == SPLIT):
            return False
        if masking.aligns and not any(Alignment.needed(self.attention, wiring)):
            return False
        return view.model.opset >= 11 or not any(masking.guard)

    def lowering(self) -> Lowering:
        wiring = self.wiring
        return Lowering(
            self.id,
            lambda out: build(out, self.attention, wiring, self.masking),
            (wiring.op, wiring.rotary_op) if wiring.rotary_op else (wiring.op,),
            wiring.absorbs,
            suits=self._suits,
            cost=self._cost,
            assumes=(Assumption(Assumed.NOT_EMPTY),),
        )

    def on_trust(self, padding: Padding, is_loud: Callable[[], bool]) -> Lowering:
        """For a user who has stated the padding. An input that goes against that must not give plausible numbers."""
        return replace(self.lowering(), padding=padding, suits=lambda target: self._suits(target) and is_loud())

    def with_guard(self, others: list[_Way]) -> Lowering:
        """Behind an If, with one of the others for the inputs that fail the guard."""
        is_unmasked = self.wiring.op in (JOINED, MULTI_HEAD) and not (self.masking.lengths or self.masking.causal)
        guard = self.masking.guard._replace(small_batch=is_unmasked and self._may_have_huge_batch)
        guarded = replace(self, masking=replace(self.masking, guard=guard))
        fast = self.lowering()
        fast = replace(
            fast,
            id=fast.id._replace(features=(*fast.id.features, "with_a_fallback")),
            suits=lambda target: bool(target.kernels) and self._suits(target),
            cost=lambda target, dtype: (*guarded._cost(target, dtype), 1),  # among equals, no If is better
            branches=True,
        )

        def with_fallback(other: _Way) -> Lowering:
            fallback, ways = other.lowering(), [(way.wiring, way.masking) for way in (guarded, other)]
            return replace(
                fast,
                build=lambda out: build_either(out, self.attention, *ways),
                ops=(*fallback.ops, *fast.ops),
                absorbs=(*fast.absorbs, *fallback.absorbs),
                suits=other._suits,
                cost=lambda target, dtype: other._cost(target, dtype)[:4],  # a few launches are not worth a new opset
            )

        def with_fallbacks() -> Iterator[Lowering]:
            for other in others:
                if wiring := other.wiring.as_fallback_of(self.wiring):
                    yield with_fallback(replace(other, wiring=wiring))

        return replace(fast, with_fallbacks=with_fallbacks)

    def _suits(self, target: Fusion) -> bool:
        attention, wiring, masking, call = self.attention, self.wiring, self.masking, self._call
        if masking.lengths and not target.integer_masks:
            return False
        if wiring.op == STANDARD and wiring.plain != target.split_heads:
            return False
        if (wiring.split_matmuls or wiring.memory) and not target.packs_projections:
            return False
        has_more_to_do = wiring.features or masking.window or attention.softcap or attention.keys.grouped
        if wiring.op == GROUPED and not has_more_to_do:
            return False  # it would only write keys that nobody reads
        if masking.bias and wiring.op != STANDARD and target.square_bias and Trait.ALIGNED not in call.traits:
            queries = attention.queries.sizes["S"]
            if queries != attention.keys.sizes["S"] and (is_aligned(queries) or not isinstance(queries, int)):
                return False  # the kernel would be chosen by the queries, and then refuse the keys
        kernels = [kernel for dtype in FORMATS for kernel in reachable(target.kernels, call, dtype)]
        return all(kernel.wrong_with.isdisjoint(call.traits) for kernel in kernels)

    def _cost(self, target: Fusion, dtype: str) -> tuple[int, ...]:
        """In order of weight. The first three count spans of cards."""
        found, masking = routes(target.kernels, self._call, dtype), self.masking
        may_be_many = self._may_have_huge_batch and not masking.guard.small_batch
        pads = Alignment.needed(self.attention, self.wiring) if masking.aligns else Alignment()
        return (
            sum(not route.kernels[0].fused for route in found),  # never fused
            sum(not route.kernels[-1].fused for route in found),  # not always fused
            sum(any(kernel.limit and (may_be_many or not kernel.fused) for kernel in route.kernels) for route in found),
            self.wiring.copies(self.attention),
            masking.zeroes_rows + sum(pads),  # launches beside the op
        )

    @property
    def _may_have_huge_batch(self) -> bool:
        """Thousands of long sequences would not fit a card's memory."""
        batch, tokens = self.attention.queries.sizes["B"], self.attention.queries.sizes["S"]
        return not isinstance(batch, int) and not (isinstance(tokens, int) and tokens > 128)

    @cached_property
    def _call(self) -> AttentionCall:
        """What the runtime will see of the op."""
        attention, wiring, masking = self.attention, self.wiring, self.masking
        queries, keys, values = attention.queries.sizes, attention.keys.sizes, attention.values.sizes
        traits: dict[Trait, object] = {
            Trait.BIAS: masking.bias,
            Trait.ALIGNED: masking.aligns or not any(Alignment.needed(attention, wiring)),
            Trait.STARTS: masking.lengths,
            Trait.CAUSAL: masking.causal,
            Trait.WINDOW: masking.window,
            Trait.SOFTCAP: attention.softcap,
            Trait.CACHE: wiring.caches,
            Trait.CROSS: queries["S"] != keys["S"],
            Trait.SPLIT_KEYS: wiring.operands[1].axes == SPLIT,
            Trait.UNEVEN_HEADS: values["D"] != keys["D"],
        }
        return AttentionCall.of(wiring.op, traits, queries["D"], total_scale(attention, wiring))
