"""Choosing how the inside of an op is written out."""

from __future__ import annotations

from onnx import NodeProto

from amp.graph.patterns.fused_attention import read_attention
from amp.graph.view import View
from amp.model import walk
from amp.model.builder import Builder, Names
from amp.model.formats import FLOAT
from amp.model.model import Model
from amp.policy.targets import Intermediates
from amp.runtime.intermediates.attention import write_attention
from amp.runtime.intermediates.kernel import Kernel, is_written_out
from amp.runtime.intermediates.sums import begins_with_sum, write_with_sum
from amp.runtime.intermediates.totals import watch_total


def write_opened(kernel: Kernel, node: NodeProto, inside: Intermediates) -> None:
    """Append the node, with each of its inner tensors that may leave the range computed in the open."""
    data = node.input[0] if node.input else ""
    attention = read_attention(kernel.view, node)
    if attention:
        write_attention(kernel, node, attention, inside)
    elif begins_with_sum(node):
        data = write_with_sum(kernel, node)
    else:
        kernel.out.keep(node)
    if walk.op_name(node) in inside.rounds_totals:
        watch_total(kernel, node, data)


def replaces_kernels(view: View) -> bool:
    """Whether opening would put other nodes in the place of some kernel, which then does not run."""
    return any(read_attention(view, node.proto) or begins_with_sum(node.proto) for node in view.nodes)


def open_fp32_kernels(model: Model, view: View, inside: Intermediates) -> None:
    """For calibration: edit the view's twin, which has opened only the kernels that are 16-bit."""

    def visit(out: Builder) -> None:
        for node in out.take_nodes():
            result = next(iter(node.output), "")
            if any(walk.subgraphs(node)) and not is_written_out(node):
                for graph in walk.subgraphs(out.keep(node)):
                    visit(out.inside(graph))
            elif view.elem(result) == FLOAT:
                write_opened(Kernel(view, out, result), node, inside)
            else:
                out.keep(node)

    visit(Builder(model.proto, model.proto.graph, Names(model.proto.graph)))
