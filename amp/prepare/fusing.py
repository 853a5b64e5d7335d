"""The pass that puts fused ops in. It asks each finder for matches, and takes one lowering of each."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from amp.graph.granted import assumptions
from amp.graph.view import View
from amp.prepare.branching import move_into_branches
from amp.prepare.choosing import Choice, Chooser
from amp.prepare.editing import edit
from amp.prepare.fusions import activations, attention, batch_norms, masks, norms, rotary
from amp.prepare.match import Finder, Kind
from amp.prepare.prepared import Fused, PassOptions, Prepared
from amp.prepare.record import Rewrite

_log = logging.getLogger(__name__)

# Where two matches share a node, the earlier finder has it.
_FINDERS: tuple[Finder, ...] = (
    attention.find,
    masks.find,
    rotary.find,
    norms.find,
    activations.find,
    batch_norms.find,
)


def fuse(prepared: Prepared, options: PassOptions) -> Prepared:
    earlier = len(prepared.rewrites)
    if not options.preparing.fuse or options.most_rewrites == earlier:
        return prepared
    matches = [match for find in _FINDERS for match in find(prepared.view)]
    chooser = Chooser(prepared.view, options)
    prepared = rewritten(prepared, options, chooser.fastest(matches))
    record = replace(prepared.record, fused=prepared.rewrites[earlier:])
    return replace(prepared, record=record, unfused=tuple(chooser.unfused))


def rewritten(prepared: Prepared, options: PassOptions, choices: Sequence[Choice]) -> Prepared:
    """The model with each match in its chosen lowering."""
    if options.most_rewrites is not None:
        choices = choices[: options.most_rewrites - len(prepared.rewrites)]
    if not choices:
        return prepared
    for match, lowering in choices:
        _log.debug("%s %r becomes %s", match.kind, match.result, lowering.id)
    view = prepared.view
    lowerings = {view.producer[match.result]: lowering for match, lowering in choices}
    model = edit(view, options.policy.fmt, [(node, lowerings[node].build) for node in view.nodes if node in lowerings])

    if any(lowering.branches for _, lowering in choices):
        model = move_into_branches(View(model))

    counts = Counter((match.kind, str(lowering.id)) for match, lowering in choices if match.kind is not Kind.SHORTCUT)
    assumes = prepared.record.assumes.union(assumptions(view), *(lowering.assumes for _, lowering in choices))
    return replace(
        prepared.after(model, replace(prepared.record, assumes=assumes)),
        fused=(*prepared.fused, *(Fused(kind.value, name, count) for (kind, name), count in counts.items())),
        rewrites=(*prepared.rewrites, *(Rewrite(lowering.id, match.result) for match, lowering in choices)),
    )
