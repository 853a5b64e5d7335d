"""The pass of exact clean-ups, which clear the way for the fusions: folding constants, and bypassing idle nodes.

Whether a node is idle depends on the weights' values, so a plan records none of them, and a replay runs them again.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from amp.choices import Level
from amp.graph.nodes import Node
from amp.graph.view import View
from amp.prepare.choosing import users_claim
from amp.prepare.fusing import rewritten
from amp.prepare.fusions import constants, flattened, shortcuts
from amp.prepare.match import Kind, Match
from amp.prepare.prepared import PassOptions, Prepared


def clean_up(prepared: Prepared, options: PassOptions) -> Prepared:
    recorded = options.recorded
    if not (recorded.clean_up if recorded else options.preparing.fuse) or options.most_rewrites == 0:
        return prepared
    refused = {rewrite.result for rewrite in options.refused if rewrite.form in _FORMS}
    kept = refused | (recorded.kept if recorded else set())
    matches = _matches(prepared.view, kept, options.policy.level)
    # A node that is kept may leave those before it to be cleaned up, which the user may have claimed too.
    while not recorded and (claimed := {match.result for match in matches if users_claim(options.policy, match.nodes)}):
        kept |= claimed
        matches = _matches(prepared.view, kept, options.policy.level)
    prepared = replace(prepared, record=replace(prepared.record, clean_up=True, kept=frozenset(kept)))
    return rewritten(prepared, options, [(match, match.forms[0]) for match in matches])


_FORMS = (flattened.FORM, shortcuts.FORM, constants.FORM)


def _matches(view: View, kept: Collection[str], level: Level) -> list[Match]:
    """Where two share a node, the earlier one has it."""
    same = shortcuts.equals(view, kept)
    matches, taken = [], set[Node]()
    for match in (*flattened.find(view), *shortcuts.find(view, same), *constants.find(view, same, kept)):
        changes_computation = match.kind is not Kind.CONSTANT
        is_barred = match.result in kept or (level is Level.WEIGHTS and changes_computation)
        if not is_barred and taken.isdisjoint(match.nodes):
            matches.append(match)
            taken.update(match.nodes)
    return matches
