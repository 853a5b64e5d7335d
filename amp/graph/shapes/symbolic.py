"""Every tensor's shape in terms of the inputs' axes, and the values of the arithmetic on shapes.

A name proves nothing: exporters give one name to unrelated axes, and different names to the same one. So each dynamic
axis of an input is a symbol of its own. Two are equal where a node could not run otherwise, or where `sequences.py`
assumes it, which the result then states. Annotations of inner tensors are not trusted either, since they are often
left over from the sizes that the model was exported with. Nothing is claimed for a run that reshapes an empty
tensor, as a size of 0 then means another thing.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import numpy as np
import onnx
from onnx import TensorProto, TensorShapeProto, TypeProto, defs, helper

from amp.graph.assumptions import Assumption
from amp.graph.nodes import Node, Scope
from amp.graph.ops import ELEMENTWISE, MOVES, OPS
from amp.graph.ops.record import Call
from amp.graph.patterns.guarded import has_placeholders, is_guarded, ways
from amp.graph.shapes import dims
from amp.graph.shapes.dims import Dim, Dims, Polynomial, as_symbol, follows_from_inputs, origins, symbol
from amp.graph.shapes.equations import Equations
from amp.graph.shapes.evaluate import CANNOT_EVALUATE, EVALUATED, evaluate
from amp.graph.shapes.sequences import Sequences, axis_name
from amp.graph.view import View
from amp.model.builder import attribute
from amp.model.checker import ONNX_ERRORS
from amp.model.formats import FLOAT_TYPES, Array

_FOLLOWED = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)
_LONGEST = 16  # elements; a longer tensor is no shape
_ON_SIZES = {"Div": dims.divided, "Equal": dims.are_equal, "Min": dims.smaller, "Max": dims.larger}


def symbolic(view: View) -> Symbolic:
    return view.once(Symbolic)


class Symbolic:
    def __init__(self, view: View) -> None:
        self._view = view
        self.shapes: dict[str, Dims] = {name: tuple(tensor.dims) for name, tensor in view.constants.items()}
        self._values: dict[str, Array | None] = {}
        self.assumed: list[Assumption] = []
        """What these shapes take for granted."""
        self._sequences = Sequences(view, _declared_inputs(view.root))
        self._equations: list[Equations] = []  # for the graph that is being read, and for those around it
        self._scope(view.root)

    def value(self, name: str) -> Array | None:
        """A small tensor of integers, as an array of sizes, with None for an element that is unknown."""
        if name not in self._values:
            self._values[name] = None
            if self._is_small(name):
                stored = self._view.small_constant(name)
                self._values[name] = np.full(self.shapes[name], None) if stored is None else stored.astype(object)  # type: ignore[type-var]
        return self._values[name]

    def numbers(self, name: str) -> Array | None:
        """The value, if it is the same for every input."""
        value = self.value(name)
        if value is None or not all(isinstance(element, int) for element in value.flat):
            return None
        return value.astype(helper.tensor_dtype_to_np_dtype(self._view.types[name].elem))

    def likely(self, name: str) -> tuple[Dim | None, ...] | None:
        """For estimates, and never for a rewrite: annotations settle the sizes that the inputs' axes do not."""
        proven, annotated = self.shapes.get(name), self._view.shapes.get(name)
        if proven is None or annotated is None or len(proven) != len(annotated):
            return annotated if proven is None else proven
        pairs = zip(proven, annotated, strict=True)
        return tuple(size if hint is None or follows_from_inputs(size) else hint for size, hint in pairs)

    @cached_property
    def likely_shapes(self) -> dict[Any, list[str]]:
        """Each likely shape, with the values that have it. There are far fewer shapes than values."""
        alike: dict[object, list[str]] = {}
        for name in self.shapes.keys() | self._view.shapes.keys():
            alike.setdefault((self.shapes.get(name), self._view.shapes.get(name)), []).append(name)
        shapes: dict[Any, list[str]] = {}
        for names in alike.values():
            shapes.setdefault(self.likely(names[0]), []).extend(names)
        return shapes

    def lengths(self, input_shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        """How long each dynamic axis is, in inputs of these shapes."""
        own: dict[str, int] = {}
        bounds: dict[str, int] = {}  # a mask's length, for its cache and its ids
        for name, shape in input_shapes.items():
            for dim, length in zip(self.shapes.get(name, ()), shape, strict=False):
                lengths = own if as_symbol(dim).name else bounds
                lengths.update({axis: max(lengths.get(axis, 1), length) for axis in origins(dim)})
        return bounds | own

    def _is_small(self, name: str) -> bool:
        shape = self.shapes.get(name)
        if shape is None or len(shape) > 1 or self._view.elem(name) not in _FOLLOWED:
            return False
        return all(isinstance(size, int) and size <= _LONGEST for size in shape)

    def _scope(self, scope: Scope) -> None:
        """What a subgraph forces holds only inside it, since it may never run."""
        self.shapes.update(_declared_inputs(scope))
        self._equations.append(Equations(list(self._sequences.axes), *self._equations[-1:]))
        for assumption in self._view.model.granted if scope.owner is None else ():
            self._assume(cast(Assumption, assumption))
        for node in scope.nodes:
            # Of a merged decoder's branches, the one that reads the cache shows best how long the mask is.
            for body in sorted(node.bodies, key=self._count_inputs_read, reverse=True) if node.bodies else ():
                self._scope(body)
            self._sequences.follow_contents(node, self.shapes)
            if node.op == "If":
                self._branch_results(node)
            elif self._keeps_the_shape(node):
                self.shapes[node.outputs[0]] = self.shapes[node.inputs[0]]
            elif node.outputs and not node.bodies and node.outputs[0] not in self.shapes:
                self._node(node)
        made = (name for node in scope.nodes for name in node.outputs)
        self._resolve([*self.shapes, *self._values] if scope.owner is None else made)
        self._equations.pop()

    def _keeps_the_shape(self, node: Node) -> bool:
        """The most common node, which needs no rule: an elementwise one on floats, with operands of one shape."""
        if node.op not in ELEMENTWISE or not (node.inputs and node.outputs):
            return False
        shape = self.shapes.get(node.inputs[0]) if self._view.elem(node.outputs[0]) in FLOAT_TYPES else None
        return shape is not None and all(self.shapes.get(name) == shape for name in node.inputs[1:])

    def _count_inputs_read(self, body: Scope) -> int:
        inputs = {value.name for value in self._view.root.graph.input}
        return len(inputs.intersection(name for node in body.nodes for name in node.inputs))

    def _resolve(self, names: Iterable[str]) -> None:
        for name in names if self._equations[-1].solved else ():
            if name in self.shapes:
                self.shapes[name] = self._shape_here(name)
            if name in self._values:
                self._values[name] = self._value_here(name)

    def _shape_here(self, name: str) -> Any:
        shape, known = self.shapes.get(name), self._equations[-1]
        return tuple(map(known.resolved, shape)) if shape and known.solved else shape

    def _value_here(self, name: str) -> Array | None:
        value, known = self.value(name), self._equations[-1]
        if value is None or not known.solved or not any(isinstance(size, Polynomial) for size in value.flat):
            return value
        return np.array([size and known.resolved(size) for size in value.flat], object).reshape(value.shape)

    def _assume(self, assumption: Assumption) -> None:
        """It is about the inputs, so it holds in every graph."""
        own, *others = (self._sequences.declared[name][axis] for name, axis in zip(*assumption[1:], strict=True))
        self._sequences.settled.add((assumption.inputs[0], assumption.axes[0]))
        if self._equations[-1].resolved(own - sum(others)) != 0:
            self.assumed.append(assumption)
            for known in self._equations:
                known.equate((own,), (sum(others),), solve_for=as_symbol(own).name)

    def _branch_results(self, node: Node) -> None:
        condition = self.numbers(node.inputs[0])
        skipped = None if condition is None else attribute(node.proto, "else_branch" if condition else "then_branch")
        for lane in node.lanes:
            results = {body: name for name, (body, _) in zip(lane.reads, lane.exits, strict=True)}
            if is_guarded(node):  # both ways give the same, and the fast one shows it best, if it has a result
                fast, fallback = ways(node)
                results.pop(fast if has_placeholders(node) else fallback)
            shapes = {self._shape_here(name) for body, name in results.items() if body.graph != skipped}
            if len(shapes) == 1 and None not in shapes:
                self.shapes.update(dict.fromkeys(lane.writes, shapes.pop()))

    def _node(self, node: Node) -> None:
        call = Call(node, list(map(self._shape_here, node.inputs)), list(map(self._value_here, node.inputs)))
        result = node.outputs[0]
        if node.op == "Shape" and call.shapes[0] is not None:
            sizes = call.shapes[0][attribute(node.proto, "start", 0) : attribute(node.proto, "end")]
            self.shapes[result], self._values[result] = (len(sizes),), np.array(sizes, object)
            return
        rule, found = OPS[node.op].shape if node.op in OPS else None, None
        with suppress(*CANNOT_EVALUATE):
            found = rule(call) if rule else None
        if found is None:
            self._ask_onnx(call)
        for name, shape in zip(node.outputs, found if isinstance(found, list) else [found], strict=False):
            if name and shape is not None:
                self.shapes[name] = shape
        if found is not None and result in self.shapes:
            for assumption in self._sequences.assumed_at(call, self.shapes[result], self._equations[-1]):
                self._assume(assumption)
        for first, second in call.forced:
            self._equations[-1].equate(first, second)
        if node.op in EVALUATED and self._is_small(result):
            with suppress(*CANNOT_EVALUATE):
                self._values[result] = np.asarray(self._evaluate(call), object).reshape(self.shapes[result])  # type: ignore[arg-type]

    def _evaluate(self, call: Call) -> Any:
        node, values = call.node, call.values
        if any(name and value is None for name, value in zip(node.inputs, values, strict=True)):
            raise ValueError("an operand is unknown")
        if node.op == "Cast" and self._view.elem(node.outputs[0]) != TensorProto.BOOL:
            return values[0] + 0
        if node.op in _ON_SIZES:
            return np.frompyfunc(_ON_SIZES[node.op], 2, 1)(*values)
        if node.op == "Where":
            values = [values[0].astype(np.int64), *values[1:]]  # fails unless they are numbers
        elif self._view.elem(node.outputs[0]) == TensorProto.BOOL and node.op not in MOVES:
            values = [value.astype(np.int64) for value in values]
        return evaluate(node, values)

    def _ask_onnx(self, call: Call) -> None:
        """onnx infers one node, with each symbolic size under a name."""
        view, node = self._view, call.node
        if not defs.has(node.op, view.model.opset) or not all(name in view.types for name in filter(None, node.inputs)):
            return
        by_name: dict[str, Dim] = {}
        types, data = {}, {}
        for name, shape in zip(node.inputs, call.shapes, strict=True):
            by_name.update({str(size): size for size in shape or ()})
            types[name] = _as_type(view.elem(name) or 0, shape) if name else TypeProto()
            known = view.small_constant(name) if name in view.constants else self.numbers(name)
            if known is not None:
                data[name] = onnx.numpy_helper.from_array(known, name)
        schema = defs.get_schema(node.op, view.model.opset)
        try:
            results = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, data)
        except ONNX_ERRORS:
            return
        for position, name in enumerate(node.outputs):
            if name not in results or not results[name].tensor_type.HasField("shape"):
                continue
            sizes: list[Dim] = []
            for dim in results[name].tensor_type.shape.dim:
                if dim.HasField("dim_value"):
                    sizes.append(dim.dim_value)
                else:
                    sizes.append(by_name.get(dim.dim_param) or call.fresh(len(sizes), position))
            self.shapes[name] = tuple(sizes)


def _declared_inputs(scope: Scope) -> dict[str, Dims]:
    def size(name: str, axis: int, dim: TensorShapeProto.Dimension) -> Dim:
        return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else symbol(axis_name(name, axis))

    return {
        value.name: tuple(size(value.name, *place) for place in enumerate(value.type.tensor_type.shape.dim))
        for value in scope.graph.input
        if value.type.tensor_type.HasField("shape")
    }


def _as_type(elem: int, shape: Dims | None) -> TypeProto:
    sizes = None if shape is None else [size if isinstance(size, int) else str(size) for size in shape]
    return helper.make_tensor_type_proto(elem, sizes)
