"""Where the samples say too little for a result within tolerance to count as passed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from amp.graph.nodes import Node
from amp.graph.ops import DOT_PRODUCTS
from amp.graph.patterns.guarded import is_guarded
from amp.graph.view import View
from amp.graph.work.census import precision_of
from amp.model.formats import FLOAT_TYPES, LOW_TYPES, Array
from amp.samples.samples import Samples
from amp.samples.spool import Values
from amp.verification.error import arrays_in
from amp.verification.expected import Expected
from amp.verification.findings import OutputCheck
from amp.verification.scales import MANY

_MANY = 512  # values; so many that are all the same are a blank picture, or the like
_NEAR = 0.1


def unrun_nodes(converted: View, graphs_run: Collection[int]) -> list[Node]:
    """The nodes that no sample ran, and that read something rounded or give something to be rounded."""
    scopes = [scope for position, scope in enumerate(converted.scopes) if position not in graphs_run]
    # Every sample is run on the fallbacks, and amp keeps a fast way only if calibration has reached it.
    scopes = [scope for scope in scopes if not (scope.owner and is_guarded(scope.owner))]
    if not scopes:
        return []
    low = [name for name, kind in converted.types.items() if kind.elem in LOW_TYPES]
    rounded = converted.downstream(low)
    to_be_rounded = converted.upstream(low, lambda step: converted.elem(step.source) in FLOAT_TYPES)

    def matters(node: Node) -> bool:
        reads_rounded = any(name in rounded and converted.elem(name) in FLOAT_TYPES for name in node.inputs)
        return reads_rounded or not to_be_rounded.isdisjoint(node.outputs)

    return [node for scope in scopes for node in scope.nodes if matters(node)]


def starved_nodes(converted: View, sizes: Mapping[str, int]) -> list[Node]:
    """The 16-bit matmuls that had only empty tensors, as an expert has to which no token was sent."""
    matmuls = (node for node in converted.nodes if node.op in DOT_PRODUCTS and sizes.get(node.outputs[0]) == 0)
    return [node for node in matmuls if precision_of(converted, node) in LOW_TYPES]


def idle_samples(samples: Samples, expected: Expected, helpers: Collection[str]) -> Iterator[str]:
    """`helpers` names the inputs that may well hold a single value, such as masks and state."""
    blank: str | None = None
    for index in range(len(samples)):
        blank = _blank_input(samples[index], helpers)
        if blank is None:
            break
    if blank:
        yield f"the samples exercise next to nothing: in each, the input {blank!r} holds a single value, such as 0"

    empty, silent = set(expected.floats), all(expected.floats.values())
    for index in range(len(expected)):
        if not (empty or silent):
            break
        for name, value in expected[index].items():
            arrays = arrays_in(value)
            silent = silent and not any(array.any() for array in arrays)
            if any(array.size for array in arrays):
                empty.discard(name)
    yield from (f"output {name!r} is empty on every sample" for name in expected.floats if name in empty)
    if silent and not empty and not blank:
        yield "the samples exercise next to nothing: the original gives only zeros on them"


def barely_differ(samples: Samples) -> bool:
    """Whether all rows of all samples are next to the first, as the frames of a still video are."""
    first, rows = samples[samples.order[0]], 0
    for place, index in enumerate(samples.order):
        for name, value in samples[index].items():
            like = first.get(name)
            if not (isinstance(value, np.ndarray) and isinstance(like, np.ndarray) and _is_near(value, like)):
                return False
            rows = max(rows, place + (len(value) if value.ndim > 1 else 1))
    return rows > 1


def _is_near(values: Array, like: Array) -> bool:
    """Whether each row lies far nearer to the other's first row than the values in that lie to each other."""
    values, like = np.atleast_2d(values, like)
    if values.shape[1:] != like.shape[1:] or not (values.size and like.size):
        return values.shape == like.shape
    if like.dtype.kind != "f" or like[0].size < MANY:
        return bool((values == like[0]).all())
    with np.errstate(all="ignore"):
        gaps, pattern = np.abs(values - like[0]), np.abs(like[0] - np.median(like[0]))
        return not gaps.any() or bool(np.sqrt(np.mean(np.square(gaps))) < _NEAR * np.median(pattern))


def no_detections(checks: Iterable[OutputCheck]) -> Iterator[str]:
    for check in checks:
        if check.boxes == 0:
            yield f"the original detects nothing in {check.name!r} on any sample"
            return


def _blank_input(sample: Values, helpers: Collection[str]) -> str | None:
    """The largest input, if it and all of its size are blank. Small ones, such as a picture's size, say nothing."""
    data = {name: value for name, value in sample.items() if isinstance(value, np.ndarray) and name not in helpers}
    size = max((array.size for array in data.values()), default=0)
    largest = [name for name, array in data.items() if array.size == size]
    return largest[0] if size and all(_is_blank(data[name]) for name in largest) else None


def _is_blank(values: Array) -> bool:
    if values.dtype.kind not in "fiu":
        return False
    return not values.any() or (values.size >= _MANY and values.min() == values.max())
