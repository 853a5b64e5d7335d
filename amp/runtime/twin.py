"""The emulation twin: a model with every 16-bit type widened to fp32, and every such tensor rounded.

Values keep their names, so that the twin's tensors can be held against the original's.
"""

from __future__ import annotations

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, TypeProto

from amp.graph.nodes import Node, Scope
from amp.graph.ops import MOVES
from amp.graph.patterns.fp32_sums import has_fp32_sums
from amp.graph.types import TYPE_ATTRIBUTES, tensor_type_of
from amp.graph.view import View
from amp.model import walk
from amp.model.blobs import Blob
from amp.model.builder import Builder, Names
from amp.model.formats import FLOAT, LOW_TYPES, Format
from amp.model.model import Model, embed
from amp.policy.targets import Arithmetic
from amp.runtime.emulation import Emulation

_TYPE_ATTRIBUTES = (*TYPE_ATTRIBUTES, "stash_type", "precision", "softmax_precision")


def make_twin(view: View, arithmetic: Arithmetic) -> Model:
    return _Twin(view, arithmetic).model


class _Twin:
    def __init__(self, view: View, arithmetic: Arithmetic) -> None:
        self._view, self._arithmetic = view, arithmetic
        self._low = {name: LOW_TYPES[kind.elem] for name, kind in view.types.items() if kind.elem in LOW_TYPES}
        self.model = view.model.copy()
        if self._low or arithmetic.tf32:
            root = Builder(self.model.proto, self.model.proto.graph, Names(self.model.proto.graph))
            self._emulation = Emulation(view, root, arithmetic)
            self._rounded_inputs: dict[str, str] = {}
            self._graph(view.root, root)

    def _graph(self, scope: Scope, out: Builder) -> None:
        graph, protos = out.graph, out.take_nodes()
        for value in (*graph.input, *graph.output, *graph.value_info):
            _widen_type(value.type)
        # Weights stay 16-bit and are widened where they are first read, which halves the memory.
        stored: dict[str, str] = {}
        for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
            if tensor.name in self._low and tensor.name in self._view.defaults:
                self._widen_tensor(tensor)
            elif tensor.name in self._low:
                name = tensor.name
                stored[name] = tensor.name = out.names.fresh(f"{name}_stored")
        for value in graph.input if scope.owner is None else ():
            if fmt := self._rounds(value.name):
                self._rounded_inputs[value.name] = self._emulation.round(out, value.name, fmt)

        def provide(names: list[str]) -> None:
            for name in names:
                if name in stored:
                    self._emulation.widen(out, stored.pop(name), self._low[name], name)

        for node, proto in zip(scope.nodes, protos, strict=True):
            provide(walk.reads(proto))
            self._node(node, proto, out)
        provide([value.name for value in graph.output])

    def _rounds(self, name: str) -> Format | None:
        return self._low.get(name) if name in self._low and not self._view.types[name].container else None

    def _node(self, node: Node, proto: NodeProto, out: Builder) -> None:
        if self._rounded_inputs:
            proto.input[:] = [self._rounded_inputs.get(name, name) for name in proto.input]
        if node.op == "BitCast" and (fmt := self._low.get(node.inputs[0])):
            proto.input[0] = out.cast(proto.input[0], fmt.elem_type)
        if node.op in ("Cast", "Constant", "BitCast") and (fmt := self._rounds(node.outputs[0])):
            proto.output[0] = out.names.fresh("amp_narrow")  # these do run in 16 bits on any CPU
            out.keep(proto)
            self._emulation.widen(out, proto.output[0], fmt, node.outputs[0])
            return
        for given in proto.attribute:
            if given.type == AttributeProto.INT and given.name in _TYPE_ATTRIBUTES and given.i in LOW_TYPES:
                given.i = FLOAT
            elif given.type == AttributeProto.TENSOR and given.t.data_type in LOW_TYPES:
                self._widen_tensor(given.t)
            elif given.type == AttributeProto.TYPE_PROTO:
                _widen_type(given.tp)
        for body, graph in zip(node.bodies, walk.subgraphs(proto), strict=True):
            self._graph(body, out.inside(graph))
        # Pad may bring a value of its own, and a sequence that was fed has not been rounded yet.
        exact = node.op in MOVES and node.op not in ("Pad", "SequenceAt", "ConcatFromSequence", "OptionalGetElement")
        rounded = {name: fmt for name in node.outputs if not exact and (fmt := self._rounds(name))}
        raw = {name: out.names.fresh("amp_raw") for name in rounded}
        proto.output[:] = [raw.get(name, name) for name in node.outputs]
        first = next(filter(None, node.outputs), "")
        if self._arithmetic.fp32_sums and has_fp32_sums(self._view, node):
            operands = self._low[self._view.producer[node.inputs[0]].inputs[0]]
            self._emulation.compute(out, proto, operands, first, fp32_sums=True)
        elif first in self._low or self._view.elem(first) == FLOAT:
            self._emulation.compute(out, proto, self._low.get(first), first)
        else:
            out.keep(proto)
        for name, fmt in rounded.items():
            self._emulation.round(out, raw[name], fmt, name)

    def _widen_tensor(self, tensor: TensorProto) -> None:
        content = self.model.array(tensor).astype(np.float32).tobytes()
        tensor.ClearField("int32_data")
        tensor.data_type = FLOAT
        if self.model.blob(tensor):
            self.model.detach(tensor, Blob(content))
        else:
            embed(tensor, content)


def _widen_type(declared: TypeProto) -> None:
    inner = tensor_type_of(declared)
    if inner is not None and inner.elem_type in LOW_TYPES:
        inner.elem_type = FLOAT
