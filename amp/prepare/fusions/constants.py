"""Folding what is constant, such as a weight norm, where that stores nothing twice."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from functools import cache

import networkx as nx
from onnx import TensorProto, helper

from amp.graph.nodes import Node
from amp.graph.shapes.evaluate import CANNOT_EVALUATE, EVALUATED, evaluate
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model.blobs import Computed, Scratch
from amp.model.formats import FLOAT, INTEGERS, Array
from amp.model.model import INLINE_BYTES
from amp.prepare.match import Kind, Lowering, Match
from amp.prepare.record import LoweringId

ID = LoweringId("folded constant")
_FOLDED_TYPES = INTEGERS | {FLOAT, TensorProto.DOUBLE, TensorProto.BOOL}
_LARGEST = 1 << 24  # elements; each step of a fold is held in memory
_SMALL = 16  # elements by which a fold may grow the file


def find(view: View, same: Mapping[str, str], kept: Collection[str]) -> Iterator[Match]:
    def may_fold(node: Node) -> bool:
        """A size that is the same for every input, such as that of a head, is a constant too."""
        return node.op == "Shape" or (node.op in EVALUATED and all(name in view.constants for name in node.inputs))

    if any(map(may_fold, view.nodes)):
        yield from _Folder(view, same, kept).matches()


class _Folder:
    def __init__(self, view: View, same: Mapping[str, str], kept: Collection[str]) -> None:
        self._view, self._known, self._same = view, symbolic(view), same
        self._standing_in = {other for name, other in self._same.items() if self._has_kept_reader(name)}
        self._scratch = cache(Scratch)
        self._foldable: dict[str, Node] = {}
        for node in view.nodes:
            if self._is_foldable(node) and node.outputs[0] not in kept:
                self._foldable[node.outputs[0]] = node
        self._order = {name: place for place, name in enumerate(self._foldable)}

    def matches(self) -> Iterator[Match]:
        """Nodes that share a tensor of weights are folded together, or not at all."""
        view, order = self._view, self._order
        groups: nx.Graph[str] = nx.Graph()
        for name in self._foldable:
            groups.add_node(name)
            groups.add_edges_from((name, read) for read in self._reads(name) if self._is_weight(read))
        for group in nx.connected_components(groups):
            made = sorted(group & order.keys(), key=order.__getitem__)
            needed = [name for name in made if self._is_read_outside(name)]
            sources = group - order.keys()
            grows = sum(map(self._size, needed)) > sum(map(self._size, sources)) + _SMALL
            if grows or any(map(self._is_read_outside, sources)):
                continue
            try:
                arrays = self._arrays(needed)
            except CANNOT_EVALUATE:
                continue
            for name in needed:
                yield Match(Kind.CONSTANT, name, [view.producer[name]], [self._lowering(name, arrays[name])])

    def _is_foldable(self, node: Node) -> bool:
        view, name = self._view, next(iter(node.outputs), "")
        if name in view.constants or name in self._same or name in view.outputs or len(node.outputs) != 1:
            return False
        if self._known.numbers(name) is not None:
            return True
        reads = [self._same.get(read, read) for read in node.inputs if read]
        if node.op not in EVALUATED or not all(read in view.constants or read in self._foldable for read in reads):
            return False
        return all(view.elem(value) in _FOLDED_TYPES and self._size(value) <= _LARGEST for value in (name, *reads))

    def _has_kept_reader(self, name: str) -> bool:
        return any(self._same.keys().isdisjoint(reader.outputs) for reader in self._view.readers.get(name, []))

    def _reads(self, name: str) -> list[str]:
        if self._known.numbers(name) is not None:
            return []
        return [self._same.get(read, read) for read in self._foldable[name].inputs]

    def _size(self, name: str) -> float:
        shape = self._known.shapes.get(name)
        if shape is None:
            return math.inf
        return math.prod(size if isinstance(size, int) else math.inf for size in shape)

    def _is_weight(self, name: str) -> bool:
        return bool(name) and self._size(name) > (1 if self._view.elem(name) == FLOAT else _SMALL)

    def _is_read_outside(self, name: str) -> bool:
        if name in self._view.outputs:
            return True
        for reader in self._view.readers.get(name, []):
            result = next(iter(reader.outputs), "")
            if result not in self._foldable and self._same.get(result) not in self._foldable:
                return True
        return name in self._foldable and name in self._standing_in

    def _arrays(self, names: list[str]) -> dict[str, Array]:
        """These values, and all that they are made from."""
        view, wanted, waiting = self._view, set(names), list(names)
        while waiting:
            reads = set(filter(None, self._reads(name))) if (name := waiting.pop()) in self._foldable else set()
            waiting += reads - wanted
            wanted |= reads
        arrays = {name: view.model.array(view.constants[name]) for name in wanted if name in view.constants}
        for name in sorted(wanted - arrays.keys(), key=self._order.__getitem__):
            numbers, operands = self._known.numbers(name), [arrays.get(read) for read in self._reads(name)]
            arrays[name] = evaluate(self._foldable[name], operands) if numbers is None else numbers
        return arrays

    def _lowering(self, name: str, array: Array) -> Lowering:
        elem, dims = self._view.types[name].elem, array.shape
        content = array.astype(helper.tensor_dtype_to_np_dtype(elem), copy=False).tobytes()
        kept = self._scratch().keep(content) if len(content) >= INLINE_BYTES else _in_memory(content)
        return Lowering(ID, lambda out: out.weight(name, dims, kept, elem))


def _in_memory(content: bytes) -> Computed:
    return Computed(len(content), lambda: iter([content]))
