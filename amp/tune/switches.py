"""One model in which each node's rounding can be switched on or off by an input."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from amp.graph.sites import Site, Sites
from amp.model import walk
from amp.model.builder import Builder, Names
from amp.model.model import Model
from amp.plan.plan import Plan
from amp.policy.targets import Arithmetic
from amp.runtime.emulation import Emulation
from amp.runtime.runner import emulated
from amp.samples.spool import Values


@dataclass(frozen=True)
class Switchable:
    model: Model
    input: str
    """A vector of booleans: true rounds."""
    count: int
    """Of the switches. One more element, which is always true, follows them."""

    def feeds(self, rounded: Collection[int]) -> Values:
        return {self.input: np.array([index in rounded for index in range(self.count)] + [True])}


def make_switchable(
    sites: Sites, plan: Plan, candidates: Sequence[Sequence[str]], always: Sequence[str], arithmetic: Arithmetic
) -> Switchable:
    """Each candidate's sites go into Ifs, as they are in fp32 and as the plan has them. `always` stay rounded."""
    positions = {key: index for index, keys in enumerate([*candidates, always]) for key in keys}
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
                    inner, node.input[port], plan.fmt, shift=shifts[port] if shifts else 0
                )
        copy.output[:] = [name and out.names.fresh("amp_result") for name in node.output]
        emulation.compute(inner, copy, plan.fmt if low else None, fp32_sums=site.key in plan.fp32_sums)
        for name, result in zip(node.output, list(copy.output), strict=True):
            if low and name in site.writes:
                result = emulation.round(inner, result, plan.fmt, shift=shifts[2] if shifts else 0)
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
    return Switchable(model, switches, len(candidates))
