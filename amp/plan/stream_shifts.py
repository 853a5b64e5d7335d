"""Which residual streams to scale, and by how much."""

from __future__ import annotations

import math

import networkx as nx

from amp.graph.patterns.streams import Stream, find_streams
from amp.graph.view import View
from amp.graph.work.costs import Measures
from amp.model.formats import Format
from amp.plan.hazard import HEADROOM

_CLEARANCE = 16  # a scaled tensor's peak stays this many times above the least that is safe


def stream_shifts(view: View, measures: Measures, fmt: Format) -> dict[str, int]:
    """For each stream that is too large, the smallest k for which 2**-k times it fits, if one does."""
    top, bottom = fmt.largest / HEADROOM, fmt.smallest_normal * HEADROOM * _CLEARANCE
    if all(seen.largest <= top for seen in measures.ranges.values()):
        return {}
    shifts = {}
    for streams in _sharing_weights(view):
        peaks = [measures.ranges[name].largest for s in streams for name in s.values if name in measures.ranges]
        peaks += [measures.inside.get(node.outputs[0], 0.0) for s in streams for node in s.norms]  # a skip norm's sum
        if max(peaks) > top:
            shift = math.ceil(math.log2(max(peaks) / top))
            if math.ldexp(min(filter(None, peaks)), -shift) >= bottom:
                shifts.update({stream.values[0]: shift for stream in streams})
    return shifts


def _sharing_weights(view: View) -> list[list[Stream]]:
    """Streams that share a weight, as the branches of a merged decoder do, get one shift, so that it is stored once."""
    streams = list(filter(_is_worth_scaling, find_streams(view)))
    sharing: nx.Graph[int | str] = nx.Graph()
    for index, stream in enumerate(streams):
        nx.add_star(sharing, [index, *stream.weights(view)])
    return [[streams[m] for m in members if isinstance(m, int)] for members in nx.connected_components(sharing)]


def _is_worth_scaling(stream: Stream) -> bool:
    """A fence costs two Casts for each norm, and scaling costs a Mul wherever no weight can take it."""
    return len(stream.norms) > 1 and len(stream.entering) + len(stream.leaving) < 2 * len(stream.norms)
