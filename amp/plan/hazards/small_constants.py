"""Constants too small for 16 bits, such as an epsilon, and the division that they guard."""

from __future__ import annotations

from collections.abc import Iterator

from amp.plan.hazard import Facts, Finding, Hazard
from amp.plan.reasons import Rule, lower_limit, number
from amp.plan.tiny import TinyValues


def find(facts: Facts) -> Iterator[Finding]:
    fmt, sites = facts.fmt, facts.sites
    tiny = TinyValues(sites)

    def is_tiny(name: str) -> bool:
        return 0 < facts.largest(name) < fmt.smallest_normal

    for stored in facts.constants.stored:
        largest, readers = stored.extent.largest, stored.readers
        if 0 < largest < fmt.smallest_normal:
            reason = f"{stored.what} is at most {number(largest)}, {lower_limit(fmt)}"
        elif 1 - fmt.epsilon <= largest < 1:
            reason = f"{stored.what} keeps a value from reaching 1 by less than {fmt.name} holds"
            bounds = [site for site in readers if site.node.op in ("Clip", "Min")]
            readers = [site for site in bounds if tiny.meets_pole(site, stored.name)]
        elif stored.extent.vanishing and largest <= fmt.largest:
            reason = f"{stored.what} holds values that are 0 in {fmt.name}, and is divided by"
            readers = [site for site in readers if tiny.meets_pole(site, stored.name)]
        else:
            continue
        for site in tiny.follow(stored.name, readers):
            yield Finding(site.key, reason, measurable=site in readers or any(map(is_tiny, site.reads)))


HAZARD = Hazard(Rule.TOO_SMALL, find, precedence=40, rescalable=True, exact_weights=True, on_replay=True)
