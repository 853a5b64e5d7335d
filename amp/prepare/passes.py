"""The passes in their order. A first conversion and a replay both go this way."""

from __future__ import annotations

import logging
from dataclasses import replace

from amp.graph.view import View
from amp.prepare.freezing import freeze_initializers
from amp.prepare.fusing import fuse
from amp.prepare.loss_scaling import add_loss_scaling
from amp.prepare.opset import clean_up_at_best_opset, raise_opset
from amp.prepare.prepared import Pass, PassOptions, Prepared
from amp.prepare.record import Preparation
from amp.prepare.streams import scale_streams

_log = logging.getLogger(__name__)

_PASSES: tuple[Pass, ...] = (
    freeze_initializers,
    raise_opset,
    clean_up_at_best_opset,
    fuse,
    add_loss_scaling,
    scale_streams,
)


def prepare(original: View, options: PassOptions) -> Prepared:
    if options.refuted:  # no analysis may assume these either
        original = View(replace(original.model, refuted=options.refuted))
    claimed = [node for node in original.nodes if options.users_claim([node])]
    record = Preparation(
        original.model.opset,
        fuse_norms=options.preparing.fuse_norms,
        claimed=frozenset(name for node in claimed for name in node.outputs if name),
        refused=options.refused,
        barred_ops=options.barred_ops,
        padding=options.preparing.padding,
        # A replay may have no samples, which showed some of what the plan assumes.
        assumes=options.recorded.assumes - options.refuted if options.recorded else frozenset(),
        refuted=options.refuted,
    )
    prepared = Prepared(original, record, options.notes)
    for run_pass in _PASSES:
        before = len(prepared.view.nodes)
        prepared = run_pass(prepared, options)
        _log.debug("%s: %d nodes, from %d", run_pass.__name__, len(prepared.view.nodes), before)
    return prepared
