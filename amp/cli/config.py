"""Options from `amp.toml`, `[tool.amp]` or `--config`, and how flags are laid over them."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from amp import files, options
from amp.errors import InputError, unknown
from amp.policy.lists import KINDS
from amp.policy.tables import check_format
from amp.settings import OPTIONS

Values = dict[str, Any]
"""Parsed values, by their options' names."""

USUAL_FILES = (Path(".amp.toml"), Path("amp.toml"), Path("pyproject.toml"))
"""In the current folder. The first that exists is read, and no output may replace any of them."""
_FLAGS = {name: option for name, option in OPTIONS.items() if option.is_flag}


class Listed(NamedTuple):
    model: Path
    values: Values


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    shared: Values = field(default_factory=dict)
    models: list[Listed] = field(default_factory=list)

    def entries(self, named: list[Path], flags: Values) -> list[Listed]:
        """The models to work on. Flags beat a model's own options, which beat the shared ones."""
        chosen = [] if named else self.models
        for model in named:
            chosen += [Listed(model, own) for own in self.options_of(model, flags)]
        return [Listed(model, overlay(overlay(self.shared, own), flags)) for model, own in chosen]

    def own_options(self, model: Path, flags: Values) -> Values:
        """A model of a folder may have an entry of its own, which only the flags beat."""
        listed = self.options_of(model, flags)[0]
        return {name: value for name, value in listed.items() if name not in flags and name != "output"}

    def options_of(self, model: Path, flags: Values) -> list[Values]:
        """A model's own options, once for each time that it is listed, or once empty."""
        found = [entry.values for entry in self.models if os.path.realpath(entry.model) == os.path.realpath(model)]
        if "dtype" in flags:  # one model may be listed once for each dtype
            found = [own for own in found if own.get("dtype") == flags["dtype"]] or found
        return found or [{}]


def overlay(weak: Values, strong: Values) -> Values:
    """Reports add up. So do the lists, but an op that `strong` puts on one leaves the others."""
    merged = {**weak, **strong}
    moved = {op for kind in KINDS for op in strong.get(kind, ())}
    for kind in KINDS:
        if kind in weak:
            kept = [op for op in weak[kind] if op not in moved]
            merged[kind] = (*kept, *strong.get(kind, ()))
    if "report" in weak:
        merged["report"] = tuple(dict.fromkeys([*weak["report"], *strong.get("report", ())]))
    return merged


def read_config(given: str | None) -> Config:
    path = Path(given or next(filter(os.path.isfile, USUAL_FILES), USUAL_FILES[-1]))
    if given is None and not path.is_file():
        return Config()
    document = files.parse(path, tomllib.loads)
    table: object = document
    if "tool" in document or path.name == "pyproject.toml":
        tools = document.get("tool")
        table = tools.get("amp") if isinstance(tools, dict) else None
    if table is None and given is None and path.name == "pyproject.toml":
        return Config(path)
    if not isinstance(table, dict):
        raise InputError(f"{path}: there is no [tool.amp] table")
    check_format(table, str(path))
    try:
        shared = _values({key: value for key, value in table.items() if key not in ("format", "models")}, path.parent)
        return Config(path, shared, _listed_models(table, path.parent))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _listed_models(table: Mapping[str, Any], folder: Path) -> list[Listed]:
    entries = table.get("models") or ([table["model"]] if "model" in table else [])
    if not isinstance(entries, list):
        raise InputError("models must be a list; give each a [[tool.amp.models]] table")
    listed = []
    for entry in entries:
        own = {"model": entry} if isinstance(entry, str) else entry
        if not isinstance(own, dict) or not isinstance(own.get("model"), str) or "\0" in own["model"]:
            raise InputError('each entry of models needs model = "PATH"')
        listed.append(Listed(folder / own["model"], _values(own, folder)))
    return listed


def _values(table: Mapping[str, Any], folder: Path) -> Values:
    values = {}
    for key, given in table.items():
        if key != "model":
            name, value = _value(key, given)
            values[name] = _starting_from(folder, value)
    return values


def _value(key: str, given: Any) -> tuple[str, Any]:
    """A key is a flag's name, with hyphens or underscores. A switch may be spelt as its opposite."""
    spelt = key.replace("-", "_")
    name = spelt.removeprefix("no_")
    option = _FLAGS.get(name)
    if option is None or (name != spelt and option.metavar):
        raise unknown("key", key, [*(options.flag_of(known)[2:] for known in _FLAGS), "model", "models"])
    if not option.metavar:
        if not isinstance(given, bool):
            raise InputError(f"{key} must be true or false")
        return name, given if name == spelt else not given
    if isinstance(given, bool):
        raise InputError(f"{key} cannot be true or false")
    if isinstance(given, list | dict) and not option.repeats:
        raise InputError(f"{key} takes one value")
    # Everything else is read as the flag's text would be.
    return name, option.parsed(name, given if isinstance(given, list | dict) else str(given))


def _starting_from(folder: Path, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_starting_from(folder, member) for member in value)
    return folder / value if isinstance(value, Path) else value
