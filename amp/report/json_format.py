"""Reports as versioned JSON. The dataclasses are the schema."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Sequence
from enum import EnumType
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from amp import files
from amp.errors import one_line
from amp.model.formats import FORMATS
from amp.report.report import Report
from amp.report.wording import worst_verdict

FORMAT = "amp-report"
VERSION = 1
# Strict JSON has no such numbers. Python's float() and JavaScript's Number() both read these strings.
_NON_FINITE = ("Infinity", "-Infinity", "NaN")

_field_types = cache(get_type_hints)


def to_json(reports: Sequence[Report]) -> str:
    """ASCII text that ends in a newline."""
    header = {"format": FORMAT, "version": VERSION, "verdict": worst_verdict(reports)}
    body = _encode(reports[0]) if len(reports) == 1 else {"reports": _encode(tuple(reports))}
    text = json.dumps(header | body, indent=2, allow_nan=False)
    # --json may go to a CI log, where the runner obeys "##[command]" anywhere in a line.
    return text.replace("##", "#\\u0023") + "\n"


def load_reports(path: files.PathLike) -> list[Report]:
    return files.parse(Path(path), _from_json)


def _encode(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: _encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def _from_json(text: str) -> list[Report]:
    try:
        document = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"not an amp report: not JSON: {error}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'not an amp report: it lacks "format": "{FORMAT}"')
    version = _decode(int, document.get("version"), "version")
    if version > VERSION:
        raise ValueError(f"the report has version {version} and this amp reads up to {VERSION}; upgrade amp")
    if "reports" in document:
        reports = list(_decode(tuple[Report, ...], document["reports"], "reports"))
    else:
        reports = [_decode(Report, document, "report")]
    for report in reports:
        if report.dtype not in FORMATS:
            raise _misfit("dtype", report.dtype)
    return reports


def _decode(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        (present,) = set(arguments) - {NoneType}
        return None if value is None else _decode(present, value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{where}[{key!r}]") for key, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _decode_fields(kind, value, where)
    if isinstance(kind, EnumType) and value in list(kind):
        return kind(value)
    if kind is float and value in _NON_FINITE:
        return float(value)
    if type(value) is kind or (kind, type(value)) == (float, int) or (origin is Literal and value in arguments):
        return value
    raise _misfit(where, value)


def _decode_fields(kind: Any, given: dict[str, Any], where: str) -> Any:
    """Unknown keys are passed over, so that a field can be added without a new version."""
    values = {}
    for field in dataclasses.fields(kind):
        name = field.name
        if name in given:
            values[name] = _decode(_field_types(kind)[name], given[name], f"{where}.{name}")
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise ValueError(f"damaged report: {where}.{name} is missing")
    return kind(**values)


def _misfit(where: str, value: Any) -> ValueError:
    return ValueError(f"damaged report: {where} cannot be {one_line(json.dumps(value), 60)}")
