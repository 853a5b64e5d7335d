"""The allow, deny and fallback lists: the built-in ones, and the user's on top."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from onnx import NodeProto, defs, helper

from amp.errors import InputError, unknown
from amp.graph.schemas import known_ops, signature
from amp.model.builder import attribute
from amp.model.formats import FORMATS
from amp.policy.tables import BUILT_IN, check_keys, read_table
from amp.settings import OpLists

KINDS = ("allow", "deny", "fallback")
_SECTION_KEYS = dict.fromkeys(KINDS, list)


@dataclass(frozen=True)
class Entry:
    op: str
    kind: str
    when: tuple[tuple[str, tuple[Any, ...]], ...]
    """Attributes, each with the values for which the entry holds."""
    by_user: bool
    marked: bool = False
    """Whether a file says `own = true`: the entry is the user's even if the built-in lists say the same."""

    def holds_for(self, node: NodeProto) -> bool:
        return all(attribute_or_default(node, name) in values for name, values in self.when)

    @property
    def condition(self) -> str:
        return ", ".join(f"{name} = {json.dumps(v[0] if len(v) == 1 else v)}" for name, v in self.when)


class Lists:
    def __init__(self, layers: Iterable[Sequence[Entry]]) -> None:
        """`layers` go from strongest to weakest; within one, an entry with a condition comes first."""
        self._entries: dict[str, list[Entry]] = {}
        for layer in layers:
            for entry in sorted(layer, key=lambda entry: -len(entry.when)):
                stronger = self._entries.setdefault(entry.op, [])
                if all(other.when and other.when != entry.when for other in stronger):
                    stronger.append(entry)

    def find(self, op: str, node: NodeProto) -> Entry | None:
        return next((entry for entry in self._entries.get(op, ()) if entry.holds_for(node)), None)

    def entries(self) -> dict[str, list[Entry]]:
        """By op, the strongest first."""
        return dict(sorted(self._entries.items()))


def load_lists(dtype: str, chosen: OpLists) -> Lists:
    flags = {"allow": chosen.allow, "deny": chosen.deny, "fallback": chosen.fallback}
    by_flags, path = _section(flags, "", by_user=True), chosen.lists
    if not path:
        return Lists([by_flags, *_built_in(dtype)])
    table = _read(path)
    by_dtype = {name: _section(table.get(name, {}), f"{path} [{name}]", by_user=True) for name in FORMATS}
    from_file = [by_dtype[dtype], _section(table, str(path), by_user=True)]
    if table.get("replace"):
        return Lists([by_flags, *_with_copies_as_built_in(from_file, dtype)])
    return Lists([by_flags, *from_file, *_built_in(dtype)])


def _with_copies_as_built_in(layers: list[list[Entry]], dtype: str) -> list[list[Entry]]:
    """In a file that repeats most of the built-in lists, as `amp lists` prints them, only the changes are the user's.

    That matters because --level overrides the built-in entries, and not the user's.
    """
    built_in = list(chain(*Lists(_built_in(dtype)).entries().values()))
    copies = [entry for entry in chain(*layers) if replace(entry, by_user=False) in built_in]
    if 2 * len(copies) <= len(built_in):
        return layers
    sorted_out = []
    for layer in layers:
        sorted_out.append([replace(entry, by_user=entry not in copies) for entry in layer])
    return sorted_out


@cache
def _built_in(dtype: str) -> list[list[Entry]]:
    tables = [_read(BUILT_IN / f"{kind}.toml") for kind in KINDS]
    sections = ([table.get(dtype, {}) for table in tables], tables)
    return [_section({k: part.get(k, []) for k, part in zip(KINDS, parts, strict=True)}, "") for parts in sections]


def _read(path: Path) -> dict[str, Any]:
    table = read_table(path, {**_SECTION_KEYS, **dict.fromkeys(FORMATS, dict), "replace": bool})
    for dtype in FORMATS:
        check_keys(table.get(dtype, {}), _SECTION_KEYS, f"{path} [{dtype}]")
    return table


def _section(table: Mapping[str, Any], where: str, *, by_user: bool = False) -> list[Entry]:
    entries: dict[tuple[str, str], Entry] = {}
    for kind in KINDS:
        for item in table.get(kind, ()):
            entry = _entry(item, kind, where or f"--{kind}", by_user)
            first = entries.setdefault((entry.op, entry.condition), entry)
            if first.kind != kind:
                prefix = f"{where}: " if where else ""
                raise InputError(f"{prefix}{entry.op} is in two lists, {first.kind} and {kind}; keep it in one")
    return list(entries.values())


def _entry(item: object, kind: str, where: str, by_user: bool) -> Entry:
    fields = {"op": item} if isinstance(item, str) else item
    if not isinstance(fields, dict) or "op" not in fields:
        raise InputError(f'{where}: {item!r} is neither an op name nor like {{ op = "Resize", when = {{...}} }}')
    check_keys(fields, {"op": str, "when": dict, "own": bool}, where)
    conditions = fields.get("when", {})
    op = check_op(fields["op"], where) if by_user else fields["op"]
    if by_user and conditions:
        _check_attributes(op, conditions, where)
    when = tuple((key, tuple(v) if isinstance(v, list) else (v,)) for key, v in sorted(conditions.items()))
    for name, values in when:
        if not all(map(_could_be_attribute, values)):
            raise InputError(f"{where}: the attribute {name!r} of {op} is compared with neither a number nor text")
    return Entry(op, kind, when, by_user, fields.get("own", False))


def _could_be_attribute(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_could_be_attribute, value))
    return isinstance(value, str | int | float)


def check_op(name: str, where: str) -> str:
    """The op's name as amp spells it. Ops of a domain that nobody defines are the user's own, and pass."""
    op = name.replace("::", ".").replace(":", ".")
    op = op.removeprefix("ai.onnx.") if op.count(".") == 2 else op
    # The built-in lists also name ops that only a later onnx has.
    known = known_ops() | {entry.op for layer in _built_in("fp16") for entry in layer}
    domain = op.rpartition(".")[0]
    if op in known or (domain and not any(other.startswith(f"{domain}.") for other in known)):
        return op
    if f"com.microsoft.{op}" in known:
        raise InputError(f"{where}: unknown op {name!r}; did you mean 'com.microsoft.{op}'?")
    raise unknown("op", name, known, where=where)


def _check_attributes(op: str, names: Iterable[str], where: str) -> None:
    domain, _, op_type = op.rpartition(".")
    versions = [signature(domain, op_type, opset) for opset in range(1, defs.onnx_opset_version() + 1)]
    known = {name for found in versions if found for name in found.attributes}
    for name in names:
        if any(versions) and name not in known:
            raise unknown(f"attribute of {op}", name, sorted(known), where=where)


def attribute_or_default(node: NodeProto, name: str) -> object:
    value = attribute(node, name)
    if value is None and defs.has(node.op_type, node.domain):
        formal = defs.get_schema(node.op_type, node.domain).attributes.get(name)
        if formal is not None and formal.default_value.type:
            value = helper.get_attribute_value(formal.default_value)
    if isinstance(value, float):
        return float(f"{value:.7g}")  # attributes are fp32; TOML's numbers are not
    return value.decode(errors="replace") if isinstance(value, bytes) else value
