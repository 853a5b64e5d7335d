"""What a run over several models has to know of each one before it starts on the first."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto, TensorProto

from amp.errors import InputError
from amp.model import walk
from amp.model.formats import FLOAT, LOW_TYPES
from amp.model.load import data_names_of, parse

_CONVERTED, _16_BIT = "converted by amp", "16-bit"
_MARKS_OF_QUANTISING = ("Quantize", "QLinear", "Integer", "NBits", "Bnb4", "FpQ4", "QGemm", "QAttention", "QMoE")


@dataclass(frozen=True)
class Outline:
    path: Path
    problem: str = ""
    """Why the file cannot be read, in which case nothing else is known."""
    variant: str = ""
    """Such as "quantised"; empty for an fp32 model."""
    data_names: frozenset[str] = frozenset()
    inputs: frozenset[str] = frozenset()
    outputs: frozenset[str] = frozenset()
    fp32_io: frozenset[str] = frozenset()
    """The inputs and outputs that are fp32 tensors."""
    nodes: frozenset[str] = frozenset()
    """The names of its nodes and of their outputs."""

    @property
    def is_16_bit(self) -> bool:
        return self.variant in (_CONVERTED, _16_BIT)

    @property
    def files(self) -> list[Path]:
        return [self.path, *(self.path.parent / name for name in sorted(self.data_names) if "\0" not in name)]


def outline(path: Path) -> Outline:
    try:
        proto = parse(path)
    except InputError as error:
        return Outline(path, problem=str(error))
    nodes = [*walk.nodes(proto.graph), *(node for function in proto.functions for node in function.node)]
    interface = (*proto.graph.input, *proto.graph.output)
    return Outline(
        path,
        variant=_variant(proto, {node.op_type for node in nodes}),
        data_names=frozenset(data_names_of(proto)),
        inputs=frozenset(value.name for value in proto.graph.input),
        outputs=frozenset(value.name for value in proto.graph.output),
        fp32_io=frozenset(value.name for value in interface if value.type.tensor_type.elem_type == FLOAT),
        nodes=frozenset(name for node in nodes for name in (node.name, *node.output)),
    )


def _variant(proto: ModelProto, ops: set[str]) -> str:
    if any(entry.key == "amp.plan" for entry in proto.metadata_props):
        return _CONVERTED
    if any(mark in op or mark.lower() in op for op in ops for mark in _MARKS_OF_QUANTISING):
        return "quantised"
    counts: Counter[int] = Counter()
    for tensor in walk.tensors(proto):
        counts[tensor.data_type] += math.prod(tensor.dims)
    if sum(counts[elem] for elem in LOW_TYPES) > counts[FLOAT]:
        return _16_BIT
    if counts[TensorProto.INT8] + counts[TensorProto.UINT8] > counts[FLOAT] > 0:
        return "quantised"
    takes = {value.type.tensor_type.elem_type for value in proto.graph.input}
    return _16_BIT if not counts[FLOAT] and takes & LOW_TYPES.keys() and FLOAT not in takes else ""
