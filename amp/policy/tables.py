"""Checked access to the TOML files that users write."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from amp import files
from amp.errors import InputError, unknown

FORMAT = 1

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the lists inside the package; a checkout holds them beside it.
BUILT_IN = _PACKAGE / "lists" if (_PACKAGE / "lists").is_dir() else _PACKAGE.parent / "lists"

_TYPE_NAMES = {str: "a string", bool: "true or false", int: "an integer", list: "a list", dict: "a table"}


def read_table(path: Path, keys: Mapping[str, type], newest: int = FORMAT) -> dict[str, Any]:
    table = files.parse(path, tomllib.loads)
    check_format(table, str(path), newest)
    check_keys(table, {**keys, "format": int}, str(path))
    return table


def check_format(table: Mapping[str, Any], where: str, newest: int = FORMAT) -> None:
    if isinstance(table.get("format"), str):
        raise InputError(f"{where}: format must be a number without quotes, not {table['format']!r}")
    if table.get("format", FORMAT) not in range(1, newest + 1):
        raise InputError(f"{where}: format {table['format']!r} is unknown; this amp reads numbers up to {newest}")


def check_keys(table: Mapping[str, Any], keys: Mapping[str, type], where: str) -> None:
    for key, value in table.items():
        if key not in keys:
            raise unknown("key", key, keys, where=where)
        if not isinstance(value, keys[key]):
            raise InputError(f"{where}: {key} must be {_TYPE_NAMES[keys[key]]}, not {value!r}")


def check_strings(values: object, where: str) -> tuple[str, ...]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise InputError(f"{where} must be a list of strings, not {values!r}")
    return tuple(values)


def choose(what: str, value: str, choices: tuple[str, ...], where: str = "") -> str:
    if value not in choices:
        raise InputError(f"{where}: " * bool(where) + f"unknown {what} {value!r}; choose from {', '.join(choices)}")
    return value
