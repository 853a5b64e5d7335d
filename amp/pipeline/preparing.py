"""Preparing a model, with what only a run on the samples can tell."""

from __future__ import annotations

from amp.choices import Level
from amp.graph.costs import Measures
from amp.graph.view import View
from amp.measure.calibrate import calibrate
from amp.prepare.draft import Brief, Draft
from amp.prepare.passes import prepare
from amp.samples.samples import Samples
from amp.verification.reference import Bench, Reference


def prepared(
    original: View, brief: Brief, samples: Samples | None, reference: Reference | None, bench: Bench
) -> tuple[Draft, Measures]:
    draft = prepare(original, brief)
    if brief.policy.level is Level.WEIGHTS or not samples:
        return draft, Measures()
    return draft, calibrate(draft.view, samples, bench.cpu, bench.progress, draft.record.loss_scaling)
