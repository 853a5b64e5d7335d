"""Choosing the shapes of made-up inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx import TensorShapeProto, ValueInfoProto

from amp.errors import InputError
from amp.graph.roles import Roles
from amp.samples.samples import describe


class CannotMakeUp(InputError):
    """No inputs were found on which the model runs."""


class Lengths(NamedTuple):
    """The sizes of the dynamic axes in one sample."""

    usual: int
    cached: int
    new: int
    """Of the tokens that are added to the cache."""


def choose_shapes(
    inputs: Sequence[ValueInfoProto], roles: Roles, given: Mapping[str, Sequence[int]], lengths: Lengths
) -> dict[str, list[int]]:
    """A mask is as long as the cache and the new tokens. Other axes that share a name share a size."""
    dims = {value.name: _dims_of(value, value.name in given) for value in inputs}
    masks = [name for name in roles.masks if roles.caches and name not in roles.context]
    sizes: dict[object, int] = {}

    def key(name: str, axis: int) -> object:
        return dims[name][axis].dim_param or (name, axis % len(dims[name]))

    def settle(name: str, axis: int, size: int) -> int:
        """The axis takes this size, unless it has one."""
        dim = dims[name][axis]
        is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
        return dim.dim_value if is_fixed else sizes.setdefault(key(name, axis), size)

    for name, shape in given.items():
        sizes |= {key(name, axis): size for axis, size in enumerate(shape[: len(dims[name])])}
    new = settle(roles.tokens, 1, lengths.new) if roles.tokens else lengths.new
    cached = next((max(given[name][-1] - new, 0) for name in masks if name in given), lengths.cached)
    for name, axis in roles.caches.items():
        cached = settle(name, axis, cached)
    for name in masks:
        settle(name, -1, cached + new)
    for name in roles.positions if roles.caches else ():
        if len(dims[name]) > 1:
            settle(name, -1, new)
    chosen = {name: [settle(name, a, lengths.usual if a else 1) for a in range(len(dims[name]))] for name in dims}
    return chosen | {name: list(shape) for name, shape in given.items()}


def _dims_of(value: ValueInfoProto, is_given: bool) -> Sequence[TensorShapeProto.Dimension]:
    declared = value.type
    while declared.WhichOneof("value") in ("sequence_type", "optional_type"):
        declared = getattr(declared, str(declared.WhichOneof("value"))).elem_type
    if not (is_given or declared.tensor_type.HasField("shape")):
        raise CannotMakeUp(f"cannot make up a value for {describe(value)}; pass --shape {value.name}=... or --data")
    return declared.tensor_type.shape.dim
