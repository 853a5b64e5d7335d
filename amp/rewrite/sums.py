"""Writing a 16-bit product so that its sums are fp32, in the way that `graph/patterns/fp32_sums.py` shows."""

from __future__ import annotations

from onnx import NodeProto

from amp.graph.nodes import Node, Scope
from amp.graph.view import View
from amp.model.builder import Builder
from amp.model.formats import FLOAT, Format


class Widener:
    def __init__(self, view: View, fmt: Format) -> None:
        self._view, self._fmt = view, fmt
        self._last_copies: dict[tuple[Scope, str], str] = {}

    def widen(self, node: Node, out: Builder) -> None:
        """Replace the 16-bit product that was just made of `node`.

        The bias is added afterwards, in 16 bits: with a third Cast, TensorRT computes in fp32 or does not build.
        """
        product = NodeProto()
        product.CopyFrom(out.graph.node.pop())
        result, bias = product.output[0], next(iter(product.input[2:]), "")

        def named(role: str) -> str:
            return out.names.fresh(f"{result}_{role}")

        operands = [self._own_copy(node, port, product.input[port], out) for port in (0, 1)]
        product.input[:] = [out.cast(name, FLOAT, named("operand")) for name in operands]
        product.output[0] = named("sums")
        out.keep(product)
        narrow = out.cast(product.output[0], self._fmt.elem_type, named("unbiased") if bias else result)
        if bias and node.op != "Gemm":
            spatial_axes = len(self._view.shapes[node.inputs[1]]) - 2
            bias = out.reshape(bias, [1, -1] + [1] * spatial_axes)
        if bias:
            out.op("Add", narrow, bias, to_name=result)

    def _own_copy(self, node: Node, port: int, name: str, out: Builder) -> str:
        """TensorRT merges equal Casts, and a convolution that shares its Cast is fp32. An Identity keeps them apart."""
        if not node.op.startswith("Conv") or len(self._view.readers[node.inputs[port]]) == 1:
            return name
        key = node.scope, name
        self._last_copies[key] = out.op("Identity", self._last_copies.get(key, name))
        return self._last_copies[key]
