"""Which sites are fixed before the cut, and why.

Strongest first: what the schema and the target cannot run; the user's node patterns; hazards; the
user's op lists; the level and the built-in lists.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from amp.choices import Level
from amp.errors import InputError
from amp.graph.ops import MOVES, SHAPE_READERS
from amp.graph.sites import Site, Sites
from amp.model import walk
from amp.plan.reasons import Rule, Why
from amp.policy.lists import attribute_or_default
from amp.policy.policy import Policy

# onnxruntime's optimiser refuses 16-bit Q/DQ at some opsets, and SequenceMap's types are its body's.
_NEVER_BY_LEVEL = ("QuantizeLinear", "DequantizeLinear", "SequenceMap")


@dataclass
class Pins:
    """A site that is in neither is the cut's to place."""

    fp32: dict[str, Why] = field(default_factory=dict)
    low: set[str] = field(default_factory=set)
    forced: set[str] = field(default_factory=set)
    """Those of `low` that the user named."""


def pin(sites: Sites, policy: Policy, hazards: Mapping[str, Why], in_activations: Collection[str]) -> Pins:
    pins = Pins()
    opsets = walk.opsets(sites.view.model.proto)
    for key, site in sites.all.items():
        kept, forced = policy.keeps(site.node), policy.forces(site.node)
        if kept and forced:
            raise InputError(f"node {site.node.label!r} matches both --keep-fp32 {kept!r} and --force-low {forced!r}")
        choice: Why | bool | None
        if kept:
            choice = Why(Rule.KEEP_FP32, f"matches {kept!r}")
        elif cannot := _cannot_run(sites, site, policy, opsets):
            choice = cannot
        elif forced:
            choice = True
            pins.forced.add(key)
        else:
            choice = hazards.get(key) or _by_lists(sites, site, policy, key in in_activations)
        if isinstance(choice, Why):
            pins.fp32[key] = choice
        elif choice:
            pins.low.add(key)
    return pins


def _cannot_run(sites: Sites, site: Site, policy: Policy, opsets: Mapping[str, int]) -> Why | None:
    node, target = site.node, policy.target
    if policy.level is Level.WEIGHTS:
        return Why(Rule.LEVEL, "--level weights computes in fp32")
    if site.obstacle:
        return Why(Rule.SCHEMA, site.obstacle)
    opset = opsets.get(node.op.rpartition(".")[0], 1)
    if not target.has_kernel(node.op, sites.fmt.name, opset):
        return Why(Rule.TARGET, f"{target.name} has no {sites.fmt.name} kernel for {node.op} at opset {opset}")
    refused = target.refuses.get(sites.fmt.name, {}).get(node.op)
    if refused == {}:
        return Why(Rule.TARGET, f"{target.name}'s {sites.fmt.name} kernel for {node.op} refuses most nodes")
    for name, values in (refused or {}).items():
        if (value := attribute_or_default(node.proto, name)) in values:
            return Why(Rule.TARGET, f"{target.name}'s {sites.fmt.name} kernel for {node.op} refuses {name} = {value}")
    return None


def _by_lists(sites: Sites, site: Site, policy: Policy, in_activation: bool) -> Why | bool | None:
    """A reason for fp32, True for 16 bits, or None for the cut to decide."""
    node = site.node
    entry = policy.lists.find(node.op, node.proto)
    if not (entry and entry.by_user):
        if node.op == "Cast" and sites.view.elem(node.outputs[0]) == sites.fmt.elem_type:
            return True  # it is the Cast down that a 16-bit reader needs
        if node.op in SHAPE_READERS:
            return None
        if policy.level is Level.AGGRESSIVE and not node.op.endswith(_NEVER_BY_LEVEL):
            return None if node.op in MOVES or node.op == "Cast" else True
        if policy.level is Level.CONSERVATIVE and entry and entry.kind == "fallback":
            return Why(Rule.LEVEL, "--level conservative converts only the allow list")
        if in_activation and entry and policy.level is not Level.CONSERVATIVE:
            return None  # GELU's Pow: where its cube overflows, the Tanh after it is 1 anyway
    if entry is None:
        return Why(Rule.UNLISTED, f"{node.op} is in no list")
    if entry.kind == "deny":
        op = f"{node.op} with {entry.condition}" if entry.when else node.op
        return Why(Rule.DENY_LIST, f"{op} is on {'your' if entry.by_user else 'the'} deny list")
    return True if entry.kind == "allow" else None
