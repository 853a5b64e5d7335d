"""The element type of every value, also where onnx's inference gives up."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from onnx import AttributeProto, NodeProto, TensorProto, TypeProto

from amp.graph.nodes import Node, Scope
from amp.model.builder import attribute
from amp.model.formats import FLOAT

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
"""The attributes in which ops name the type of their first output."""

_CONTAINER_OPS = {
    "SequenceAt": "",
    "ConcatFromSequence": "",
    "SequenceConstruct": "seq",
    "SplitToSequence": "seq",
}


class Type(NamedTuple):
    elem: int
    """0 for a map or anything else that holds no plain elements."""
    container: str = ""
    """Empty for a tensor; otherwise such as "seq" or "optional(seq"."""

    def spelt(self) -> str:
        """As op schemas write it."""
        return _spelt(self)


FP32 = Type(FLOAT)


@cache
def _spelt(kind: Type) -> str:
    inner = f"tensor({TensorProto.DataType.Name(kind.elem).lower()})"
    return f"{kind.container}({inner}{')' * (kind.container.count('(') + 1)}" if kind.container else inner


def tensor_type_of(proto: TypeProto) -> TypeProto.Tensor | None:
    """The tensor type inside any sequences and optionals."""
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        proto = getattr(proto, kind).elem_type
    return proto.tensor_type if kind == "tensor_type" else None


def read_type(proto: TypeProto) -> Type | None:
    kind = proto.WhichOneof("value")
    if kind in ("tensor_type", "sparse_tensor_type"):
        elem = getattr(proto, kind).elem_type
        return Type(elem) if elem else None
    if kind in ("sequence_type", "optional_type"):
        inner = read_type(getattr(proto, kind).elem_type)
        outer = "seq" if kind == "sequence_type" else "optional"
        return inner and Type(inner.elem, f"{outer}({inner.container}" if inner.container else outer)
    return Type(0, "map") if kind else None


def declared_output(node: NodeProto) -> int | None:
    """The element type that the node's attributes give its first output."""
    for candidate in node.attribute[:]:
        if candidate.name in TYPE_ATTRIBUTES and candidate.type == AttributeProto.INT and candidate.i:
            return int(candidate.i)
    if node.op_type in ("Constant", "ConstantOfShape"):
        if (tensor := attribute(node, "value")) is not None:
            return int(tensor.data_type)
        if node.op_type == "ConstantOfShape":
            return FLOAT
    return None


class Inference:
    """Carries types forward through the schemas' type variables.

    `types` starts with what is declared or inferred by onnx. A type that follows from a node's inputs
    replaces it, since the annotations that other tools leave behind are often stale.
    """

    def __init__(self, types: dict[str, Type]) -> None:
        self.types = types
        self.conflicts: list[str] = []

    def run(self, scope: Scope) -> None:
        for node in scope.nodes:
            if node.bodies:
                self._control_flow(node)
            elif node.signature:
                self._plain(node)

    def _control_flow(self, node: Node) -> None:
        self._carry(node)
        for body in node.bodies:
            self.run(body)
        self._carry(node)

    def _carry(self, node: Node) -> None:
        for lane in node.lanes:
            kind = next((self.types[name] for name in lane.reads if name in self.types), None)
            for name in lane.writes if kind else ():
                assert kind is not None
                self.types[name] = Type(kind.elem, self.types.get(name, kind).container)

    def _plain(self, node: Node) -> None:
        signature, types = node.signature, self.types
        assert signature is not None
        bound: dict[str, Type] = {}
        untyped = []
        for index, name in enumerate(node.inputs):
            parameter = signature.input(index)
            if not name or parameter is None or signature.mixed:
                continue
            kind = types.get(name)
            if kind is None:
                untyped.append((name, parameter.variable))
            elif bound.setdefault(parameter.variable, kind) != kind:
                mixed = f"{bound[parameter.variable].spelt()} and {kind.spelt()}"
                self.conflicts.append(f"{node.op} node {node.label!r} mixes {mixed}")
        types.update({name: bound[variable] for name, variable in untyped if variable in bound})
        for index, name in enumerate(node.outputs):
            parameter = signature.output(index)
            if not name or parameter is None:
                continue
            kind = bound.get(parameter.variable)
            if kind is None and index == 0:
                kind = self._first_output(node)
            if kind is None and name not in types:
                kind = _only_choice(parameter.types) or self._like_first_input(node, parameter.types)
            if kind is not None:
                types[name] = kind

    def _first_output(self, node: Node) -> Type | None:
        if node.op in _CONTAINER_OPS:
            member = self.types.get(node.inputs[0])
            return member and Type(member.elem, _CONTAINER_OPS[node.op])
        elem = declared_output(node.proto)
        return Type(elem, "seq" if node.op == "SequenceEmpty" else "") if elem else None

    def _like_first_input(self, node: Node, allowed: frozenset[str]) -> Type | None:
        """For an output whose variable no input binds, the default that the specification gives."""
        if node.op == "DequantizeLinear":
            return self.types.get(node.inputs[1])
        if node.op in ("RandomNormalLike", "RandomUniformLike", "Bernoulli", "EyeLike"):
            return self.types.get(node.inputs[0])
        if node.op.endswith("LayerNormalization") and FP32.spelt() in allowed:
            return Type(attribute(node.proto, "stash_type", FLOAT))
        return FP32 if node.op in ("RandomNormal", "RandomUniform") else None


@cache
def _only_choice(allowed: frozenset[str]) -> Type | None:
    if len(allowed) != 1:
        return None
    kinds = (Type(elem) for elem in TensorProto.DataType.values())
    return next((kind for kind in kinds if kind.spelt() in allowed), None)
