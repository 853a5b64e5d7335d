"""The pass of exact clean-ups, which clear the way for the fusions: folding constants, and bypassing idle nodes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from amp.graph.nodes import Node
from amp.graph.view import View
from amp.policy.policy import Policy
from amp.prepare.fusing import rewritten
from amp.prepare.fusions import constants, shortcuts
from amp.prepare.match import Kind, Match
from amp.prepare.prepared import PassOptions, Prepared


def clean_up(prepared: Prepared, options: PassOptions) -> Prepared:
    if not options.preparing.fuse or options.most_rewrites == 0:
        return prepared
    refused = {rewrite.result for rewrite in options.refused if rewrite.form in (shortcuts.ID, constants.ID)}
    kept = refused | (options.recorded.kept if options.recorded else set())
    matches = _matches(prepared.view, kept, options.policy)
    # A node that is kept may leave those before it to be cleaned up, which the user may have claimed too.
    while claimed := {match.result for match in matches if options.users_claim(match.nodes)}:
        kept |= claimed
        matches = _matches(prepared.view, kept, options.policy)
    prepared = replace(prepared, record=replace(prepared.record, clean_up=True, kept=frozenset(kept)))
    return rewritten(prepared, options, [(match, match.lowerings[0]) for match in matches])


def _matches(view: View, kept: Collection[str], policy: Policy) -> list[Match]:
    """Where two share a node, the earlier one has it."""
    same = shortcuts.equals(view, kept)
    matches, taken = [], set[Node]()
    for match in (*shortcuts.flattened_softmaxes(view), *shortcuts.find(view, same), *constants.find(view, same, kept)):
        changes_computation = match.kind is not Kind.CONSTANT
        is_barred = match.result in kept or (policy.keeps_computation and changes_computation)
        if not is_barred and taken.isdisjoint(match.nodes):
            matches.append(match)
            taken.update(match.nodes)
    return matches
