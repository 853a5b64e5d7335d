"""Carrying out a Plan: retyped nodes, converted weights, and at most one Cast for each value."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto

from amp.graph.nodes import Node, Scope
from amp.graph.patterns.activations import find_activations
from amp.graph.patterns.norms import find_norms
from amp.graph.sites import Site, Sites
from amp.graph.types import TYPE_ATTRIBUTES, tensor_type_of
from amp.graph.view import View
from amp.model import walk
from amp.model.builder import Builder, Names, attribute, set_attribute
from amp.model.formats import FLOAT
from amp.model.model import Model
from amp.plan.plan import Plan
from amp.rewrite.axis_names import name_inner_axes
from amp.rewrite.caches import declare_longer_caches
from amp.rewrite.naming import Naming
from amp.rewrite.quantised import Origin, Rounded, quantise
from amp.rewrite.sums import Widener


def apply_plan(sites: Sites, plan: Plan, rounded: Collection[Rounded] = ()) -> Model:
    """`rounded` has the values of the weights that the plan quantises."""
    rewriter = _Rewriter(sites, plan)
    model = rewriter.run()
    if rounded:
        quantise(model, rewriter.origins, rounded)
    declare_longer_caches(model)
    return model


def _fusion_inputs(view: View, plan: Plan) -> set[str]:
    """The inputs of fp32 layer norms and GELUs that onnxruntime fuses only if no Cast makes them."""
    norms = {norm.source for norm in find_norms(view) if norm.centred and norm.result not in plan.low}
    cubed = ((source, node) for source, nodes in find_activations(view) for node in nodes if node.op == "Pow")
    return norms | {source for source, node in cubed if node.outputs[0] not in plan.low}


class _Rewriter:
    def __init__(self, sites: Sites, plan: Plan) -> None:
        self._sites, self._view, self._plan, self._fmt = sites, sites.view, plan, sites.fmt
        self._model = sites.view.model.copy()
        self._names = Names(self._model.proto.graph)
        self._naming = Naming(sites, plan, self._names)
        self._low_sites: dict[Node, list[Site]] = {}
        self._shifts: dict[str, dict[int, None]] = {}
        for key, site in sites.all.items():
            if key in plan.low:
                self._low_sites.setdefault(site.node, []).append(site)
            for name, shift in zip(site.reads, plan.rescales[key].shifts if key in plan.rescales else (), strict=False):
                if shift and name in self._view.constants:
                    self._shifts.setdefault(name, {})[shift] = None
        self._scaled: dict[tuple[str, int], str] = {}
        self.origins: dict[str, Origin] = {}
        self._widener = Widener(self._view, self._fmt)
        self._guarded = _fusion_inputs(self._view, plan)

    def run(self) -> Model:
        proto = self._model.proto
        self._graph(self._view.root, Builder(proto, proto.graph, self._names))
        return self._model

    def _graph(self, scope: Scope, out: Builder) -> None:
        graph, naming = out.graph, self._naming
        graph.ClearField("node")
        graph.ClearField("initializer")
        for tensor in scope.graph.initializer:
            if tensor.name in self._view.constants:
                self._constant(tensor.name, out, None)
                continue
            graph.initializer.append(tensor)
            if tensor.name in naming.made_low:
                self._model.narrow(graph.initializer[-1], self._fmt)
        graph.ClearField("sparse_initializer")
        for weight in scope.graph.sparse_initializer:
            self._sparse(weight, graph)
        for name in dict.fromkeys(walk.given_names(scope.graph)):
            if name not in self._view.constants and name not in self._sites.sparse:
                self._other_precision(name, out)
        for node in scope.nodes:
            self._node(node, out)
        self._annotate(scope, graph)

    def _node(self, node: Node, out: Builder) -> None:
        naming, result = self._naming, next(iter(node.outputs), "")
        if node.op == "Constant" and result in self._view.constants:
            self._constant(result, out, node.proto)
        elif node.op == "Cast" and naming.casts_down.get(node.inputs[0]) is node:
            return  # made where its input is
        elif result in self._sites.widened:
            self._existing_cast_up(node, out)
        elif result in self._plan.rescales:
            self._rescaled(node, out)
        else:
            self._retyped(node, out)
            for name in node.outputs:
                self._other_precision(name, out)

    def _retyped(self, node: Node, out: Builder) -> None:
        naming, low = self._naming, self._low_sites.get(node, ())
        new = out.keep(node.proto)
        ports = {port for site in low for port in site.ports}
        for port, name in enumerate(node.inputs):
            if self._view.elem(name) == FLOAT and (renamed := naming.of(name, port in ports)) != name:
                new.input[port] = renamed
        for index, name in enumerate(node.outputs):
            if self._view.elem(name) == FLOAT and (renamed := naming.as_made(name)) != name:
                new.output[index] = renamed
        for body, graph in zip(node.bodies, walk.subgraphs(new) if node.bodies else (), strict=True):
            self._graph(body, out.inside(graph))
        if low and not node.bodies:
            self._retype_attributes(node, new)
            if low[0].key in self._plan.fp32_sums:
                self._widener.widen(node, out)

    def _retype_attributes(self, node: Node, new: NodeProto) -> None:
        low_type = self._fmt.elem_type
        if node.op == "Cast" and self._view.elem(node.inputs[0]) == FLOAT and attribute(new, "to") in (FLOAT, low_type):
            new.op_type = "Identity"
            new.ClearField("attribute")
        elif node.outputs and node.outputs[0] in self._naming.made_low and node.signature:
            for name in node.signature.attributes.intersection(TYPE_ATTRIBUTES):
                set_attribute(new, name, low_type)
            if node.op == "ConstantOfShape":
                if not new.attribute:
                    set_attribute(new, "value", TensorProto(data_type=FLOAT, dims=[1], float_data=[0]))
                self._model.narrow(new.attribute[0].t, self._fmt)
            for given in new.attribute:
                if given.type == AttributeProto.TYPE_PROTO and (inner := tensor_type_of(given.tp)):
                    inner.elem_type = low_type

    def _other_precision(self, name: str, out: Builder) -> None:
        """Cast a value that has just been made, if anything reads it in the precision that it lacks."""
        naming = self._naming
        low = name in naming.made_low
        if name not in naming.wanted[not low] or self._view.elem(name) != FLOAT:
            return
        source, target = naming.of(name, low), naming.of(name, not low)
        if low and name in self._guarded:
            # onnxruntime's optimiser would pull the Cast into what it fuses, and then refuse the
            # mixed types or give up the fusion. A Reshape to the same shape, which copies nothing, parts them.
            wide = out.cast(source, FLOAT, self._names.fresh(f"{name}_cast"))
            out.op("Reshape", wide, out.op("Shape", wide), to_name=target)
        elif not low and name in naming.casts_down:
            out.keep(naming.casts_down[name].proto).input[0] = source
        else:
            out.cast(source, FLOAT if low else self._fmt.elem_type, target)

    def _existing_cast_up(self, node: Node, out: Builder) -> None:
        naming, name = self._naming, node.outputs[0]
        if name in naming.wanted[False] or name not in naming.wanted[True]:
            out.keep(node.proto).output[0] = naming.of(name, False)
        if name in naming.wanted[True] and naming.of(name, True) != node.inputs[0]:
            out.op("Identity", node.inputs[0], to_name=naming.of(name, True))

    def _rescaled(self, node: Node, out: Builder) -> None:
        naming, name = self._naming, node.outputs[0]
        shifts = self._plan.rescales[name].shifts
        operands = [
            self._shifted(read, shift, out) if shift and read else read and naming.of(read, True)
            for read, shift in zip(node.inputs, shifts, strict=False)
        ]
        new = out.keep(node.proto)
        new.input[:] = operands
        new.output[0] = self._names.fresh(f"{name}_scaled_{self._fmt.name}")
        narrow = new.output[0]
        if name in self._plan.fp32_sums:
            self._widener.widen(node, out)
        wide = out.cast(narrow, FLOAT, self._names.fresh(f"{name}_scaled"))
        out.op("Mul", wide, out.constant(math.ldexp(1, shifts[2])), to_name=naming.of(name, False))
        self._other_precision(name, out)

    def _shifted(self, name: str, shift: int, out: Builder) -> str:
        """The 16-bit value `name * 2**-shift`."""
        if name in self._view.constants:
            return self._scaled[name, shift]
        value, low = self._naming.as_made(name), name in self._naming.made_low
        while shift:
            step = max(-14, min(shift, 14)) if low else shift  # the factor itself must be a normal number
            factor = out.constant(math.ldexp(1, -step), self._fmt.numpy_type if low else np.float32)
            value, shift = (
                out.op("Mul", value, factor, to_name=self._names.fresh(f"{name}_scaled")),
                shift - step,
            )
        return value if low else out.cast(value, self._fmt.elem_type, self._names.fresh(f"{value}_{self._fmt.name}"))

    def _constant(self, name: str, out: Builder, maker: NodeProto | None) -> None:
        """Put back a constant in each format that is read. `maker` is its Constant node, if it has one."""
        naming, tensor = self._naming, self._view.constants[name]
        low, wide = name in naming.wanted[True], name in naming.wanted[False]
        stored = wide and name in self._plan.stored_weights
        if not stored and (wide or not (low or name in self._shifts)):
            kept_name = naming.of(name, False) if wide and tensor.data_type == FLOAT else name
            self.origins[kept_name] = Origin(name)
            if maker is None:
                out.graph.initializer.append(tensor)
                out.graph.initializer[-1].name = kept_name
            else:
                out.keep(maker).output[0] = kept_name
        if low or stored:
            self.origins[naming.of(name, True)] = Origin(name)
            self._narrowed(tensor, naming.of(name, True), 0, out, maker)
        if stored:
            out.cast(naming.of(name, True), FLOAT, name)
        for shift in self._shifts.get(name, ()):
            self._scaled[name, shift] = self._names.fresh(f"{name}_scaled")
            self.origins[self._scaled[name, shift]] = Origin(name, shift)
            self._narrowed(tensor, self._scaled[name, shift], shift, out, maker)

    def _sparse(self, weight: SparseTensorProto, graph: GraphProto) -> None:
        """Put back a sparse weight in each precision that is read. To onnx, a Cast of one would be sparse too."""
        naming, name = self._naming, weight.values.name
        if name not in self._sites.sparse or weight.values.data_type != FLOAT:
            precisions = [name in naming.made_low]
        else:
            precisions = [low for low in (False, True) if name in naming.wanted[low]] or [False]
        for low in precisions:
            graph.sparse_initializer.append(weight)
            values = graph.sparse_initializer[-1].values
            values.name = naming.of(name, low)
            if low:
                self._model.narrow(values, self._fmt)

    def _narrowed(self, tensor: TensorProto, name: str, shift: int, out: Builder, maker: NodeProto | None) -> None:
        if maker is None:
            new = out.graph.initializer.add()
            new.CopyFrom(tensor)
            new.name = name
        else:
            node = out.keep(maker)
            if name != maker.output[0] and node.name:
                node.name = self._names.fresh(f"{node.name}_{self._fmt.name}")
            node.output[0] = name
            node.ClearField("attribute")
            set_attribute(node, "value", tensor)
            new = node.attribute[0].t
        self._model.narrow(new, self._fmt, shift)

    def _annotate(self, scope: Scope, graph: GraphProto) -> None:
        """Bring the declared inputs, outputs and value_info in line."""
        naming = self._naming
        lanes = self._low_sites.get(scope.owner, []) if scope.owner else []
        low_exits = {index for site in lanes for body, index in site.exits if body is scope}
        for value in graph.input:
            self._declare(value, value.name in naming.made_low)
        for index, value in enumerate(graph.output):
            self._declare(value, index in low_exits if scope.owner else value.name in self._plan.low_io)
        for value in graph.value_info:
            if naming.name_is_low(value.name):
                self._set_low(value)
        if self._plan.preparation.clean_up:
            name_inner_axes(self._view, scope, graph, self._versions)

    def _versions(self, name: str) -> dict[str, int]:
        """The names that a value may have in the result, with their element types."""
        elem = self._view.elem(name)
        if elem != FLOAT:
            return {name: elem} if elem else {}
        return {self._naming.of(name, False): FLOAT, self._naming.of(name, True): self._fmt.elem_type}

    def _declare(self, value: ValueInfoProto, low: bool) -> None:
        if self._view.elem(value.name) == FLOAT:
            value.name = self._naming.of(value.name, low)
            if low:
                self._set_low(value)

    def _set_low(self, value: ValueInfoProto) -> None:
        inner = tensor_type_of(value.type)
        if inner is not None and inner.elem_type == FLOAT:
            inner.elem_type = self._fmt.elem_type
