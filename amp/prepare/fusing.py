"""The two passes that rewrite patterns: `tidy` clears the way, and `fuse` puts fused ops in.

Each asks its finders for matches, and takes for each match the target's fastest form. A replay takes the
forms that its plan names.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from onnx import defs

from amp.choices import Level, Padding
from amp.errors import InputError
from amp.graph.nodes import Node
from amp.graph.schemas import runs_on_cpu
from amp.graph.view import View
from amp.prepare.draft import Brief, Draft, Fused, Unfused
from amp.prepare.editing import edit
from amp.prepare.fusions import activations, attention, constants, flattened, masks, norms, rotary, shortcuts
from amp.prepare.match import Finder, Form, Kind, Match
from amp.prepare.record import FormId, Rewrites

_log = logging.getLogger(__name__)

# Where two matches share a node, the earlier finder has it.
_TIDYING: tuple[Finder, ...] = (flattened.find, shortcuts.find, constants.find)
_FUSING: tuple[Finder, ...] = (attention.find, masks.find, rotary.find, norms.find, activations.find)

_EXPLAINED = (Kind.ATTENTION, Kind.NORM)
_ROWS_NOTE = (
    "in fused attention, a row whose keys are all masked stays finite but is not what the original gives there; "
    "with such rows in the samples, amp makes them match"
)


def tidy(draft: Draft, brief: Brief) -> Draft:
    draft, done = _rewritten(draft, brief, _TIDYING, brief.recorded.tidied if brief.recorded else None)
    return replace(draft, record=replace(draft.record, tidied=done))


def fuse(draft: Draft, brief: Brief) -> Draft:
    draft, done = _rewritten(draft, brief, _FUSING, brief.recorded.fused if brief.recorded else None)
    return replace(draft, record=replace(draft.record, fused=done))


def _rewritten(
    draft: Draft, brief: Brief, finders: Iterable[Finder], recorded: Rewrites | None
) -> tuple[Draft, Rewrites]:
    view = draft.view
    if recorded == {} or (recorded is None and not brief.preparing.fuse):
        return draft, {}
    matches = [match for find in finders for match in find(view)]
    if recorded is None:
        chosen, unfused = _Chooser(view, brief).choose(matches)
        if brief.most_rewrites is not None:
            chosen = chosen[: brief.most_rewrites - len(draft.rewrites)]
    else:
        chosen, unfused = _as_recorded(matches, recorded), []
    done: dict[FormId, list[str]] = {}
    for match, form in chosen:
        _log.debug("%s %r becomes %s", match.kind, match.result, form.id)
        done.setdefault(form.id, []).append(match.result)
    counts = Counter((match.kind, str(form.id)) for match, form in chosen)
    fused = [Fused(kind.value, name, count) for (kind, name), count in counts.items() if kind is not Kind.SHORTCUT]
    draft = replace(draft, fused=(*draft.fused, *fused), unfused=(*draft.unfused, *unfused))
    draft = replace(draft, rewrites=(*draft.rewrites, *((form.id, match.result) for match, form in chosen)))
    if assumes := frozenset(assumption for _, form in chosen for assumption in form.assumes):
        draft = replace(draft.noting(_ROWS_NOTE), assumes=assumes)
    if chosen:
        forms = {view.producer[match.result]: form for match, form in chosen}
        changes = [(node, forms[node].build) for node in view.nodes if node in forms]
        draft = draft.after(edit(view, brief.policy.fmt, changes), draft.record)
    return draft, {name: tuple(results) for name, results in done.items()}


def _as_recorded(matches: list[Match], recorded: Rewrites) -> list[tuple[Match, Form]]:
    wanted = {(name, result) for name, results in recorded.items() for result in results}
    chosen = [(match, form) for match in matches for form in match.forms if (form.id, match.result) in wanted]
    made = {match.result for match, _ in chosen}
    if missing := [(name, result) for name, result in wanted if result not in made]:
        name, result = min(missing)
        raise InputError(
            f"the graph has changed since the plan was made: {result!r} can no longer become {name}; "
            "convert without --plan to make a new one"
        )
    return chosen


class _Chooser:
    def __init__(self, view: View, brief: Brief) -> None:
        self._view, self._brief, self._policy = view, brief, brief.policy
        self._ranks = {op: rank for rank, op in enumerate(self._policy.target.fusion.ops(self._policy.fmt.name))}
        self._taken: set[Node] = set()
        self._has = cache(self._has_op)

    def choose(self, matches: list[Match]) -> tuple[list[tuple[Match, Form]], list[Unfused]]:
        chosen, unfused = [], []
        for match in matches:
            if not self._taken.isdisjoint(match.nodes):
                continue
            objection = self._objection(match)
            form = None if objection else self._fastest(match)
            if form:
                chosen.append((match, form))
                self._taken.update(match.nodes, form.absorbs)
            elif match.kind in _EXPLAINED and len(match.nodes) > 1:
                unfused.append(Unfused(match.kind.value, match.nodes[0].label, objection or self._why_no_form(match)))
        return chosen, unfused

    def _objection(self, match: Match) -> str:
        if self._policy.level is Level.WEIGHTS and match.kind is not Kind.CONSTANT:
            return "--level weights changes no computation"
        if match.result in self._brief.dropped:
            return "fused, it did not give the original's results on the samples"
        if match.kind is Kind.NORM and not self._brief.preparing.fuse_norms:
            return "--no-fuse-norms keeps it"
        if match.kind is Kind.MASK and not self._has_kernel("Softmax"):
            return "its Softmax is fp32 anyway"
        return self._users_claim(match.nodes) or match.obstacle

    def _users_claim(self, nodes: Iterable[Node]) -> str:
        """What the user says of a node could not take effect if the node were gone."""
        for node in nodes:
            if self._policy.keeps(node) or self._policy.forces(node):
                return f"--keep-fp32 or --force-low names {node.label!r}"
            entry = self._policy.lists.find(node.op, node.proto)
            if entry and entry.by_user and entry.kind == "deny":
                return f"{node.op} is on your deny list"
        return ""

    def _fastest(self, match: Match) -> Form | None:
        usable = [
            form
            for form in match.forms
            if self._is_possible(form)
            and self._brief.refuted.isdisjoint(form.assumes)
            and self._taken.isdisjoint(form.absorbs)
            and not self._users_claim(form.absorbs)
        ]
        return min(usable, key=lambda form: (form.last_resort, self._rank(form)), default=None)

    def _rank(self, form: Form) -> int:
        return self._ranks[form.ops[0]] if form.ops else 0

    def _is_possible(self, form: Form) -> bool:
        if form.padding not in (Padding.ANY, padding := self._brief.preparing.padding) and padding is not Padding.NONE:
            return False
        return all(map(self._has, form.ops)) and form.suits(self._policy.target.fusion)

    def _has_op(self, op: str) -> bool:
        """A standard op must be in the model's opset, and load on the CPU, where the result is verified."""
        opset = self._view.model.opset
        is_known = "." in op or (defs.has(op, opset) and runs_on_cpu(op, opset, surely=True))
        return op in self._ranks and is_known and self._has_kernel(op)

    def _has_kernel(self, op: str) -> bool:
        return self._policy.target.has_kernel(op, self._policy.fmt.name, 1 if "." in op else self._view.model.opset)

    def _why_no_form(self, match: Match) -> str:
        target, opset = self._policy.target, self._view.model.opset
        if any(form.ops and self._has(form.ops[0]) for form in match.forms):
            return f"{target.name}'s kernels do not take its mask or its bias"
        for form in match.forms:
            later = [v for v in range(opset + 1, defs.onnx_opset_version() + 1) if defs.has(form.ops[0], v)]
            if later and form.ops[0] in self._ranks and target.has_kernel(form.ops[0], self._policy.fmt.name, later[0]):
                return f"{target.name} has no op for it at opset {opset}; --opset {later[0]} opens {form.ops[0]}"
        return f"{target.name} has no op for it"
