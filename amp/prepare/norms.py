"""Replacing spelled-out norms by one op, which needs no Casts and takes its statistics in fp32."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import GraphProto, helper, numpy_helper

from amp.choices import Level
from amp.graph.nodes import Scope
from amp.graph.norms import Norm, find_norms
from amp.graph.schemas import signature
from amp.graph.view import View
from amp.model import walk
from amp.model.builder import Names
from amp.model.model import Model
from amp.policy.policy import Policy
from amp.prepare.draft import Brief, Draft


def fuse_norms(draft: Draft, brief: Brief) -> Draft:
    if brief.recorded:
        results = brief.recorded.fused_norms
    else:
        results = _fusable(draft.view, brief.policy) if brief.preparing.fuse_norms else ()
    if not results:
        return draft
    note = f"spelled-out norms that became one op: {len(results)}" + brief.hint("--no-fuse-norms keeps them")
    return draft.after(_fused(draft.view, results), replace(draft.record, fused_norms=results)).noting(note)


def _fusable(view: View, policy: Policy) -> tuple[str, ...]:
    """The results of the norms for which opset and target have one op. A norm that the user names stays."""
    if policy.level is Level.WEIGHTS:
        return ()
    return tuple(
        norm.result
        for norm in find_norms(view)
        if _expressible(view, norm)
        and policy.target.has_kernel(_fused_op(norm), policy.form.name, view.model.opset)
        and not any(policy.keeps(node) or policy.forces(node) for node in norm.nodes)
    )


def _fused(view: View, results: Collection[str]) -> Model:
    wanted = set(results)
    norms = [norm for norm in find_norms(view) if norm.result in wanted and _expressible(view, norm)]
    model = view.model.copy()
    names = Names(model.proto.graph)
    graphs = dict(zip(view.scopes, walk.graphs(model.proto.graph), strict=True))
    for scope in reversed(view.scopes):  # inner graphs first: rebuilding a graph copies those inside it
        if own := [norm for norm in norms if norm.nodes[-1].scope is scope]:
            _fuse_in(view, scope, graphs[scope], own, names)
    _drop_unread(model.proto.graph, {name for norm in norms for node in norm.nodes for name in node.inputs})
    return model


def _fused_op(norm: Norm) -> str:
    return "LayerNormalization" if norm.centred else "RMSNormalization"


def _expressible(view: View, norm: Norm) -> bool:
    found = signature("", _fused_op(norm), view.model.opset)
    if found is None or found.since < 17 or norm.epsilon is None or not norm.last_axis_only:
        return False
    shared = (
        reader not in norm.nodes or node.outputs[0] in view.outputs
        for node in norm.nodes[:-1]
        for reader in view.readers[node.outputs[0]]
    )
    width = _width(view, norm)
    weights = (view.shapes[name] for name in (norm.gamma, norm.beta) if name)
    return not any(shared) and width is not None and all(shape == (width,) for shape in weights)


def _width(view: View, norm: Norm) -> int | None:
    known = (view.shapes.get(norm.source) or (None,))[-1]
    by_gamma = (view.shapes[norm.gamma] or (None,))[-1] if norm.gamma else None
    return known or (by_gamma if by_gamma != 1 else None)


def _fuse_in(view: View, scope: Scope, graph: GraphProto, norms: list[Norm], names: Names) -> None:
    last = {norm.nodes[-1]: norm for norm in norms}
    gone = {node for norm in norms for node in norm.nodes}
    protos = list(graph.node)
    graph.ClearField("node")
    for node, proto in zip(scope.nodes, protos, strict=True):
        if norm := last.get(node):
            gamma = norm.gamma or names.fresh(f"{norm.result}_scale")
            if not norm.gamma:
                graph.initializer.append(numpy_helper.from_array(np.ones(_width(view, norm) or 1, np.float32), gamma))
            inputs = [norm.source, gamma, *filter(None, [norm.beta])]
            fused = helper.make_node(_fused_op(norm), inputs, [norm.result], proto.name, axis=-1, epsilon=norm.epsilon)
            fused.metadata_props.extend(proto.metadata_props)
            graph.node.append(fused)
        elif node not in gone:
            graph.node.append(proto)


def _drop_unread(root: GraphProto, candidates: set[str]) -> None:
    """Remove the constants and annotations that only the spelled-out norms had a use for."""
    graphs = list(walk.graphs(root))
    used = {name for graph in graphs for node in graph.node for name in node.input}
    used.update(value.name for graph in graphs for value in (*graph.input, *graph.output))
    unread = candidates - used
    for graph in graphs:
        groups: tuple[Any, ...] = (graph.initializer, graph.value_info)
        for group in groups:
            for index in reversed([index for index, value in enumerate(group) if value.name in unread]):
                del group[index]
        dead = [i for i, node in enumerate(graph.node) if node.op_type == "Constant" and node.output[0] in unread]
        for index in reversed(dead):
            del graph.node[index]
