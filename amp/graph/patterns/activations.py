"""Finding activations that are decomposed, such as GELU and SiLU, which runtimes fuse into one kernel."""

from __future__ import annotations

from typing import NamedTuple

from amp.graph.nodes import Node
from amp.graph.patterns.steps import readers_of
from amp.graph.view import View

_CURVES = ("Erf", "Tanh", "Sigmoid")
_ELEMENTWISE = (*_CURVES, "Add", "Mul", "Div", "Pow")


class Activation(NamedTuple):
    source: str
    nodes: list[Node]


def find_activations(view: View) -> list[Activation]:
    """Groups that compute, from one tensor and scalars alone, a curve of it multiplied by it."""
    return view.once(_search)


def _search(view: View) -> list[Activation]:
    source_of: dict[str, str] = {}
    groups: dict[str, list[Node]] = {}
    found = []
    for node in view.nodes:
        if node.op not in _ELEMENTWISE:
            continue
        data = [name for name in node.inputs if not _is_scalar(view, name)]
        sources = {source_of.get(name, name) for name in data}
        if len(sources) != 1:
            continue
        source = source_of[node.outputs[0]] = sources.pop()
        group = groups.setdefault(source, [])
        group.append(node)
        if node.op == "Mul" and len(set(data)) == 2 and any(member.op in _CURVES for member in group[-4:]):
            found.append(Activation(source, _behind(node, view, source)))
            del source_of[node.outputs[0]]
    return found


def _behind(last: Node, view: View, source: str) -> list[Node]:
    """The nodes between `source` and `last`, and a factor that follows it."""
    inner = view.upstream([last.outputs[0]], lambda step: step.source != source and not _is_scalar(view, step.source))
    members = [last, *(view.producer[name] for name in sorted(inner - {last.outputs[0]}))]
    readers = readers_of(view, last.outputs[0])
    if len(readers) == 1 and readers[0].op == "Mul" and any(_is_scalar(view, name) for name in readers[0].inputs):
        members.append(readers[0])
    return members


def _is_scalar(view: View, name: str) -> bool:
    return name in view.constants and all(axis == 1 for axis in view.constants[name].dims)
