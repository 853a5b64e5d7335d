"""Putting rounded weights in the place of a converted model's float ones.

All are stored in the main graph, once, however many readers they have in however many subgraphs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from amp.graph.view import View
from amp.model import walk
from amp.model.blobs import Computed
from amp.model.builder import Builder, Names
from amp.model.formats import FLOAT, Array
from amp.model.model import Model
from amp.plan.weights import Weight
from amp.policy.weight_formats import Storage, WeightFormat

_PASS_WEIGHTS_ON = ("Cast", "Identity", "Transpose")


@dataclass(frozen=True, eq=False)
class Rounded:
    """A weight in one of its formats. The integers lie on disk."""

    weight: Weight
    format: WeightFormat
    stored_codes: Computed
    stored_scales: Computed
    loss: float
    """The squared error of its readers' results, as a share of their square."""
    exact_rows: Mapping[int, Array] = field(default_factory=dict)
    """For the rows of a table that are used most: what rounding has lost, which each lookup adds back."""

    @property
    def codes(self) -> Array:
        return np.frombuffer(b"".join(self.stored_codes.chunks()), np.int8).reshape(self.weight.rows, -1)

    @property
    def scales(self) -> Array:
        """A row for each of the weight's, and a column for each block."""
        return np.frombuffer(b"".join(self.stored_scales.chunks()), np.float32).reshape(self.weight.rows, -1)

    def values(self) -> Array:
        columns = self.weight.columns
        values: Array = self.codes * np.repeat(self.scales, self.format.block or columns, 1)[:, :columns]
        for row, lost in self.exact_rows.items():
            values[row] += lost
        return values


class Origin(NamedTuple):
    """Of a constant in the converted model: it is this one of the prepared model, times 2**-shift."""

    name: str
    shift: int = 0


def quantise(model: Model, origins: Mapping[str, Origin], chosen: Iterable[Rounded]) -> None:
    """Edits the model, which `casts.py` has just made."""
    by_name = {name: rounded for rounded in chosen for name in rounded.weight.copies}
    _Quantiser(model, {name: origin for name, origin in origins.items() if origin.name in by_name}, by_name).run()


