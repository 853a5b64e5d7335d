"""The one door for what earlier releases stored. Nothing behind it knows a version.

A plan keeps its dtype, its target, its limits and its precisions. Its fusions are chosen anew, as in every replay.
"""

from __future__ import annotations

import re
from typing import Any

from amp.plan.structure import site_ids

VERSION = 4
"""Of plans, and of a model's metadata."""

_MADE_BY_AMP = re.compile(r"^amp_|_scaled(_\d+)?$")
_MADE_BY_A_LATER_OPSET = ("Resize", "ScatterElements")


def migrated_plan(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["version"] < 3:
        stored = {**stored, "nodes": _nodes_of_the_original(stored["nodes"], stored["preparation"])}
    return migrated_metadata(stored)


def migrated_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    """A plan begins alike. Up to version 3, only the fusions that were made show what the user had allowed."""
    version, preparation = stored["version"], dict(stored["preparation"])
    if version >= VERSION:
        return stored
    if version == 1:  # it knew one fusion, and had no --no-fuse
        preparation |= {"clean_up": True, "fuse_norms": bool(preparation.pop("fused_norms"))}
    else:
        fused = preparation.pop("fused")
        ops = list(fused) if version == 2 else [entry["op"] for entry in fused]
        preparation["clean_up"] = bool(preparation.get("clean_up") or preparation.get("tidied") or ops)
        preparation["fuse_norms"] = any("Normalization" in op for op in ops)
    return {**stored, "version": VERSION, "preparation": preparation}


def _nodes_of_the_original(nodes: list[dict[str, Any]], preparation: dict[str, Any]) -> list[dict[str, Any]]:
    """Versions 1 and 2 describe the prepared graph. Of the original they show only the ops that no pass has changed."""
    own = {node["id"] for node in nodes if _MADE_BY_AMP.search(node["id"])}
    remade = own | {_MADE_BY_AMP.sub("", name) for name in own} | set(preparation.get("fused_norms", ()))
    for values in (*preparation.get("fused", {}).values(), *preparation.get("tidied", {}).values()):
        remade.update(values)
    ops = {node["id"]: node.get("op", "") for node in nodes if node.get("precision")}
    ids, migrated = site_ids(ops, ops.keys() - own), []
    for node in nodes:
        entry = {**node, "id": ids.get(node["id"], node["id"]), "precision": node.get("precision"), "wiring": None}
        if node["id"] in remade or node.get("op") in _MADE_BY_A_LATER_OPSET or preparation.get("loss_scaling"):
            entry["becomes"] = entry.pop("op", None)
        migrated.append(entry)
    return migrated
