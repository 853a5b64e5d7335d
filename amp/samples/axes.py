"""Choosing the shapes of made-up inputs from the names of their axes."""

from __future__ import annotations

import ast
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from onnx import TensorShapeProto, ValueInfoProto

from amp.errors import InputError
from amp.samples.samples import describe

_LONGEST_FORMULA = 200
_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}
# Names that exporters use for a sum without spelling it out.
_SUMS = {"total_sequence_length": "past_sequence_length + sequence_length"}


class CannotMakeUp(InputError):
    """No inputs were found on which the model runs."""


class Lengths(NamedTuple):
    """The sizes of the dynamic axes in one sample."""

    usual: int
    cached: int
    """Of an axis such as past_sequence_length."""
    new: int
    """Of the axis that is added to the cache, such as sequence_length."""


class Axes:
    """Axes that share a name share a size, also with those that the user gave."""

    def __init__(self, inputs: Sequence[ValueInfoProto], given: Mapping[str, Sequence[int]]) -> None:
        self._given = given
        self._dims = {value.name: _dims_of(value, value.name in given) for value in inputs}
        names = {dim.dim_param for dims in self._dims.values() for dim in dims if dim.dim_param}
        self._formulas = {name for name in names if _terms(name) & names}
        self._cached = {name for name in names - self._formulas if "past" in name.lower()}
        self._new = {name.removeprefix("past_") for name in self._cached}
        for name in self._formulas:
            if _terms(name) & self._cached:
                self._new |= _terms(name)

    @property
    def has_cache(self) -> bool:
        return bool(self._cached)

    def shapes(self, lengths: Lengths) -> tuple[dict[str, list[int]], int]:
        """Each input's shape, and the length of the cache in them."""
        sizes = self._sizes(lengths)
        shapes = {}
        for name, dims in self._dims.items():
            if name in self._given:
                shapes[name] = list(self._given[name])
                continue
            shapes[name] = []
            for axis, dim in enumerate(dims):
                is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
                shapes[name].append(dim.dim_value if is_fixed else sizes.get(dim.dim_param, _usual(axis, lengths)))
        return shapes, max((sizes[name] for name in self._cached), default=0)

    def _sizes(self, lengths: Lengths) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for name, shape in self._given.items():
            sizes |= {dim.dim_param: size for dim, size in zip(self._dims[name], shape, strict=False) if dim.dim_param}
        for dims in self._dims.values():
            for axis, dim in enumerate(dims):
                if dim.dim_param and dim.dim_param not in self._formulas | self._cached:
                    sizes.setdefault(
                        dim.dim_param, lengths.new if dim.dim_param in self._new else _usual(axis, lengths)
                    )
        for name in sorted(self._formulas & sizes.keys()):  # the cache fills what is left of a given total
            for cached in _terms(name) & self._cached:
                sizes.setdefault(cached, max(sizes[name] - _size(name, sizes), 0))
        for name in self._cached:
            sizes.setdefault(name, lengths.cached)
        return {name: _size(name, sizes) for name in self._formulas} | sizes


def _usual(axis: int, lengths: Lengths) -> int:
    return 1 if axis == 0 else lengths.usual


def _dims_of(value: ValueInfoProto, is_given: bool) -> Sequence[TensorShapeProto.Dimension]:
    declared = value.type
    while declared.WhichOneof("value") in ("sequence_type", "optional_type"):
        declared = getattr(declared, str(declared.WhichOneof("value"))).elem_type
    if not (is_given or declared.tensor_type.HasField("shape")):
        raise CannotMakeUp(f"cannot make up a value for {describe(value)}; pass --shape {value.name}=... or --data")
    return declared.tensor_type.shape.dim


@cache
def _formula(name: str) -> ast.BinOp | None:
    """The syntax tree of a name that is whole-number arithmetic on other names. It is never run."""
    if len(name) > _LONGEST_FORMULA:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(_SUMS.get(name, name).strip(), mode="eval").body
    except (SyntaxError, ValueError):
        return None
    return tree if isinstance(tree, ast.BinOp) and _is_arithmetic(tree) else None


def _is_arithmetic(tree: ast.expr) -> bool:
    if isinstance(tree, ast.BinOp):
        return type(tree.op) in _OPERATORS and _is_arithmetic(tree.left) and _is_arithmetic(tree.right)
    return isinstance(tree, ast.Name) or (isinstance(tree, ast.Constant) and isinstance(tree.value, int))


def _terms(name: str) -> set[str]:
    tree = _formula(name)
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} if tree else set()


def _size(name: str, sizes: Mapping[str, int]) -> int:
    """A term that no input has, such as the cache of a model that takes none, counts as 0."""

    def value(tree: ast.expr | None) -> int:
        if isinstance(tree, ast.BinOp):
            return _OPERATORS[type(tree.op)](value(tree.left), value(tree.right))
        if isinstance(tree, ast.Name):
            return sizes.get(tree.id, 0)
        assert isinstance(tree, ast.Constant) and isinstance(tree.value, int)
        return tree.value

    try:
        return max(value(_formula(name)), 0)
    except ZeroDivisionError:
        return 1