class _Quantiser:
    def __init__(self, model: Model, origins: Mapping[str, Origin], rounded: Mapping[str, Rounded]) -> None:
        self._model, self._view, self._origins, self._rounded = model, View(model), dict(origins), rounded
        self._root = Builder(model.proto, model.proto.graph, Names(model.proto.graph))
        self._made: dict[object, str] = {}

    def run(self) -> None:
        self._graph(self._root)
        for graph in walk.graphs(self._root.graph):
            _remove_constants(graph, self._origins)

    def _graph(self, out: Builder) -> None:
        """What dequantises a weight goes into the main graph, before the first node that needs it."""
        for node in out.take_nodes():
            for graph in walk.subgraphs(node):
                self._graph(out.inside(graph))
            read = next((name for name in node.input if name in self._origins), None)
            if read is None:
                if node.op_type != "Constant" or node.output[0] not in self._origins:
                    out.keep(node)
            elif node.op_type == "Gather":
                self._look_up(node, read, out)
            elif self._of(read).format.storage is not Storage.PACKED:
                node.input[:] = [self._dequantised(name) if name in self._origins else name for name in node.input]
                out.keep(node)
            elif node.op_type in _PASS_WEIGHTS_ON:
                self._origins[node.output[0]] = self._origins[read]
            else:
                self._multiply(node, read, out)

    def _of(self, name: str) -> Rounded:
        return self._rounded[self._origins[name].name]

    def _multiply(self, node: NodeProto, name: str, out: Builder) -> None:
        rounded, bias = self._of(name), node.input[2] if len(node.input) > 2 else ""
        weight, stored = rounded.weight, rounded.format
        level = {"accuracy_level": stored.accuracy_level} if stored.accuracy_level else {}
        result = out.op(
            "com.microsoft.MatMulNBits",
            node.input[0],
            self._packed(rounded),
            self._scales(name, self._view.elem(name) or FLOAT),
            to_name=out.names.fresh(f"{node.output[0]}_unbiased") if bias else node.output[0],
            **{"K": weight.columns, "N": weight.rows, "bits": stored.bits, "block_size": stored.block, **level},
        )
        out.graph.node[-1].name = node.name or out.graph.node[-1].name
        if bias:
            out.op("Add", result, bias, to_name=node.output[0])

    def _look_up(self, node: NodeProto, name: str, out: Builder) -> None:
        rounded, elem, ids, result = self._of(name), self._view.elem(name) or FLOAT, node.input[1], node.output[0]
        stored, rows = rounded.format, out.names.fresh(f"{result}_rounded") if rounded.exact_rows else result
        if stored.storage is Storage.PACKED:
            packed, sizes = self._packed(rounded), {"bits": stored.bits, "block_size": stored.block}
            table = self._once((rounded, "table"), lambda: self._root.reshape(packed, [rounded.weight.rows, -1]))
            out.op("com.microsoft.GatherBlockQuantized", table, ids, self._scales(name, elem), to_name=rows, **sizes)
        else:
            out.op("Gather", self._dequantised(name), ids, to_name=rows)
        out.graph.node[-1].name = node.name or out.graph.node[-1].name
        if rounded.exact_rows:
            places, lost = self._exact_rows(rounded, elem)
            out.op("Add", rows, out.op("Gather", lost, out.op("Gather", places, ids)), to_name=result)

    def _exact_rows(self, rounded: Rounded, elem: int) -> tuple[str, str]:
        """For each row of the table, a place in a small one that holds what it has lost. The first place has zeros."""
        weight, places = rounded.weight, np.zeros(rounded.weight.rows, np.int32)
        places[list(rounded.exact_rows)] = 1 + np.arange(len(rounded.exact_rows))
        lost = np.array([np.zeros(weight.columns), *rounded.exact_rows.values()], helper.tensor_dtype_to_np_dtype(elem))

        def stored(stem: str, values: Array) -> str:
            kind = helper.np_dtype_to_tensor_dtype(values.dtype)
            return self._once((rounded, kind), lambda: self._constant(stem, kind, list(values.shape), lambda: values))

        return stored(f"{weight.name}_places", places), stored(f"{weight.name}_rest", lost)

    def _packed(self, rounded: Rounded) -> str:
        """As [rows, blocks, bytes], without sign: both ops take the middle of the range for zero."""
        weight, bits, block = rounded.weight, rounded.format.bits, rounded.format.block
        blocks = -(-weight.columns // block)

        def content() -> Array:
            codes = np.pad(rounded.codes, [(0, 0), (0, blocks * block - weight.columns)])
            return _in_bytes(codes.view(np.uint8) + np.uint8(2 ** (bits - 1)), bits)

        dims = [weight.rows, blocks, block * bits // 8]
        return self._once(rounded, lambda: self._constant(f"{weight.name}_q{bits}", TensorProto.UINT8, dims, content))

    def _dequantised(self, name: str) -> str:
        """The value that the constant `name` had, in its type and its shape."""
        return self._once(name, lambda: self._dequantise(name))

    def _dequantise(self, name: str) -> str:
        out, rounded, elem = self._root, self._of(name), self._view.elem(name) or FLOAT
        weight, stored = rounded.weight, rounded.format
        is_transposed, blocks = weight.copies[weight.name], weight.columns // (stored.block or weight.columns)

        def laid_out(*inner: int) -> list[int]:
            return [*inner, weight.rows] if is_transposed else [weight.rows, *inner]

        def codes(dims: list[int]) -> str:
            def content() -> Array:
                return _in_bytes((rounded.codes.T if is_transposed else rounded.codes).view(np.uint8), stored.bits)

            integers = TensorProto.INT4 if stored.bits == 4 else TensorProto.INT8
            return self._once(rounded, lambda: self._constant(f"{weight.name}_q{stored.bits}", integers, dims, content))

        matrix = laid_out(weight.columns)
        if stored.storage is Storage.CAST:  # in fp32, which every runtime can fold, and in which no scale underflows
            scales = self._scales(name, FLOAT, laid_out(blocks, 1), is_transposed)
            value = out.op("Mul", out.cast(codes(laid_out(blocks, weight.columns // blocks)), FLOAT), scales)
            value = out.reshape(value if elem == FLOAT else out.cast(value, elem), matrix)
        elif stored.block:
            scales, axis = self._scales(name, elem, laid_out(blocks), is_transposed), int(not is_transposed)
            value = out.op("DequantizeLinear", codes(matrix), scales, axis=axis, block_size=stored.block)
        else:
            scales = self._scales(name, elem, [weight.rows])
            value = out.op("DequantizeLinear", codes(matrix), scales, axis=int(is_transposed))
        if weight.copies[self._origins[name].name] != is_transposed:
            value = out.op("Transpose", value)
        shape = list(self._view.constants[name].dims)
        return value if len(shape) == 2 else out.reshape(value, shape)

    def _scales(self, name: str, elem: int, dims: list[int] | None = None, is_transposed: bool = False) -> str:
        """In the reader's own type. Behind a Cast, onnxruntime's CPU provider would pack zeros unless it optimises."""
        rounded, shift = self._of(name), self._origins[name].shift
        dtype, shape = helper.tensor_dtype_to_np_dtype(elem), dims or list(rounded.scales.shape)

        def content() -> Array:
            return np.ldexp(rounded.scales.T if is_transposed else rounded.scales, -shift).astype(dtype)

        stem = f"{rounded.weight.name}_scales"
        return self._once((rounded, elem, shift), lambda: self._constant(stem, elem, shape, content))

    def _constant(self, stem: str, elem: int, dims: list[int], content: Callable[[], Array]) -> str:
        tensor = self._root.graph.initializer.add(name=self._root.names.fresh(stem), data_type=elem, dims=dims)
        bits = 4 if elem == TensorProto.INT4 else 8 * helper.tensor_dtype_to_np_dtype(elem).itemsize

        def chunks() -> Iterator[bytes]:
            yield content().tobytes()

        self._model.fill(tensor, Computed(-(-int(np.prod(dims)) * bits // 8), chunks))
        return str(tensor.name)

    def _once(self, key: object, make: Callable[[], str]) -> str:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def _in_bytes(codes: Array, bits: int) -> Array:
    """Two codes of 4 bits share a byte, the first in its low half."""
    flat = codes.ravel()
    if bits == 8:
        return flat
    flat = np.pad(flat & 15, (0, flat.size % 2))
    return np.asarray(flat[::2] | flat[1::2] << 4)


def _remove_constants(graph: GraphProto, names: Mapping[str, object]) -> None:
    for values in (graph.initializer, graph.value_info):
        for index in reversed(range(len(values))):
            if values[index].name in names:
                del values[index]
