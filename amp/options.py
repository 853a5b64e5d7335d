"""How an option is declared, and the parsers that turn what users give into typed values.

A parser takes a flag's text, a configuration's value or a keyword's value, and raises ValueError if it
cannot use it. Nothing heavy is imported here, so that `--help` is quick.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeVar

from amp.choices import Dtype, Word
from amp.errors import InputError

_Value = TypeVar("_Value")
_Word = TypeVar("_Word", bound=Word)
Parser = Callable[[Any], _Value]
Pairs = tuple[tuple[str, _Value], ...]
"""Names or patterns, each with a value, in the order given."""

INLINE = "inline"
"""As a data file's name: none, with the weights inside the model."""

_AMOUNT = re.compile(r"\s*(\d*\.?\d+(?:e[+-]?\d+)?)\s*(%|[a-z]*)\s*")
_SHARE_UNITS = {"": 1, "%": 0.01}
_BYTE_UNITS = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


class Use(Enum):
    """What a run does with the paths in an option's value."""

    READ = auto()
    WRITTEN = auto()


@dataclass(frozen=True)
class Option:
    help: str
    metavar: str = ""
    """Empty for a switch, which also gets a --no- form."""
    parse: Parser[Any] = bool
    repeats: bool = False
    short: str = ""
    paths: Use | None = None
    in_plan: bool = False
    """Whether a replayed plan decides this, so that the option has no effect beside --plan."""
    needs_verifying: bool = False
    is_flag: bool = True
    is_keyword: bool = True

    def parsed(self, name: str, given: object) -> Any:
        try:
            return self.parse(given)
        except (TypeError, ValueError) as error:
            raise InputError(f"{flag_of(name)}: {error}") from error


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def paths_in(value: object) -> list[Path]:
    members = value if isinstance(value, tuple) else (value,)
    return [member for member in members if isinstance(member, Path)]


def choice(kind: type[_Word]) -> Parser[_Word]:
    def parse(given: Any) -> _Word:
        if given not in list(kind):
            raise ValueError(f"invalid choice {given!r}; choose from {', '.join(kind)}")
        return kind(given)

    return parse


def dtype(given: Any) -> Dtype:
    """Also by numpy's name for it, or as its type."""
    name = getattr(given, "__name__", str(given))
    return choice(Dtype)({"float16": "fp16", "bfloat16": "bf16"}.get(name, name))


def number(given: Any) -> float:
    try:
        return float(given)
    except (TypeError, ValueError):
        raise ValueError(f"{given!r} is not a number") from None


def margin(given: Any) -> float:
    value = number(given)
    if not 0 <= value < math.inf:
        raise ValueError(f"it must be a finite number, 0 or more, not {given!r}")
    return value


def count(given: Any) -> int:
    value = number(given)
    if value < 0 or not value.is_integer():
        raise ValueError(f"it must be a whole number, 0 or more, not {given!r}")
    return int(value)


def bits(given: Any) -> int:
    if str(given) not in ("8", "4"):
        raise ValueError("expected 8 or 4")
    return int(given)


def share(given: Any) -> float:
    match = _AMOUNT.fullmatch(str(given).lower())
    if match and match[2] in _SHARE_UNITS:
        amount = float(match[1]) * _SHARE_UNITS[match[2]]
        if amount <= 1:
            return amount
    raise ValueError(f"{given!r} is not a limit such as 0.99 or 99%")


def size(given: Any) -> float:
    """Up to 1, a share of the original's size; above, bytes."""
    match = _AMOUNT.fullmatch(str(given).lower())
    units = _SHARE_UNITS | _BYTE_UNITS
    if match and match[2] in units:
        amount = float(match[1]) * units[match[2]]
        if amount <= 1 or match[2] != "%":
            return amount
    raise ValueError(f"{given!r} is not a limit such as 0.52, 52% or 300MB")


def shape(given: Any) -> tuple[int, ...]:
    if len(given) == 0:
        return ()
    axes = re.split(r"[x,]", given.lower().strip("[]")) if isinstance(given, str) else list(given)
    if not all(str(axis).strip().isdecimal() for axis in axes):
        raise ValueError(f"{given!r} is no shape, such as 1x128")
    return tuple(int(axis) for axis in axes)


def names(given: Any) -> tuple[str, ...]:
    return tuple(str(member) for member in _members(given))


def op_names(given: Any) -> tuple[str, ...]:
    return tuple(op.strip() for joined in names(given) for op in joined.split(","))


def path(given: Any) -> Path:
    if not isinstance(given, str | os.PathLike) or given == "" or "\0" in str(given):
        raise ValueError(f"{given!r} is not a path")
    return Path(given)


def paths(given: Any) -> tuple[Path, ...]:
    return tuple(path(member) for member in _members(given))


def file_name(given: Any) -> str:
    name = str(path(given))
    if name in (".", "..") or "/" in name or "\\" in name:
        raise ValueError(f"{given!r} is not a plain name; the file goes beside the model")
    return name


def name_or_toml(given: Any) -> str | Path:
    is_name = isinstance(given, str) and not given.endswith(".toml")
    return given if is_name else path(given)


def sample_sources(given: Any) -> tuple[Any, ...]:
    """Paths, or one source in memory: a dict of arrays, or an iterable of those, which is not read here."""
    members = given if isinstance(given, list | tuple) and given else [given]
    if all(isinstance(member, str | os.PathLike) for member in members):
        return paths(members)
    return (given,)


def function(given: Any) -> Any:
    """A function, or its name as module:function."""
    if isinstance(given, str):
        module, _, name = given.partition(":")
        if not (module and name):
            raise ValueError(f"{given!r} is not of the form module:function")
    elif not callable(given):
        raise ValueError(f"{given!r} is not a function")
    return given


def pairs(parse: Parser[_Value], *, bare: str = "", split_first: bool = False) -> Parser[Pairs[_Value]]:
    """From a mapping, or from NAME=VALUE texts. A value without a name gets the name `bare`, if there is one."""

    def split(text: str) -> tuple[str, str]:
        name, equals, value = text.partition("=") if split_first else text.rpartition("=")
        if not (name and equals) and not bare:
            raise ValueError(f"{text!r} is not of the form NAME=VALUE")
        return name or bare, value

    def parse_pairs(given: Any) -> Pairs[_Value]:
        items = given.items() if isinstance(given, Mapping) else map(split, names(given))
        return tuple((name, parse(value)) for name, value in items)

    return parse_pairs


def _members(given: Any) -> Iterable[Any]:
    is_single = isinstance(given, str) or not isinstance(given, Iterable)
    return [given] if is_single else given
