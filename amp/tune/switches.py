"""One model in which each node's rounding can be switched on or off by an input."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, helper

from amp.graph.sites import Site, Sites
from amp.model import walk
from amp.model.builder import Builder, Names
from amp.model.model import Model
from amp.plan.plan import Plan
from amp.policy.targets import Arithmetic
from amp.runtime.emulation import Emulation
from amp.runtime.runner import emulated


@dataclass(frozen=True)
class Switchable:
    model: Model
    input: str
    """A vector of booleans: true rounds."""


def make_switchable(sites: Sites, plan: Plan, positions: Mapping[str, int], arithmetic: Arithmetic) -> Switchable:
    """Each site in `positions` goes into an If, as it is in fp32 and as the plan has it."""
    model = emulated(sites.view, Arithmetic())
    root = Builder(model.proto, model.proto.graph, Names(model.proto.graph))
    switches = root.names.fresh("amp_switches")
    root.graph.input.append(helper.make_tensor_value_info(switches, TensorProto.BOOL, [None]))
    emulation = Emulation(sites.view, root, arithmetic)

    def branch(out: Builder, site: Site, node: NodeProto, rounding: bool) -> GraphProto:
        inner = out.inside(GraphProto(name=out.names.fresh("amp_branch")))
        copy = NodeProto()
        copy.CopyFrom(node)
        low = rounding and site.key in plan.low
        shifts = plan.rescales[site.key].shifts if site.key in plan.rescales else None
        for port in site.ports if rounding else ():
            if low or node.input[port] in plan.stored_weights:
                copy.input[port] = emulation.round(
                    inner, node.input[port], plan.form, shift=shifts[port] if shifts else 0
                )
        copy.output[:] = [name and out.names.fresh("amp_result") for name in node.output]
        emulation.compute(inner, copy, plan.form if low else None)
        for name, result in zip(node.output, list(copy.output), strict=True):
            if low and name in site.writes:
                result = emulation.round(inner, result, plan.form, shift=shifts[2] if shifts else 0)
            if name:
                inner.graph.output.add(name=result)
        return inner.graph

    def visit(out: Builder) -> None:
        for node in out.take_nodes():
            site = sites.all.get(next(filter(None, node.output), ""))
            if site and site.key in positions and node.op_type == site.node.proto.op_type:
                switch = out.op("Gather", switches, out.ints(positions[site.key]))
                branches: dict[str, Any] = {
                    "then_branch": branch(out, site, node, True),
                    "else_branch": branch(out, site, node, False),
                }
                out.keep(helper.make_node("If", [switch], list(filter(None, node.output)), **branches))
            elif site and not site.node.bodies:
                emulation.compute(out, node, None)
            else:
                for graph in walk.subgraphs(out.keep(node)):
                    visit(out.inside(graph))

    visit(root)
    return Switchable(model, switches)
