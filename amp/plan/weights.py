"""The large weights of a model, each as one matrix with a row for every output, and the formats that each may get."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from amp.graph.nodes import Node
from amp.graph.ops import DOT_PRODUCTS
from amp.graph.roles import roles_of
from amp.graph.view import View
from amp.graph.work.bits import SMALLEST_WEIGHT
from amp.model.builder import attribute
from amp.model.formats import Array
from amp.plan.plan import Plan
from amp.plan.planner import Planner
from amp.policy.weight_formats import Storage, Use, WeightFormat

_SMALL_TABLE = 0.02  # of all weights' values
_SHORTEST_ROW = 16  # a shorter one has too few values to pay for its scale


class Reader(NamedTuple):
    node: Node
    use: Use
    is_transposed: bool
    """Whether the constant is stored with a column, and not a row, for each output."""


@dataclass(frozen=True, eq=False)
class Weight:
    copies: Mapping[str, bool]
    """The constants that hold it, each with whether it is transposed. An exporter may store a tied weight twice."""
    rows: int
    columns: int
    readers: tuple[Reader, ...]
    formats: tuple[WeightFormat, ...] = ()
    """At most one for each number of bits, the fewest first."""

    @property
    def name(self) -> str:
        return next(iter(self.copies))

    def matrix(self, view: View) -> Array:
        values = view.model.array(view.constants[self.name])
        return values.T if self.copies[self.name] else values.reshape(self.rows, self.columns)

    def as_stored(self, view: View, matrix: Array) -> dict[str, Array]:
        """Other values for each of its copies."""
        return {
            name: np.ascontiguousarray(matrix.T if is_transposed else matrix).reshape(view.shapes[name])  # type: ignore[arg-type]
            for name, is_transposed in self.copies.items()
        }


def find_weights(planner: Planner, plan: Plan, fewest_bits: int) -> list[Weight]:
    """Those that have a format on the target. A weight that must be exact, even in an fp32 node, has none."""
    view, sites, by_content = planner.facts.view, planner.sites, dict[object, Weight]()
    storable = planner.storable(plan.fp32, ())
    for name in filter(view.constants.__contains__, planner.facts.constants.extents):
        dims = list(view.constants[name].dims)
        is_low = name not in sites.fixed_reads and all(site.key in plan.low for site in sites.readers[name])
        if len(dims) < 2 or math.prod(dims) < SMALLEST_WEIGHT or not (is_low or name in storable):
            continue
        readers = list(_readers(view, plan, name))
        if not readers or None in readers:
            continue
        weight = _weight(name, dims, tuple(filter(None, readers)))
        matrix = weight.matrix(view)
        if weight.columns < _SHORTEST_ROW or not np.isfinite(matrix).all():
            continue
        content = matrix.shape, hashlib.sha256(np.ascontiguousarray(matrix).data).digest()
        if same := by_content.get(content):
            weight = replace(same, copies={**same.copies, **weight.copies}, readers=same.readers + weight.readers)
        by_content[content] = weight
    order = {node: index for index, node in enumerate(view.nodes)}
    weights = sorted(by_content.values(), key=lambda weight: min(order[reader.node] for reader in weight.readers))
    weights = [replace(weight, formats=_formats(weight, planner, fewest_bits)) for weight in weights]
    least = _SMALL_TABLE * sum(weight.rows * weight.columns for weight in weights)
    return [weight for weight in weights if weight.formats and not _is_small_table(weight, least)]


def _is_small_table(weight: Weight, least: float) -> bool:
    """Such as one of positions. It would save next to nothing, and short samples leave most of its rows untried."""
    return weight.rows * weight.columns < least and all(reader.use is Use.TABLE for reader in weight.readers)


def _readers(view: View, plan: Plan, name: str, is_copy: bool = False) -> Iterator[Reader | None]:
    """None stands for a reader that takes no dot product and looks nothing up."""
    is_matrix = len(view.shapes.get(name, ())) == 2
    if name in view.outputs:
        yield None
    for node in view.readers.get(name, ()):
        ports = [port for port, read in enumerate(node.inputs) if read == name]
        if node.op == "Identity" or (node.op == "Transpose" and attribute(node.proto, "perm", [1, 0]) == [1, 0]):
            flips = node.op == "Transpose"
            for found in _readers(view, plan, node.outputs[0], is_copy=True) if is_matrix else [None]:
                yield found and found._replace(is_transposed=found.is_transposed != flips)
        elif node.op == "Gather" and ports == [0] and is_matrix and not attribute(node.proto, "axis"):
            yield Reader(node, Use.TABLE, False)
        elif node.op in ("MatMul", "Gemm") and ports == [1] and is_matrix:
            is_plain = [attribute(node.proto, key, 1) for key in ("alpha", "beta")] == [1, 1]
            is_plain &= not attribute(node.proto, "transA") and not (is_copy and node.outputs[0] in plan.rescales)
            yield Reader(node, Use.MATMUL if is_plain else Use.OTHER, not attribute(node.proto, "transB"))
        else:
            is_weight = node.op in DOT_PRODUCTS and "Attention" not in node.op and "NBits" not in node.op
            yield Reader(node, Use.OTHER, False) if is_weight else None


def _weight(name: str, dims: list[int], readers: tuple[Reader, ...]) -> Weight:
    is_transposed = readers[0].is_transposed
    if any(reader.is_transposed != is_transposed for reader in readers):  # no one layout suits their kernels
        readers = tuple(reader._replace(use=Use.OTHER) for reader in readers)
    rows = dims[0] if "Conv" in readers[0].node.op else dims[1] if is_transposed else math.prod(dims[:-1])
    return Weight({name: is_transposed}, rows, math.prod(dims) // rows, readers)


def _formats(weight: Weight, planner: Planner, fewest_bits: int) -> tuple[WeightFormat, ...]:
    view, uses, by_bits = planner.facts.view, {reader.use for reader in weight.readers}, dict[int, WeightFormat]()
    for each in planner.facts.policy.target.quantised.formats:
        # Only MatMulNBits can fill a last block up.
        fills_blocks = weight.columns % (each.block or 1) == 0
        is_possible = uses <= each.uses and view.model.opset >= each.first_opset
        is_possible &= fills_blocks or (each.storage is Storage.PACKED and uses == {Use.MATMUL})
        if is_possible and each.bits >= fewest_bits and (not each.only_decoders or roles_of(view).caches):
            by_bits.setdefault(each.bits, each)
    return tuple(by_bits[bits] for bits in sorted(by_bits))
