"""Options from `[tool.amp]` or `--config`. They go through the same parser as flags do."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from amp import files
from amp.cli.flags import Parser
from amp.errors import InputError, unknown
from amp.policy.lists import KINDS
from amp.policy.tables import check_format

Values = dict[str, Any]

_PATHS = ("model", "output", "data", "eval_data", "lists", "plan", "save_plan", "report", "custom_ops")


@dataclass(frozen=True)
class Config:
    folder: Path = Path()
    shared: Values = field(default_factory=dict)
    models: list[Values] = field(default_factory=list)

    def jobs(self, flags: Values) -> list[Values]:
        """The options of each model to work on. Flags beat a model's options, which beat the shared ones."""
        own = self.models
        if "model" in flags:
            named = Path(flags["model"]).resolve()
            own = [model for model in self.models if Path(model["model"]).resolve() == named] or [{}]
            if "dtype" in flags:  # one model may be listed once for each dtype
                own = [model for model in own if model.get("dtype") == flags["dtype"]] or own
        return [overlay(overlay(self.shared, model), flags) for model in own]


def overlay(weak: Values, strong: Values) -> Values:
    """Reports add up. So do the lists, but an op that `strong` puts on one leaves the others."""
    moved = {op for kind in KINDS for ops in strong.get(kind, ()) for op in ops.split(",")}
    kept = {
        kind: [op for ops in weak[kind] for op in ops.split(",") if op not in moved] for kind in KINDS if kind in weak
    }
    kept["report"] = [path for path in weak.get("report", ()) if path not in strong.get("report", ())]
    return {**weak, **strong, **{key: [*items, *strong.get(key, ())] for key, items in kept.items()}}


def read_config(given: str | None, parser: Parser) -> Config:
    """`parser` is that of `amp convert`, which has every option."""
    path = Path(given or "pyproject.toml")
    if given is None and not path.is_file():
        return Config()
    document = files.parse(path, tomllib.loads)
    in_tool_table = "tool" in document or path.name == "pyproject.toml"
    table = document.get("tool", {}).get("amp") if in_tool_table else document
    if table is None and given is None:
        return Config()
    if not isinstance(table, dict):
        raise InputError(f"{path}: there is no [tool.amp] table")
    check_format(table, str(path))
    models = table.get("models", [])
    if not isinstance(models, list):
        raise InputError(f"{path}: models must be a list; give each a [[tool.amp.models]] table")
    listed = [_options({"model": model} if isinstance(model, str) else model, path, parser) for model in models]
    if not all("model" in model for model in listed):
        raise InputError(f'{path}: each entry of models needs model = "PATH"')
    shared = _options({key: value for key, value in table.items() if key not in ("format", "models")}, path, parser)
    return Config(path.parent, shared, listed or ([{"model": shared.pop("model")}] if "model" in shared else []))


def _options(table: object, path: Path, parser: Parser) -> Values:
    if not isinstance(table, dict):
        raise InputError(f"{path}: {table!r} is not a table of options")
    try:
        values = vars(parser.parse_args(list(_arguments(table, parser))))
    except InputError as error:
        raise InputError(f"{path}: {str(error).partition('; see `')[0]}") from error
    if "model" in table:
        values["model"] = str(table["model"])
    is_file = str(values.get("target", "")).endswith(".toml")
    for key in (*_PATHS, *["target"] * is_file):
        if key in values:
            value = values[key]
            values[key] = [str(path.parent / v) for v in value] if isinstance(value, list) else str(path.parent / value)
    return values


def _arguments(table: Mapping[str, object], parser: Parser) -> Iterator[str]:
    flags = {name: action for name, action in parser.flags().items() if name not in ("help", "config")}
    for key, value in table.items():
        name = key.replace("_", "-")
        if name == "model":
            continue
        if name not in flags:
            raise unknown("key", key, [*flags, "model", "models"])
        if (flags[name].nargs == 0) != isinstance(value, bool):
            raise InputError(f"{key} {'must' if flags[name].nargs == 0 else 'cannot'} be true or false")
        if isinstance(value, bool):
            opposite = name.removeprefix("no-") if name.startswith("no-") else f"no-{name}"
            yield f"--{name if value else opposite}"
        elif isinstance(value, list | dict) and not parser.repeats(name):
            raise InputError(f"{key} takes one value")
        elif isinstance(value, dict):
            for item, setting in value.items():
                yield f"--{name}={item}={'x'.join(map(str, setting)) if isinstance(setting, list) else setting}"
        else:
            yield from (f"--{name}={item}" for item in (value if isinstance(value, list) else [value]))
