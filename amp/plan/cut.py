"""Placing the sites that no pin fixed, where they cost the least memory traffic."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import networkx as nx

from amp.graph.ops import LOOKUPS, MOVES
from amp.graph.sites import Site, Sites
from amp.graph.work.costs import Costs
from amp.plan.mincut import Cut
from amp.plan.pins import Pins
from amp.plan.plan import Rescale
from amp.plan.reasons import Rule, Why

_CHEAPER = Why(Rule.NEIGHBOURS, "cheaper in fp32 beside its fp32 neighbours than behind Casts")


class Placement:
    """Adds to `pins.fp32` until it holds every site that is not low."""

    def __init__(
        self,
        sites: Sites,
        costs: Costs,
        pins: Pins,
        rescales: dict[str, Rescale],
        low_io: Collection[str],
    ) -> None:
        self._sites, self._view, self._costs = sites, sites.view, costs
        self._pins, self._rescales, self._low_io = pins, rescales, low_io
        self._model_outputs = {value.name for value in self._view.root.graph.output}

    def run(self, units: Iterable[Sequence[str]]) -> None:
        """`units` are groups of sites that no Cast should divide."""
        pins = self._pins
        self._keep_weights_exact()
        groups = self._groups(units)
        cut, vertex = Cut(), {}
        free = [key for key in self._sites.all if key not in pins.fp32 and key not in pins.low]
        for key in free:
            if key not in vertex:
                vertex.update(dict.fromkeys(groups.get(key, (key,)), cut.vertex()))
            cut.charge_fp32(vertex[key], self._costs.fp32_extra(self._sites.all[key]))
        for name in dict.fromkeys(n for key in free for n in _values(self._sites.all[key])):
            if name not in self._view.constants:
                ends, fixed = self._ends(name)
                fixed.update(key in pins.low for key in ends if key not in vertex)
                cut.charge_unless_alike((vertex[k] for k in ends if k in vertex), fixed, self._costs.cast(name))
        low = cut.solve()
        pins.fp32.update({key: _CHEAPER for key in free if not low[vertex[key]]})
        self._drop_round_trips([key for key in free if low[vertex[key]]])

    def _ends(self, name: str) -> tuple[list[str], set[bool]]:
        """The sites that touch a value, and the sides (True for low) of its other ends."""
        sites = self._sites
        keys = [site.key for site in sites.readers.get(name, []) if not self._shifts(site, name)]
        fixed = {False} if name in sites.fixed_reads else set()
        writer = sites.writer.get(name)
        if writer and writer.key not in self._rescales:
            keys.append(writer.key)
        else:
            fixed.add(name in sites.widened or (name in self._low_io and name not in self._view.producer))
        if name in self._model_outputs:
            fixed.add(name in self._low_io)
        return keys, fixed

    def _shifts(self, site: Site, name: str) -> bool:
        """A rescaled operand is multiplied in whichever precision it comes."""
        rescale = self._rescales.get(site.key)
        return rescale is not None and bool(rescale.shifts[site.node.inputs.index(name)])

    def _keep_weights_exact(self) -> None:
        """A pinned node that reads a weight through a Transpose, say, still gets its fp32 values."""
        pins, moved = self._pins, set(self._view.constants)
        for site in self._sites.all.values():
            if site.node.op in MOVES and site.node.op not in LOOKUPS and moved.issuperset(site.reads):
                moved.update(site.writes)
        for site in reversed(self._sites.all.values()):
            for name in site.reads if site.key in pins.fp32 else ():
                writer = self._sites.writer.get(name)
                if writer and name in moved and writer.key not in pins.low:
                    why = Why(Rule.NEIGHBOURS, f"passes a weight to {site.node.label!r}, which is fp32")
                    pins.fp32.setdefault(writer.key, why)

    def _groups(self, units: Iterable[Sequence[str]]) -> dict[str, list[str]]:
        """Tie the sites that must agree, and let a pin on one hold for all."""
        pins = self._pins
        ties: nx.Graph[str] = nx.Graph()
        for unit in units:
            nx.add_path(ties, [key for key in unit if key not in pins.forced])
        for name, kind in self._view.types.items():
            if kind.container and (name in self._sites.readers or name in self._sites.writer):
                keys, fixed = self._ends(name)
                nx.add_path(ties, keys)
                for key in keys if fixed else ():
                    pins.fp32.setdefault(key, Why(Rule.SEQUENCE, f"{name!r} cannot be cast, and has an fp32 end"))
        groups = {}
        for component in nx.connected_components(ties):
            members = sorted(component)
            if pinned := next((key for key in members if key in pins.fp32), None):
                node, why = self._sites.all[pinned].node, pins.fp32[pinned]
                shared = Why(why.rule, f"goes with {node.label!r}: {why.reason}")
                pins.fp32.update({key: shared for key in members if key not in pins.fp32})
                pins.low.difference_update(members)
            elif not pins.low.isdisjoint(members):
                pins.low.update(members)
            groups.update(dict.fromkeys(members, members))
        return groups

    def _drop_round_trips(self, placed_low: list[str]) -> None:
        """An island of fallback nodes between fp32 ones saves a little traffic, and loses digits for it."""
        sites, pins, costs = self._sites, self._pins, self._costs
        islands: nx.Graph[str] = nx.Graph()
        islands.add_nodes_from(placed_low)
        anchored, gain = set[str](), dict.fromkeys(placed_low, 0)
        for name in dict.fromkeys(n for key in placed_low for n in _values(sites.all[key])):
            keys, fixed = self._ends(name)
            members = [key for key in keys if key in gain]
            if name in self._view.constants:
                gain.update({key: gain[key] + costs.size(name) for key in members})
                continue
            nx.add_path(islands, members)
            if True in fixed or not pins.low.isdisjoint(keys):
                anchored.update(members)
            elif members and (name not in sites.writer or sites.writer[name].key not in gain):
                gain[members[0]] -= costs.size(name)
        for island in nx.connected_components(islands):
            # Weights larger than what is cast down on the way in, as in an embedding, make it worth it.
            if anchored.isdisjoint(island) and sum(gain[key] for key in island) <= 0:
                pins.fp32.update(dict.fromkeys(island, _CHEAPER))


def _values(site: Site) -> tuple[str, ...]:
    return (*site.reads, *site.writes)
