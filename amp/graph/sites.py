"""Sites: the places at which one precision is chosen.

A site is a node with the fp32 inputs and outputs that change type together, or one lane of a
control-flow node. Which ports those are follows from the schema's type variables.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from onnx import TensorProto

from amp.graph.nodes import Node, Scope
from amp.graph.ops import OPS
from amp.graph.schemas import Parameter, Signature, makes_fp16_on_cpu
from amp.graph.types import Type
from amp.graph.view import View
from amp.model.builder import attribute
from amp.model.formats import FLOAT, FP16, Format


@dataclass(slots=True, eq=False)
class Site:
    key: str
    """The name of a value that it writes: unique, and there even if the node has no name."""
    node: Node
    ports: tuple[int, ...]
    exits: tuple[tuple[Scope, int], ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    obstacle: str | None
    """Why it cannot run in 16 bits, if it cannot."""

    def tensors(self) -> list[tuple[str, str]]:
        """What it writes and reads, each as a reason would call it, and by name."""
        return [("output", name) for name in self.writes] + [(f"input {name!r}", name) for name in self.reads]


class Sites:
    """The sites of a model, for conversion to one format."""

    def __init__(self, view: View, fmt: Format) -> None:
        self.view, self.fmt = view, fmt
        self.all: dict[str, Site] = {}
        self.writer: dict[str, Site] = {}
        self.readers: dict[str, list[Site]] = {}
        self.fixed_reads: set[str] = set()
        """Values that some port reads in fp32 whatever is decided. The model's outputs are not here."""
        self.widened: dict[str, str] = {}
        """For each Cast up that the model already has: its output, and its 16-bit input."""
        self.sparse: dict[str, TensorProto] = {}
        """The stored values of each sparse weight that no caller can override."""
        for scope in view.scopes:
            inputs = {value.name for value in scope.graph.input}
            stored = (weight.values for weight in scope.graph.sparse_initializer)
            self.sparse.update({values.name: values for values in stored if values.name not in inputs})
        self._castable = view.model.opset >= fmt.first_opset
        for node in view.nodes:
            for site in self._control_sites(node) if node.bodies else self._plain_sites(node):
                self.all[site.key] = site
                self.writer.update(dict.fromkeys(site.writes, site))
                for name in dict.fromkeys(site.reads):
                    self.readers.setdefault(name, []).append(site)

    def _floats(self, names: tuple[str, ...]) -> list[int]:
        types = self.view.types
        return [index for index, name in enumerate(names) if name in types and types[name].elem == FLOAT]

    def _plain_sites(self, node: Node) -> list[Site]:
        inputs, outputs = self._floats(node.inputs), self._floats(node.outputs)
        if not (inputs or outputs) or node.op == "Constant":
            return []
        if node.op == "Cast" and self.view.elem(node.inputs[0]) == self.fmt.elem_type:
            self.widened[node.outputs[0]] = node.inputs[0]
            return []
        ports, results = _following(node.signature, tuple(inputs), tuple(outputs), self.fmt)
        obstacle = self._obstacle(node, bool(ports or results))
        if not (obstacle or ports) and self.fmt is FP16 and not makes_fp16_on_cpu(node.op, node.signature):
            # onnxruntime falls back to fp32 only for nodes that read fp16.
            obstacle = f"onnxruntime would not load a {node.op} that makes fp16 from nothing in fp16"
        if obstacle:
            ports, results = tuple(inputs), tuple(outputs)
        self.fixed_reads.update(node.inputs[index] for index in inputs if index not in ports)
        key = next((name for name in node.outputs if name), None) or f"{node.label}#{len(self.all)}"
        reads = tuple([node.inputs[index] for index in ports])
        return [Site(key, node, ports, (), reads, tuple([node.outputs[index] for index in results]), obstacle)]

    def _obstacle(self, node: Node, legal: bool) -> str | None:
        if node.signature is None:
            return f"no schema is known for {node.op}"
        if not (legal and self._castable):
            opset = "" if "." in node.op else f" at opset {self.view.model.opset}"
            return f"{node.op if not legal else 'Cast'} takes no {self.fmt.name}{opset}"
        if node.op in OPS and OPS[node.op].fp32_body:
            return f"ONNX defines {node.op} with fp32 constants at opset {self.view.model.opset}"
        if node.op == "BitCast":
            return "BitCast reads the bits themselves"
        if any(name and name not in self.view.types for name in (*node.inputs, *node.outputs)):
            return "the type of one of its tensors is unknown"
        if node.op == "DequantizeLinear" and attribute(node.proto, "output_dtype", FLOAT) not in (0, FLOAT):
            return "its scale and its output differ in type"
        return None

    def _control_sites(self, node: Node) -> list[Site]:
        sites = []
        for lane in node.lanes:
            names = (*lane.reads, *lane.writes)
            if lane.writes and len(self._floats(names)) == len(names):
                assert node.signature is not None
                allowed = node.signature.outputs[0].types
                kinds = {Type(self.fmt.elem_type, self.view.types[name].container) for name in names}
                obstacle = self._obstacle(node, all(kind.spelt() in allowed for kind in kinds))
                sites.append(Site(lane.writes[0], node, *lane, obstacle))
        ports = {port for site in sites for port in site.ports}
        exits = {exit_ for site in sites for exit_ in site.exits}
        self.fixed_reads.update(name for port, name in enumerate(node.inputs) if port not in ports)
        for body in node.bodies:
            results = enumerate(body.graph.output)
            self.fixed_reads.update(value.name for index, value in results if (body, index) not in exits)
        return sites


def takes(found: Signature | None, fmt: Format) -> bool:
    """Whether the op's data may be in this format."""
    if found is None:
        return False
    floats = [p for p in (*found.inputs, *found.outputs) if _allows(p, "float")]
    return bool(floats) and _allows(floats[0], fmt.schema_name)


def _allows(parameter: Parameter, elem: str) -> bool:
    return any(f"tensor({elem})" in spelt for spelt in parameter.types)


@cache
def _following(
    found: Signature | None, inputs: tuple[int, ...], outputs: tuple[int, ...], fmt: Format
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of a node's fp32 ports, those that become 16-bit with it. None do if its data cannot."""
    if found is None:
        return (), ()
    reading = {index: parameter for index in inputs if (parameter := found.input(index))}
    writing = {index: parameter for index in outputs if (parameter := found.output(index))}
    data = [side[0] for side in (reading, writing) if 0 in side]
    if not all(_allows(parameter, fmt.schema_name) for parameter in data):
        return (), ()
    # Settings keep a type of their own, and so do the statistics that a norm gives out in its stash type.
    data += writing.values() if "stash_type" not in found.attributes else ()
    written = {parameter.variable for parameter in writing.values()}
    data += [p for p in reading.values() if not p.setting or p.variable in written]
    variables = {parameter.variable for parameter in data if _allows(parameter, fmt.schema_name)}
    return (
        tuple(index for index, parameter in reading.items() if parameter.variable in variables),
        tuple(index for index, parameter in writing.items() if parameter.variable in variables),
    )
