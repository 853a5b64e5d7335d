"""Writing a 16-bit product so that its sums are fp32, in the way that `graph/patterns/fp32_sums.py` shows."""

from __future__ import annotations

from onnx import NodeProto

from amp.graph.nodes import Node
from amp.graph.view import View
from amp.model.builder import Builder
from amp.model.formats import FLOAT, Format


def widen_sums(view: View, node: Node, out: Builder, fmt: Format) -> None:
    """Replace the 16-bit product that was just made of `node`.

    The bias is added afterwards, in 16 bits: with a third Cast, TensorRT computes in fp32 or does not build.
    """
    product = NodeProto()
    product.CopyFrom(out.graph.node.pop())
    result, bias = product.output[0], [name for name in product.input[2:] if name]

    def named(role: str) -> str:
        return out.names.fresh(f"{result}_{role}")

    product.input[:] = [out.cast(name, FLOAT, named("operand")) for name in product.input[:2]]
    product.output[0] = named("sums")
    out.keep(product)
    narrow = out.cast(product.output[0], fmt.elem_type, named("unbiased") if bias else result)
    if bias and node.op != "Gemm":
        spatial_axes = len(view.shapes[node.inputs[1]]) - 2
        bias = [out.reshape(bias[0], [1, -1] + [1] * spatial_axes)]
    if bias:
        out.op("Add", narrow, bias[0], to_name=result)
