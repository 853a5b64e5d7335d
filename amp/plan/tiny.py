"""Following a tiny value through the graph, for as long as losing it would matter."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from amp.graph.ops import MOVES, POLES
from amp.graph.sites import Site, Sites

_PASS_ON = MOVES | {"Add", "Sub", "Mul", "Sum", "Min", "Max", "Clip", "Sqrt", "Cast", "CastLike"}
_STEPS_TO_A_POLE = 4


class TinyValues:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._seen: set[Site] = set()

    def follow(self, name: str, readers: Iterable[Site]) -> Iterator[Site]:
        """The readers, and the sites after them, that no earlier call gave. An attribute has no `name`."""
        waiting = [(site, name, False) for site in readers]
        while waiting:
            site, value, mixed = waiting.pop()
            # Once it is mixed with data, it matters only where the mixture is divided by.
            if site in self._seen or (mixed and not self.meets_pole(site, value)):
                continue
            self._seen.add(site)
            yield site
            if site.node.op in _PASS_ON or not value:
                mixed = mixed or len(site.reads) > 1 or site.node.op == "Clip"
                waiting += [(reader, result, mixed) for reader, result in self._next_uses(site)]

    def meets_pole(self, site: Site, name: str, steps: int = _STEPS_TO_A_POLE) -> bool:
        """Whether the value is soon divided by, or has its root or logarithm taken."""
        node = site.node
        if node.op in POLES and node.inputs[POLES[node.op]] == name:
            return True
        if node.op == "Pow":
            exponent = self._sites.view.small_constant(node.inputs[1])
            return node.inputs[0] == name and (exponent is None or bool((exponent < 1).any()))
        if not steps or node.op not in _PASS_ON:
            return False
        return any(self.meets_pole(reader, result, steps - 1) for reader, result in self._next_uses(site))

    def _next_uses(self, site: Site) -> list[tuple[Site, str]]:
        return [(reader, result) for result in site.writes for reader in self._sites.readers.get(result, [])]
