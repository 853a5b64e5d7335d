"""A target's 16-bit arithmetic, spelled out in fp32 ops that any CPU runs."""

from __future__ import annotations

import math

from onnx import NodeProto

from amp.graph.ops import RECURRENT, SCALABLE
from amp.graph.patterns.fp32_sums import SURELY_WIDENED
from amp.graph.view import View
from amp.model import walk
from amp.model.builder import Builder, attribute
from amp.model.formats import FLOAT, FP16, Format
from amp.policy.targets import Arithmetic
from amp.runtime.intermediates.kernel import Kernel
from amp.runtime.intermediates.opening import write_opened
from amp.runtime.intermediates.recurrence import write_steps
from amp.runtime.noise import Draws
from amp.runtime.summing import summing_error

_TERMS_IN_TENSOR_CORES = 8  # lists/targets/tensorrt.toml gives the evidence


class Emulation:
    def __init__(self, view: View, root: Builder, arithmetic: Arithmetic) -> None:
        self.view, self._arithmetic, self._draws = view, arithmetic, Draws(root)

    def round(self, out: Builder, name: str, fmt: Format, to_name: str = "", shift: int = 0) -> str:
        """onnxruntime drops the rounding between two 16-bit nodes, but keeps an explicit pair of Casts."""
        if not shift:
            return self.widen(out, out.cast(name, fmt.elem_type), fmt, to_name)
        rounded = self.round(out, out.op("Mul", name, out.constant(math.ldexp(1, -shift))), fmt)
        return out.op("Mul", rounded, out.constant(math.ldexp(1, shift)), to_name=to_name)

    def widen(self, out: Builder, name: str, fmt: Format, to_name: str = "") -> str:
        if not self._arithmetic.flush_subnormals:
            return out.cast(name, FLOAT, to_name)
        wide = out.cast(name, FLOAT)
        normal = out.op("Not", out.op("Less", out.op("Abs", wide), out.constant(fmt.smallest_normal)))
        return out.op("Mul", wide, out.cast(normal, FLOAT), to_name=to_name)

    def compute(
        self, out: Builder, node: NodeProto, fmt: Format | None, result: str = "", *, fp32_sums: bool = False
    ) -> None:
        """Append a node whose data is fp32 here, and in `fmt` (None for fp32) on the target.

        `result` is what the view calls the node's first output, under which its inner tensors are measured.
        """
        op, inside = walk.op_name(node), self._arithmetic.inside
        if fmt is None:
            operands = list(node.input[:2])
            if op in SCALABLE and self._arithmetic.tf32:
                operands = [_to_tf32(out, name) for name in operands]
            out.keep(node).input[:2] = operands
            return
        is_product = op in SCALABLE or op == "Einsum"
        sums_low = fmt is FP16 and op in inside.sums_in_fp16
        if op in SCALABLE:
            sums_low = self._arithmetic.sums_in_16_bits(fmt)
        if sums_low and not (fp32_sums and op in SURELY_WIDENED):
            self.sum_in_fp16(out, node, self._arithmetic.terms_at_once if is_product else 1, result)
        elif op in inside.near_zero_error:
            exact = _with_new_outputs(out, node)
            self._kernel(out, exact, fmt, result)
            for fine, name in zip(exact.output, node.output, strict=True):
                if name:
                    _on_grid(out, fine, inside.near_zero_error[op] * fmt.epsilon / FP16.epsilon, name)
        else:
            self._kernel(out, node, fmt, result)

    def sum_in_fp16(self, out: Builder, node: NodeProto, terms_at_once: int, result: str = "") -> None:
        exact = _with_new_outputs(out, node)
        self._kernel(out, exact, FP16, result)
        error = summing_error(out, exact, self._draws, node.name or node.output[0], terms_at_once)
        out.op("Add", exact.output[0], error, to_name=node.output[0])

    def _kernel(self, out: Builder, node: NodeProto, fmt: Format, result: str) -> None:
        op, inside = walk.op_name(node), self._arithmetic.inside
        # onnxruntime's CPU provider runs no recurrent op that has the batch first, so no twin would.
        if op in RECURRENT and op in inside.rounds_state and not attribute(node, "layout"):
            write_steps(out, node, lambda body, state: self.round(body, state, fmt))
        elif op in inside.rounds_scores or op in inside.rounds_sum:
            write_opened(_RoundingKernel(self, fmt, out, result), node, inside)
        else:
            write_opened(Kernel(self.view, out, result), node, inside)


class _RoundingKernel(Kernel):
    def __init__(self, emulation: Emulation, fmt: Format, out: Builder, result: str) -> None:
        super().__init__(emulation.view, out, result)
        self._emulation, self.fmt = emulation, fmt

    def store(self, name: str) -> str:
        return self._emulation.round(self.out, name, self.fmt)

    def matmul(self, left: str, right: str, *, sums_in_fp16: bool = False) -> str:
        product = NodeProto(op_type="MatMul", input=[left, right], output=[self.out.names.fresh("amp_inside")])
        if sums_in_fp16:
            self._emulation.sum_in_fp16(self.out, product, _TERMS_IN_TENSOR_CORES)
        else:
            self._emulation.compute(self.out, product, self.fmt)
        return product.output[0]


def _with_new_outputs(out: Builder, node: NodeProto) -> NodeProto:
    exact = NodeProto()
    exact.CopyFrom(node)
    exact.output[:] = [name and out.names.fresh("amp_exact") for name in node.output]
    return exact


def _on_grid(out: Builder, name: str, error: float, to_name: str) -> None:
    """Round to even steps, which are as wide as gives this root-mean-square error."""
    step = out.constant(error * math.sqrt(12))
    steps = out.op("Floor", out.op("Add", out.op("Div", name, step), out.constant(0.5)))
    out.op("Mul", steps, step, to_name=to_name)


def _to_tf32(out: Builder, name: str) -> str:
    """Veltkamp's splitting keeps the upper 11 significant bits of an fp32 value."""
    spread = out.op("Mul", name, out.constant(2.0**13 + 1))
    return out.op("Sub", spread, out.op("Sub", spread, name))
