"""The fused ops that an attention can become: each wiring with each way to mask, priced by the kernel that it gets."""

from __future__ import annotations

from functools import cache

from amp.graph.assumptions import Assumed, Assumption
from amp.graph.nodes import Node
from amp.graph.patterns.fused_attention import GROUPED, STANDARD, AttentionCall, Trait
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model.formats import FORMATS
from amp.policy.dispatch import reachable, routes
from amp.policy.fusion import Fusion
from amp.prepare.fusions.attention import projections
from amp.prepare.fusions.attention.arranging import SPLIT
from amp.prepare.fusions.attention.building import build, can_be_built, total_scale
from amp.prepare.fusions.attention.heads import Heads, flat
from amp.prepare.fusions.attention.mask_inputs import MaskInputs, ways_to_mask
from amp.prepare.fusions.attention.mask_parts import mask_parts
from amp.prepare.fusions.attention.matching import Attention, core_nodes, lies_between_matmuls, match
from amp.prepare.fusions.attention.wirings import Memory, Wiring, shared_memory, wirings
from amp.prepare.fusions.scores import all_scores
from amp.prepare.match import Kind, Lowering, Match, Obstacle
from amp.prepare.record import LoweringId


def find(view: View) -> list[Match]:
    return view.once(_matches)


def _matches(view: View) -> list[Match]:
    matches, found, crossing_values = [], [], []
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
            shape = symbolic(view).shapes.get(softmax.outputs[0], ())
            if nodes and (len(shape) < 2 or shape[-1] != shape[-2]):
                crossing_values += [name for name in nodes[-1].inputs if view.producer.get(name) not in nodes]
    crossing = [attention for attention, _ in found if not _is_self_attention(view, attention)]
    memory = shared_memory(view, crossing)
    # Cross-attention hands an empty sequence's padding on to the real tokens of another.
    handed_on = view.upstream([*crossing_values, *(attention.values.stops[0].name for attention in crossing)])
    handed_on |= {attention.result.name for attention in crossing}
    for attention, named in found:
        lowerings = _lowerings(view, attention, memory, needs_exact_rows=attention.result.name in handed_on)
        matches.append(Match(Kind.ATTENTION, attention.result.name, named, lowerings))
    return matches


def _lowerings(view: View, attention: Attention, memory: Memory, *, needs_exact_rows: bool) -> list[Lowering]:
    parts = mask_parts(attention)

    @cache
    def maskings(op: str, *, with_past: bool) -> list[MaskInputs]:
        return list(ways_to_mask(view, attention, parts, op, with_past=with_past))

    lowerings: dict[LoweringId, Lowering] = {}
    for wiring in wirings(view, attention, memory):
        for masking in maskings(wiring.op, with_past=bool(wiring.caches)):
            if can_be_built(view, wiring, masking):
                lowering = _lowering(attention, wiring, masking, needs_exact_rows=needs_exact_rows)
                lowerings.setdefault(lowering.id, lowering)
    return list(lowerings.values())


def _is_self_attention(view: View, attention: Attention) -> bool:
    """Whether the queries' own tokens are among the keys. Only then is a query that sees no key itself padding."""
    keys = attention.keys.grouped or attention.keys
    new_keys = keys.inner if keys.cache and keys.inner else keys
    tokens = attention.queries.sizes["S"]
    if new_keys.sizes["S"] != tokens or not isinstance(tokens, int):
        return new_keys.sizes["S"] == tokens

    def source(heads: Heads) -> str | None:
        matmul = projections.nearest_matmul(view, flat(heads, rotating=True).stop.name)
        return matmul.inputs[0] if matmul else None

    return source(new_keys) is not None and source(new_keys) == source(attention.queries)  # fixed sizes may just agree


def _lowering(attention: Attention, wiring: Wiring, masking: MaskInputs, *, needs_exact_rows: bool) -> Lowering:
    keys = attention.keys

    def suits(target: Fusion) -> bool:
        if not masking.suits(target) or (masking.inexact_rows and needs_exact_rows):
            return False
        if wiring.op == STANDARD and wiring.plain != target.split_heads:
            return False
        if (wiring.split_matmuls or wiring.memory) and not target.packs_projections:
            return False
        if wiring.op == GROUPED and not (wiring.features or masking.window or attention.softcap or keys.grouped):
            return False  # it would only write keys that nobody reads
        call = _call(attention, wiring, masking)
        if Trait.OWN_SCALE not in call.traits:
            return True
        return not any(kernel.ignores_scale for dtype in FORMATS for kernel in reachable(target.kernels, call, dtype))

    def cost(target: Fusion, dtype: str) -> tuple[int, ...]:
        """In order of weight: what rules out every fused kernel, copies of the keys, and cards that may miss one."""
        found = routes(target.kernels, _call(attention, wiring, masking), dtype)
        never = sum(not route.kernels[0].fused for route in found)
        not_always = sum(not route.kernels[-1].fused for route in found)
        return bool(masking.integers), never, wiring.copies(attention), not_always

    assumed = (Assumed.NOT_EMPTY, Assumed.MASKED_ROWS) if masking.inexact_rows else (Assumed.NOT_EMPTY,)
    return Lowering(
        LoweringId(wiring.op, (*wiring.features, *masking.features)),
        lambda out: build(out, attention, wiring, masking),
        (wiring.op, wiring.rotary_op) if wiring.rotary_op else (wiring.op,),
        wiring.absorbs,
        suits=suits,
        cost=cost,
        assumes=tuple(map(Assumption, assumed)),
        padding=masking.padding,
    )


def _call(attention: Attention, wiring: Wiring, masking: MaskInputs) -> AttentionCall:
    """What the runtime will see of the op."""
    queries, keys, values = attention.queries.sizes, attention.keys.sizes, attention.values.sizes
    traits: dict[Trait, object] = {
        Trait.BIAS: masking.bias,
        Trait.LENGTHS: masking.lengths,
        Trait.INTEGER_MASK: masking.integers,
        Trait.CAUSAL: masking.causal,
        Trait.WINDOW: masking.window,
        Trait.SOFTCAP: attention.softcap,
        Trait.CACHE: wiring.caches,
        Trait.CROSS: queries["S"] != keys["S"],
        Trait.SPLIT_KEYS: wiring.operands[1].axes == SPLIT,
        Trait.UNEVEN_HEADS: values["D"] != keys["D"],
    }
    return AttentionCall.of(wiring.op, traits, queries["D"], total_scale(attention, wiring))
