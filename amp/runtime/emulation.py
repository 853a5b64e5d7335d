"""A target's 16-bit arithmetic, spelled out in fp32 ops that any CPU runs."""

from __future__ import annotations

import math

from onnx import NodeProto

from amp.graph.ops import SCALABLE
from amp.model import walk
from amp.model.builder import Builder, attribute
from amp.model.formats import FLOAT, FP16, Format
from amp.policy.targets import Arithmetic
from amp.runtime.noise import Draws

_ROUNDING_RMS = 2.1e-4  # the relative error of one rounding to fp16, over a binade
_LOST_BELOW = 8e-5  # a term this much smaller than the result is half lost; fitted to sums in numpy's float16
_TINY = 1e-30


class Emulation:
    def __init__(self, root: Builder, arithmetic: Arithmetic) -> None:
        self._arithmetic, self._draws = arithmetic, Draws(root)

    def round(self, out: Builder, name: str, form: Format, to_name: str = "", shift: int = 0) -> str:
        """onnxruntime drops the rounding between two 16-bit nodes, but keeps an explicit pair of Casts."""
        if not shift:
            return self.widen(out, out.cast(name, form.elem_type), form, to_name)
        rounded = self.round(out, out.op("Mul", name, out.constant(math.ldexp(1, -shift))), form)
        return out.op("Mul", rounded, out.constant(math.ldexp(1, shift)), to_name=to_name)

    def widen(self, out: Builder, name: str, form: Format, to_name: str = "") -> str:
        if not self._arithmetic.flush_subnormals:
            return out.cast(name, FLOAT, to_name)
        wide = out.cast(name, FLOAT)
        normal = out.op("Not", out.op("Less", out.op("Abs", wide), out.constant(form.smallest_normal)))
        return out.op("Mul", wide, out.cast(normal, FLOAT), to_name=to_name)

    def compute(self, out: Builder, node: NodeProto, form: Format | None) -> None:
        """Append a node whose data is fp32 here, and in `form` (None for fp32) on the target."""
        is_product = walk.op_name(node) in SCALABLE
        operands = list(node.input[:2])
        if is_product and form is None and self._arithmetic.tf32:
            operands = [_to_tf32(out, name) for name in operands]
        kept = out.keep(node)
        kept.input[:2] = operands
        # Tensor cores sum bf16 products in fp32, whatever they do for fp16.
        if is_product and form is FP16 and self._arithmetic.accumulate != "fp32":
            kept.output[0] = out.names.fresh("amp_exact")
            out.op("Add", kept.output[0], self._summing_error(out, node, kept.output[0]), to_name=node.output[0])

    def _summing_error(self, out: Builder, node: NodeProto, result: str) -> str:
        """What rounding every partial sum adds, drawn from its distribution.

        On the way to a result y, the partial sums of K terms whose squares add up to Q are a random
        bridge, with a mean square of y²/3 + Q/6. Each is rounded, and terms that are zero round nothing.
        Terms far smaller than the sum, as most are after a Softmax, are lost outright.
        """
        left, right = node.input[:2]

        def product(first: str, second: str) -> str:
            twin = out.keep(node)
            twin.name = ""
            twin.input[:] = [first, second, *([out.constant(0)] if node.op_type == "Gemm" else [])]
            twin.output[0] = out.names.fresh("amp_product")
            return twin.output[0]

        def square(name: str) -> str:
            return out.op("Mul", name, name)

        def present(name: str) -> str:
            return out.cast(out.op("Greater", out.op("Abs", name), out.constant(0)), FLOAT)

        gain = abs(attribute(node, "alpha", 1.0)) or 1.0
        terms = out.op("Abs", product(present(left), present(right)))
        squares = out.op("Abs", product(square(left), square(right)))
        bridge = out.op(
            "Add",
            out.op("Mul", square(result), out.constant(1 / 3)),
            out.op("Mul", squares, out.constant(gain / 6)),
        )
        variance = out.op("Mul", bridge, out.op("Mul", terms, out.constant(_ROUNDING_RMS**2 / gain)))
        noise = self._draws.draw(out, out.op("Shape", result), node.name or node.output[0], normal=True)
        sizes = [out.op("ReduceMean", square(name), keepdims=0) for name in (result, right)]
        limit = out.op("Div", sizes[0], out.op("Add", sizes[1], out.constant(_TINY)))
        limit = out.op("Add", out.op("Mul", limit, out.constant((_LOST_BELOW / gain) ** 2)), out.constant(_TINY))
        lost = product(out.op("Mul", left, out.op("Div", limit, out.op("Add", limit, square(left)))), right)
        # Lost terms of both signs cancel, and the noise already stands for them.
        one_sign = out.op("Not", out.op("Less", out.reduce("ReduceMin", left), out.constant(0)))
        lost = out.op("Mul", lost, out.cast(one_sign, FLOAT))
        return out.op("Sub", out.op("Mul", noise, out.op("Sqrt", variance)), lost)


def _to_tf32(out: Builder, name: str) -> str:
    """Veltkamp's splitting keeps the upper 11 significant bits of an fp32 value."""
    spread = out.op("Mul", name, out.constant(2.0**13 + 1))
    return out.op("Sub", spread, out.op("Sub", spread, name))
