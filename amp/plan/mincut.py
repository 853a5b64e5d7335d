"""An exact minimum cut that stays linear on the graphs that models have.

Each vertex ends up low or fp32. Vertices with at most two neighbours are eliminated one by one, which
dissolves chains and residual blocks; networkx cuts what is left, one connected component at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product

import networkx as nx
from networkx.algorithms.flow import boykov_kolmogorov

_SOURCE, _SINK = -1, -2


class Cut:
    def __init__(self) -> None:
        self._fp32_cost: list[int] = []
        """What a vertex costs in fp32 beyond what it costs low; may be negative."""
        self._edges: list[dict[int, int]] = []
        """`_edges[u][v]` is paid if u is low and v is fp32. Both directions are always present."""

    def vertex(self) -> int:
        self._fp32_cost.append(0)
        self._edges.append({})
        return len(self._edges) - 1

    def charge_fp32(self, vertex: int, cost: int) -> None:
        self._fp32_cost[vertex] += cost

    def charge_unless_alike(self, vertices: Iterable[int], fixed: set[bool], cost: int) -> None:
        """Charge once if the vertices, and the `fixed` ends (True for low), are not all on one side."""
        members = list(dict.fromkeys(vertices))
        if len(fixed) == 2 or len(members) + len(fixed) < 2:
            return
        if len(members) == 2 and not fixed:
            self._link(members[0], members[1], cost)
            self._link(members[1], members[0], cost)
            return
        # "Any is fp32" plus "any is low" is 1 when all are alike, and 2 otherwise.
        for side in fixed or (True, False):
            gate = members[0] if len(members) == 1 else self.vertex()
            self._fp32_cost[gate] += cost if side else -cost
            for member in members if len(members) > 1 else ():
                self._link(*((gate, member) if side else (member, gate)), cost)

    def solve(self) -> list[bool]:
        """For each vertex, whether it is low. Of equally cheap cuts, the one with the fewest low."""
        eliminated = list(self._eliminate())
        low = [False] * len(self._edges)
        rest: nx.Graph[int] = nx.Graph((u, v) for u, edges in enumerate(self._edges) for v in edges)
        for component in nx.connected_components(rest):
            for vertex in self._low_side(sorted(component)):
                low[vertex] = True
        for vertex, ties in reversed(eliminated):
            sides = [low[other] for other, _, _ in ties]
            low[vertex] = self._cost(vertex, True, ties, sides) < self._cost(vertex, False, ties, sides)
        return low

    def _link(self, first: int, second: int, cost: int) -> None:
        self._edges[first][second] = self._edges[first].get(second, 0) + cost
        self._edges[second].setdefault(first, 0)

    def _cost(self, vertex: int, low: bool, ties: list[tuple[int, int, int]], sides: Iterable[bool]) -> int:
        total = 0 if low else self._fp32_cost[vertex]
        for (_, outgoing, incoming), other_low in zip(ties, sides, strict=True):
            if low != other_low:
                total += outgoing if low else incoming
        return total

    def _eliminate(self) -> Iterator[tuple[int, list[tuple[int, int, int]]]]:
        """Replace each vertex of degree two or less by the cost that it puts on its neighbours."""
        edges, done = self._edges, set[int]()
        waiting = list(range(len(edges)))
        while waiting:
            vertex = waiting.pop()
            if vertex in done or len(edges[vertex]) > 2:
                continue
            done.add(vertex)
            ties = [(other, cost, edges[other].pop(vertex)) for other, cost in edges[vertex].items()]
            edges[vertex] = {}
            best = [
                min(self._cost(vertex, True, ties, sides), self._cost(vertex, False, ties, sides))
                for sides in product((True, False), repeat=len(ties))
            ]
            if len(ties) == 1:
                self._fp32_cost[ties[0][0]] += best[1] - best[0]
            elif ties:
                both_low, second_fp32, first_fp32, both_fp32 = best
                self._fp32_cost[ties[0][0]] += first_fp32 - both_low
                self._fp32_cost[ties[1][0]] += both_fp32 - first_fp32
                if coupling := second_fp32 + first_fp32 - both_low - both_fp32:
                    self._link(ties[0][0], ties[1][0], coupling)
            waiting += (other for other, _, _ in ties)
            yield vertex, ties

    def _low_side(self, vertices: list[int]) -> set[int]:
        # Edges are reversed: networkx gives the smallest set around its sink, which is to be the low one.
        network: nx.DiGraph[int] = nx.DiGraph()
        network.add_nodes_from((_SOURCE, _SINK, *vertices))
        for vertex in vertices:
            if cost := self._fp32_cost[vertex]:
                network.add_edge(*((vertex, _SINK) if cost > 0 else (_SOURCE, vertex)), capacity=abs(cost))
            network.add_edges_from((v, vertex, {"capacity": c}) for v, c in self._edges[vertex].items() if c)
        _, (_, low) = nx.minimum_cut(network, _SOURCE, _SINK, flow_func=boykov_kolmogorov)
        return set(low) - {_SINK}
