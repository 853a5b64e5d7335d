"""What a model holds in 16 bits."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from onnx import TensorProto

from amp.graph.nodes import Node
from amp.graph.ops import INTEGER_PRODUCTS, SHAPE_READERS
from amp.graph.patterns.fp32_sums import has_fp32_sums
from amp.graph.view import View
from amp.graph.work.bits import WeightBits, weight_bits
from amp.graph.work.costs import Costs, Measures
from amp.model.formats import FLOAT, FLOAT_TYPES, LOW_TYPES, Format


@dataclass(frozen=True)
class OpCount:
    op_type: str
    low: int
    fp32: int


@dataclass(frozen=True)
class Census:
    size: int
    """Bytes on disk, external data included."""
    work_share: float | None
    """The share of multiply-adds done in 16 bits; None when the model has none."""
    work_measured: bool
    """Whether the multiply-adds come from a run; otherwise dynamic axes were guessed."""
    casts: int
    """Float-to-float Casts of activations."""
    ops: tuple[OpCount, ...]
    """Nodes that compute on floats, most frequent op type first."""
    quantised_share: float = 0.0
    """The share of multiply-adds done on quantised operands."""
    quantised_to: tuple[str, ...] = ("int8",)
    """The types of those operands, such as int8 and fp8."""
    weights: tuple[WeightBits, ...] = ()
    """The bits of each large weight, if any is quantised."""


def take_census(view: View, measures: Measures, *, fp32_sums: bool = False) -> Census:
    """`fp32_sums` says that the target makes one 16-bit layer of a product between Casts."""
    costs = Costs(view, measures)
    counts: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
    low_work = quantised_work = total = casts = 0
    measured, quantised_to = True, set[str]()
    widened = [node for node in view.nodes if has_fp32_sums(view, node)] if fp32_sums else []
    operand_types = {node: view.elem(view.producer[node.inputs[0]].inputs[0]) for node in widened}
    merged = {view.producer[name] for node in widened for name in node.inputs[:2]}
    merged.update(view.readers[node.outputs[0]][0] for node in widened)
    for node in view.nodes:
        elem, work = operand_types.get(node) or precision_of(view, node), costs.work(node)
        if _is_float_cast(view, node):
            casts += node.inputs[0] not in view.constants and node not in merged
        elif elem and node.op not in ("Constant", *SHAPE_READERS):
            counts[elem != FLOAT][node.op] += 1
        if work and (elem or node.op in INTEGER_PRODUCTS):
            total += work
            measured = measured and costs.is_exact(node)
            if quantised := _quantised_types(view, node):
                quantised_to |= quantised
                quantised_work += work
            elif elem != FLOAT:
                low_work += work
    ops = (counts[True] + counts[False]).most_common()
    return Census(
        view.model.size(),
        low_work / total if total else None,
        measured,
        casts,
        tuple(OpCount(op, counts[True][op], counts[False][op]) for op, _ in ops),
        quantised_work / total if total else 0.0,
        tuple(sorted(quantised_to)),
        weight_bits(view),
    )


def low_format(view: View, original: View | None = None) -> Format | None:
    """The 16-bit format that the outputs owe most to, beyond what `original` had."""
    usage = _low_usage(view)
    new = usage - _low_usage(original) if original else usage
    return LOW_TYPES[(new or usage).most_common(1)[0][0]] if usage else None


def _low_usage(view: View) -> Counter[int]:
    """By type: the multiply-adds, or without any the elements. What no output depends on does not count."""
    live = view.upstream(value.name for value in view.root.graph.output)
    low = {name: view.types[name].elem for name in live if view.elem(name) in LOW_TYPES}
    costs = Costs(view, Measures())
    work: Counter[int] = Counter()
    elements: Counter[int] = Counter()
    for name, elem in low.items():
        elements[elem] += costs.size(name) or 1
        work[elem] += costs.work(view.producer[name]) if name in view.producer else 0
    return +work or elements


def precision_of(view: View, node: Node) -> int | None:
    """The element type that a node computes in, if that is fp32 or a 16-bit float."""
    for name in (*node.outputs, *node.inputs):
        if (elem := view.elem(name)) == FLOAT or elem in LOW_TYPES:
            return elem
    return None


def _is_float_cast(view: View, node: Node) -> bool:
    return node.op == "Cast" and {view.elem(node.inputs[0]), view.elem(node.outputs[0])} <= FLOAT_TYPES


def _quantised_types(view: View, node: Node) -> set[str]:
    """Runtimes merge a product with the DequantizeLinear of both operands into one quantised kernel."""
    makers = [view.producer.get(name) for name in node.inputs[:2]]
    operands = [maker.inputs[0] for maker in makers if maker and maker.op.endswith("DequantizeLinear")]
    if node.op in INTEGER_PRODUCTS:
        operands = list(node.inputs[:1]) if view.elem(node.inputs[0]) not in FLOAT_TYPES else list(node.inputs[1:2])
    elif len(operands) < 2:
        return set()
    spelt = (TensorProto.DataType.Name(view.elem(name) or TensorProto.INT8).lower() for name in operands)
    return {re.sub(r"^u|e\dm\d.*", "", name).replace("float", "fp") for name in spelt}  # float8e4m3fn is fp8
