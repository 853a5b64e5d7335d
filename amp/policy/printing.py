"""The lists as a file that `--lists` takes, and that then changes nothing, in either dtype and at any level."""

from __future__ import annotations

from dataclasses import replace

from amp.model.formats import FORMATS
from amp.policy.lists import KINDS, Entry, load_lists
from amp.policy.tables import FORMAT
from amp.settings import OpLists


def lists_as_toml(dtype: str, chosen: OpLists) -> str:
    """The dtype's entries come first, and a section holds what differs in the other dtype."""
    other = next(name for name in FORMATS if name != dtype)
    ours, theirs = _marked(dtype, chosen), _marked(other, chosen)
    shared: list[Entry] = []
    only_ours: list[Entry] = []
    only_theirs: list[Entry] = []
    for op in sorted(ours.keys() | theirs.keys()):
        here, there = ours.get(op, []), theirs.get(op, [])
        if here != there:
            only_theirs += there
        # An entry without a condition hides all shared entries for its op.
        is_shared = here == there or any(not entry.when for entry in there)
        (shared if is_shared else only_ours).extend(here)
    lines = [f"format = {FORMAT}", "replace = true", *_section(shared)]
    for name, entries in ((dtype, only_ours), (other, only_theirs)):
        if entries:
            lines += ["", f"[{name}]", *_section(entries)[1:]]
    return "\n".join(lines) + "\n"


def _marked(dtype: str, chosen: OpLists) -> dict[str, list[Entry]]:
    """The entries, with a mark on those of the user's that could be taken for built-in ones."""
    built_in = load_lists(dtype, OpLists()).entries()
    entries = load_lists(dtype, chosen).entries()
    for op, own in entries.items():
        entries[op] = [
            replace(entry, marked=entry.by_user and replace(entry, by_user=False, marked=False) in built_in.get(op, []))
            for entry in own
        ]
    return entries


def _section(entries: list[Entry]) -> list[str]:
    lines = []
    for kind in KINDS:
        lines += ["", f"{kind} = [", *(f"    {_spelt(entry)}," for entry in entries if entry.kind == kind), "]"]
    return lines


def _spelt(entry: Entry) -> str:
    fields = [f'op = "{entry.op}"']
    if entry.when:
        fields.append(f"when = {{ {entry.condition} }}")
    if entry.marked:
        fields.append("own = true")
    return f"{{ {', '.join(fields)} }}" if len(fields) > 1 else f'"{entry.op}"'
