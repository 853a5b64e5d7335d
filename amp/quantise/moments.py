"""Measuring, on the samples, the vectors that each weight is multiplied with, and the rows that are looked up."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import ValueInfoProto

from amp.graph.nodes import Node
from amp.graph.view import View
from amp.model import walk
from amp.model.builder import Builder, Names, attribute
from amp.model.formats import FLOAT, Array
from amp.plan.weights import Weight
from amp.policy.targets import Arithmetic
from amp.policy.weight_formats import Use
from amp.quantise.rounding import Moments
from amp.runtime.explaining import explained
from amp.runtime.runner import emulated, open_runner
from amp.samples.samples import Samples
from amp.verification.reference import Harness

_LEAST_MEMORY = (
    1 << 29
)  # bytes that one pass over the samples may always fill; a larger model gets a quarter of its size
_ONE_EXACT_ROW_IN = 256  # which adds a few percent to a table of 4 bits
_MOST_VECTORS = 4096  # of one sample; neighbouring places of a picture tell little that is new


class Source(NamedTuple):
    """Where the vectors come from. Weights with the same sources share their moments."""

    value: str
    length: int
    window: tuple[tuple[int, ...], ...] = ()
    """For a convolution: its kernel's shape, its strides, its dilations and its pads."""


Sources = tuple[Source, ...]


def most_used_rows(
    view: View, weights: Sequence[Weight], samples: Samples | None, harness: Harness
) -> dict[Weight, Array]:
    """Of each table that is only looked up: the few rows that the samples use most, such as the padding's."""
    tables = [weight for weight in weights if all(reader.use is Use.TABLE for reader in weight.readers)]
    ids = {table: [node.inputs[1] for node, _, _ in table.readers if _leaves_its_graph(node)] for table in tables}
    counts, wanted = {table: np.zeros(table.rows, np.int64) for table in tables}, set[str]().union(*ids.values())
    for values in _values(view, wanted, samples, harness) if samples and wanted else ():
        for table, names in ids.items():
            for name in names:
                np.add.at(counts[table], values[name].astype(np.int64).ravel(), 1)
    most = {table: np.argsort(-counts[table], kind="stable")[: table.rows // _ONE_EXACT_ROW_IN] for table in tables}
    return {table: rows[counts[table][rows] > 1] for table, rows in most.items()}


def measure(
    view: View, weights: Sequence[Weight], samples: Samples | None, harness: Harness
) -> Iterator[tuple[list[Weight], Moments | None]]:
    """All the weights, in groups that share their inputs. A pass takes as many layers as fit into little memory."""
    groups: dict[Sources, list[Weight]] = {}
    for weight in weights:
        groups.setdefault(_sources(view, weight) if samples else (), []).append(weight)
    if plain := groups.pop((), None):
        yield plain, None
    waiting, room = list(groups), max(_LEAST_MEMORY, view.model.size() // 4)
    while waiting and samples:
        sizes = np.cumsum([4 * sources[0].length ** 2 for sources in waiting])
        count = max(1, int(np.searchsorted(sizes, room)))
        now, waiting = waiting[:count], waiting[count:]
        measured = _one_pass(view, now, samples, harness)
        for sources in now:
            yield groups[sources], measured.pop(sources, None)


def _sources(view: View, weight: Weight) -> Sources:
    found = []
    for node, use, _ in weight.readers:
        if not _leaves_its_graph(node):
            continue
        if use is Use.MATMUL:
            found.append(Source(node.inputs[0], weight.columns))
        elif node.op == "Conv" and attribute(node.proto, "group", 1) == 1 and node.inputs[1] in weight.copies:
            kernel = tuple(view.constants[node.inputs[1]].dims[2:])
            defaults = {"strides": [1] * len(kernel), "dilations": [1] * len(kernel), "pads": [0] * 2 * len(kernel)}
            window = (kernel, *(tuple(attribute(node.proto, name, usual)) for name, usual in defaults.items()))
            found.append(Source(node.inputs[0], weight.columns, window))
    return tuple(dict.fromkeys(found))


def _leaves_its_graph(node: Node) -> bool:
    """A branch can give a value out. A loop's body can only if the value's shape stays the same."""
    owner = node.scope.owner
    while owner and owner.op == "If":
        owner = owner.scope.owner
    return owner is None


def _one_pass(view: View, wanted: Sequence[Sources], samples: Samples, harness: Harness) -> dict[Sources, Moments]:
    measured: dict[Sources, Moments] = {}
    for values in _values(view, {source.value for sources in wanted for source in sources}, samples, harness):
        for sources in wanted:
            for source in sources:
                if (vectors := _vectors(values[source.value], source)).size:
                    gram, count = measured.get(sources, (0, 0))
                    measured[sources] = Moments(gram + vectors.T @ vectors, count + len(vectors))
    return measured


def _values(view: View, names: set[str], samples: Samples, harness: Harness) -> Iterator[dict[str, Array]]:
    """For each sample, these inner values of the model, in fp32. Nothing runs that they do not need."""
    model = emulated(view, Arithmetic())
    root = Builder(model.proto, model.proto.graph, Names(model.proto.graph))
    outputs = _export(root, names)
    needed, kept = set(outputs.values()), []
    for node in reversed(root.take_nodes()):
        if not needed.isdisjoint(node.output):
            needed.update(walk.reads(node))
            kept.append(node)
    root.graph.node.extend(reversed(kept))
    root.graph.ClearField("output")
    root.graph.output.extend(ValueInfoProto(name=name) for name in outputs.values())
    with explained(view), open_runner(model, harness.cpu) as runner:
        for index in range(len(samples)):
            harness.progress("measuring the layers' inputs", index, len(samples))
            with explained(view, samples.labels[index]):
                values = runner.run(samples[index])
            yield {name: values[output] for name, output in outputs.items()}


def _export(out: Builder, names: set[str]) -> dict[str, str]:
    """For each of these values that the graph or its branches hold, a new one in the graph itself.

    A branch that is not taken gives an empty tensor.
    """
    own = {*walk.given_names(out.graph), *(name for node in out.graph.node for name in node.output)}
    exported = {}
    for node in (node for node in out.graph.node if node.op_type == "If"):
        branches = [out.inside(graph) for graph in walk.subgraphs(node)]
        for branch in branches:
            for name, inner in _export(branch, names).items():
                for each in branches:
                    given = inner if each is branch else each.op("Identity", each.constant([]))
                    each.graph.output.add(name=given)
                exported[name] = out.names.fresh("amp_input")
                node.output.append(exported[name])
    return exported | {name: out.cast(name, FLOAT) for name in sorted(own & names)}


def _vectors(value: Array, source: Source) -> Array:
    """A row for each vector: for a convolution, for each place of its window."""
    if not value.size or not source.window:
        return value.reshape(-1, source.length)
    kernel, strides, dilations, pads = source.window
    rank = len(kernel)
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    ends = [
        max(end, far - size - start)
        for start, end, far, size in zip(pads, pads[rank:], reach, value.shape[2:], strict=False)
    ]
    padded = np.pad(value, [(0, 0), (0, 0), *zip(pads, ends, strict=False)])
    windows = sliding_window_view(padded, reach, tuple(range(2, 2 + rank)))
    windows = windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
    windows = np.moveaxis(windows, 1, 1 + rank)
    places = windows.shape[: 1 + rank]
    chosen = np.random.default_rng(0).permutation(math.prod(places))[:_MOST_VECTORS]
    return np.asarray(windows[np.unravel_index(np.sort(chosen), places)].reshape(-1, source.length))
