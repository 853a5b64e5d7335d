"""The report's lines on which kernel each attention op should get."""

from __future__ import annotations

from collections import Counter
from itertools import groupby

from amp.graph.nodes import Node
from amp.graph.ops import ATTENTIONS
from amp.graph.patterns.fused_attention import AttentionCall, Trait, read_call
from amp.graph.patterns.guarded import is_guarded, ways
from amp.graph.view import View
from amp.model.formats import LOW_TYPES
from amp.policy.dispatch import NEWEST_SM, Route, routes
from amp.policy.targets import Target

_MASKS = {
    Trait.BIAS: "a bias",
    Trait.LENGTHS: "lengths",
    Trait.STARTS: "lengths and starts",
    Trait.INTEGER_MASK: "a mask of integers",
}


def kernel_lines(view: View, target: Target) -> tuple[str, ...]:
    """For a converted model: one line for all ops that go the same way. None if the target lists no kernels."""
    lines: Counter[str] = Counter()
    for node in view.nodes if target.fusion.kernels else ():
        if node.op in ATTENTIONS:
            call, fmt = read_call(view, node.proto), LOW_TYPES.get(view.elem(node.outputs[0]) or 0)
            if fmt is None and not target.has_kernel(node.op, "fp32", 1 if "." in node.op else view.model.opset):
                lines[f"{node.op} in fp32, which {target.name} leaves to the CPU"] += 1
            elif fmt is None:
                lines[f"{node.op} in fp32: none of the 16-bit kernels"] += 1
            elif call is None:
                lines[f"{node.op}: amp cannot tell its kernel from its inputs"] += 1
            else:
                lines[
                    f"{_described(call)}{_way(node)}: {_by_cards(call, routes(target.fusion.kernels, call, fmt.name))}"
                ] += 1
    return tuple(f"{count} {line}" for line, count in lines.items())


def _way(node: Node) -> str:
    owner = node.scope.owner
    if not (owner and is_guarded(owner)):
        return ""
    return ", where the padding allows" if node.scope is ways(owner)[0] else ", elsewhere"


def _described(call: AttentionCall) -> str:
    masks = [words for trait, words in _MASKS.items() if trait in call.traits]
    return f"{call.op} with {' and '.join(masks)}" if masks else call.op


def _by_cards(call: AttentionCall, found: list[Route]) -> str:
    def choice(route: Route) -> str:
        return ", otherwise ".join(
            f"{kernel.name} {kernel.condition(call)}".strip() + f" (which throws {kernel.limit})" * bool(kernel.limit)
            for kernel in route.kernels
        )

    parts = []
    for words, alike in groupby(found, key=choice):
        spans = list(alike)
        first, last = spans[0].from_sm, spans[-1].to_sm
        parts.append(f"from SM {first}, {words}" if last == NEWEST_SM else f"on SM {first} to {last}, {words}")
    return "; ".join(parts) or "the target lists no kernel for it"
