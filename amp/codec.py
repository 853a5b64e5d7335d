"""Typed values to and from what JSON and TOML hold. Dataclasses and named tuples are the schema."""

from __future__ import annotations

import dataclasses
import inspect
import json
import math
from collections.abc import Mapping
from enum import EnumType
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from amp.errors import one_line

# Strict JSON has no such numbers. Python's float() and JavaScript's Number() both read these strings.
_NON_FINITE = ("Infinity", "-Infinity", "NaN")


def encode(value: Any) -> Any:
    """What `json.dumps` takes. Sets are sorted, so that equal values give equal text."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    kind: Any = type(value)
    if _is_record(kind):
        return {name: encode(getattr(value, name)) for name in _fields(kind)}
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list | frozenset):
        return [encode(item) for item in (sorted(value) if isinstance(value, frozenset) else value)]
    return value


def decode(kind: Any, value: Any, where: str) -> Any:
    """`value` as a `kind`. A ValueError names the place that does not fit, starting from `where`.

    Unknown keys are passed over, so that a field with a default can be added without a new version.
    """
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (UnionType, Union):
        (present,) = set(arguments) - {NoneType}
        return None if value is None else decode(present, value, where)
    if origin in (tuple, list, frozenset) and isinstance(value, list):
        return origin(decode(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    if origin in (dict, Mapping) and isinstance(value, dict):
        return {key: decode(arguments[1], item, f"{where}[{key!r}]") for key, item in value.items()}
    if _is_record(kind) and isinstance(value, dict):
        fields = _fields(kind)
        for name, (_, is_required) in fields.items():
            if is_required and name not in value:
                raise ValueError(f"{where}.{name} is missing")
        return kind(**{key: decode(fields[key][0], value[key], f"{where}.{key}") for key in fields if key in value})
    if isinstance(kind, EnumType) and value in list(kind):
        return kind(value)
    if kind is float and value in _NON_FINITE:
        return float(value)
    if kind in (Any, type(value)) or (kind, type(value)) == (float, int) or (origin is Literal and value in arguments):
        return value
    raise ValueError(f"{where} cannot be {one_line(json.dumps(value, default=str), 60)}")


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


@cache
def _fields(kind: Any) -> dict[str, tuple[Any, bool]]:
    """The type of each field, and whether it lacks a default."""
    types, parameters = get_type_hints(kind), inspect.signature(kind).parameters
    return {name: (types[name], parameter.default is parameter.empty) for name, parameter in parameters.items()}
