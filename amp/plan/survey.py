"""Asking every hazard, and settling for each site whether it is pinned or rescaled."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.hazards import all_hazards
from amp.plan.plan import Plan, Rescale
from amp.plan.reasons import Why
from amp.plan.rescaling import fit_rescale

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Survey:
    pins: dict[str, Why]
    rescales: dict[str, Rescale]
    exact_weights: set[str]
    """The pinned sites whose weights may not even be stored in 16 bits."""


def survey(facts: Facts, hazards: Iterable[Hazard], *, rescaling: bool = True) -> Survey:
    strongest: dict[str, tuple[Hazard, Finding]] = {}
    incurable: set[str] = set()
    for hazard in hazards:
        if hazard.needs_samples and not facts.measures.ranges:
            continue
        for finding in hazard.find(facts):
            key = finding.site
            if key not in strongest or strongest[key][0].rule is hazard.covers:
                strongest[key] = hazard, finding
            if not (rescaling and hazard.rescalable and finding.measurable):
                incurable.add(key)

    found = Survey({}, {}, set())
    for key, site in facts.sites.all.items():
        if key not in strongest:
            continue
        hazard, finding = strongest[key]
        cure = None if key in incurable else fit_rescale(facts, site, finding.reason)
        _log.debug("%s: %s %r: %s", hazard.rule, "rescaled" if cure else "pinned", key, finding.reason)
        if cure:
            found.rescales[key] = cure
            continue
        found.pins[key] = Why(hazard.rule, finding.reason)
        if hazard.exact_weights:
            found.exact_weights.add(key)
    return found


def rounded_inputs(facts: Facts, plan: Plan) -> dict[str, str]:
    """The 16-bit inputs whose digits a hazard needs, such as a time step, each with the hazard's reason."""
    inputs = [value.name for value in facts.view.root.graph.input if value.name in plan.low_io]
    hazards = [hazard for hazard in all_hazards() if hazard.exact_inputs] if inputs else []
    reasons = {finding.site: finding.reason for hazard in hazards for finding in hazard.find(facts)}
    readings = ((name, site.key) for name in inputs for site in facts.sites.readers.get(name, []))
    return {name: reasons[key] for name, key in readings if key in reasons}
