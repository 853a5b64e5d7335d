"""Choosing a lowering for each match: the target's fastest."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from functools import cache

from onnx import defs

from amp.choices import Padding
from amp.graph.nodes import Node
from amp.graph.schemas import runs_on_cpu
from amp.graph.view import View
from amp.prepare.match import Kind, Lowering, Match
from amp.prepare.prepared import PassOptions, Unfused

_log = logging.getLogger(__name__)

Choice = tuple[Match, Lowering]

_PADDINGS = list(Padding)  # each says more than the one before


class Chooser:
    def __init__(self, view: View, options: PassOptions, opset: int = 0) -> None:
        """With an `opset`, it chooses as it would if the model were raised to that."""
        self._opset = opset or view.model.opset
        self._view, self._options, self._policy = view, options, options.policy
        self._ranks = {op: rank for rank, op in enumerate(self._policy.target.fusion.ops(self._policy.fmt.name))}
        self._taken: set[Node] = set()
        self._has = cache(self._has_op)
        self.unfused: list[Unfused] = []

    def fastest(self, matches: Iterable[Match]) -> list[Choice]:
        choices = []
        for match in matches:
            if not self._taken.isdisjoint(match.nodes):
                continue
            objection = self._objection(match)
            lowering = None if objection else self._fastest_lowering(match, match.lowerings)
            if lowering:
                choices.append(self._take(match, lowering))
                continue
            reason = objection or self._why_no_lowering(match)
            _log.debug("%s %r stays as it is: %s", match.kind, match.result, reason)
            if match.kind is Kind.ATTENTION or (match.kind is Kind.NORM and len(match.nodes) > 1):
                self.unfused.append(Unfused(match.kind.value, match.nodes[0].label, reason))
        return choices

    def _take(self, match: Match, lowering: Lowering) -> Choice:
        self._taken.update(match.nodes, lowering.absorbs)
        return match, lowering

    def _objection(self, match: Match) -> str:
        if self._policy.keeps_computation:
            return "--level weights changes no computation"
        if match.kind is Kind.NORM and not self._options.preparing.fuse_norms:
            return "--no-fuse-norms keeps it"
        if match.kind is Kind.MASK and not self._has_kernel("Softmax"):
            return "its Softmax is fp32 anyway"
        return self._options.users_claim(match.nodes) or match.obstacle

    def _fastest_lowering(self, match: Match, lowerings: Iterable[Lowering]) -> Lowering | None:
        usable = (lowering for lowering in lowerings if self._is_possible(lowering) and self._is_sound(match, lowering))
        for lowering in sorted(usable, key=self._slowness):
            if self._taken.isdisjoint(lowering.absorbs) and not self._options.users_claim(lowering.absorbs):
                whole = (
                    self._fastest_lowering(match, lowering.with_fallbacks()) if lowering.with_fallbacks else lowering
                )
                if whole:
                    return whole
        return None

    def _slowness(self, lowering: Lowering) -> tuple[bool, tuple[int, ...], int]:
        cost = lowering.cost(self._policy.target.fusion, self._policy.fmt.name)
        return lowering.last_resort, cost, self._ranks[lowering.ops[0]] if lowering.ops else 0

    def _is_sound(self, match: Match, lowering: Lowering) -> bool:
        is_refused = (lowering.id, match.result) in self._options.refused
        return not is_refused and self._options.refuted.isdisjoint(lowering.assumes)

    def _is_possible(self, lowering: Lowering) -> bool:
        stated = self._options.preparing.padding
        may_branch = stated is Padding.ANY and "If" not in self._options.barred_ops
        if _PADDINGS.index(lowering.padding) > _PADDINGS.index(stated) or (lowering.branches and not may_branch):
            return False
        return all(map(self._has, lowering.ops)) and lowering.suits(self._policy.target.fusion)

    def _has_op(self, op: str) -> bool:
        """A standard op must be in the model's opset, and load on the CPU, where the result is verified."""
        opset = self._opset
        is_known = "." in op or (defs.has(op, opset) and runs_on_cpu(op, opset, surely=True))
        return op in self._ranks and op not in self._options.barred_ops and is_known and self._has_kernel(op)

    def _has_kernel(self, op: str) -> bool:
        return self._policy.target.has_kernel(op, self._policy.fmt.name, 1 if "." in op else self._opset)

    def _why_no_lowering(self, match: Match) -> str:
        target, opset = self._policy.target, self._opset
        if match.kind is Kind.ATTENTION and target.fusion.own_attention:
            return f"{target.name} fuses it by itself"
        if any((lowering.id, match.result) in self._options.refused for lowering in match.lowerings):
            return "fused, it did not give the original's results"
        if any(lowering.ops and self._has(lowering.ops[0]) for lowering in match.lowerings):
            return f"{target.name}'s kernels do not take its mask or its bias"
        listed = [lowering.ops[0] for lowering in match.lowerings if lowering.ops and lowering.ops[0] in self._ranks]
        for op in listed:
            later = next((v for v in range(opset + 1, defs.onnx_opset_version() + 1) if defs.has(op, v)), None)
            if later and target.has_kernel(op, self._policy.fmt.name, later):
                return f"{target.name} has no op for it at opset {opset}; --opset {later} opens {op}"
        return f"{target.name} has no op for it"
