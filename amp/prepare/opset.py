"""Choosing the opset: as late as the format and the attention need, and no later than the runtimes can follow."""

from __future__ import annotations

from dataclasses import replace

from onnx import defs, helper

from amp.choices import Level
from amp.errors import InputError
from amp.graph.nodes import Node
from amp.graph.patterns.fused_attention import STANDARD
from amp.graph.patterns.norms import find_norms
from amp.graph.schemas import runs_on_cpu, signature
from amp.graph.sites import takes
from amp.graph.view import View
from amp.model import walk
from amp.model.formats import FLOAT, FP16
from amp.model.model import Model
from amp.policy.policy import Policy
from amp.prepare.choosing import Chooser
from amp.prepare.cleaning import clean_up
from amp.prepare.fusions import attention
from amp.prepare.fusions.shortcuts import passed_on
from amp.prepare.prepared import PassOptions, Prepared
from amp.prepare.upgrading import UpgradeRefused, upgrade_opset

_ATTENTION_OPSET = 23


def raise_opset(prepared: Prepared, options: PassOptions) -> Prepared:
    model = prepared.view.model
    if options.recorded is None:
        with_opset = _with_asked_opset if options.preparing.opset else _with_targets_opset
        prepared = _with_opset_for_bits(_with_needed_opset(with_opset(prepared, options), options), options)
    elif model.opset and options.recorded.opset > model.opset:
        note = f"opset raised from {model.opset} to {options.recorded.opset}, as the plan has it"
        prepared = prepared.after(_raised(prepared, options, options.recorded.opset), prepared.record).noting(note)
    return replace(prepared, record=replace(prepared.record, opset=prepared.view.model.opset))


def clean_up_at_best_opset(prepared: Prepared, options: PassOptions) -> Prepared:
    """Only a clean graph shows whether its attention needs the standard op. If it does, the clean-up is done again.

    A replay raises the opset first too, so that it makes the same graph.
    """
    clean, model = clean_up(prepared, options), prepared.view.model
    if not _attention_needs_opset(clean.view, options):
        return clean
    try:
        raised = _raised(prepared, options, _ATTENTION_OPSET)
    except UpgradeRefused as refusal:
        return clean.noting(f"attention would be faster from opset {_ATTENTION_OPSET}, but {refusal}")
    note = (
        f"opset raised from {model.opset} to {_ATTENTION_OPSET}, whose Attention op is the fastest for this model on "
        f"{options.policy.target.name}; --opset {model.opset} keeps it"
    )
    return clean_up(prepared.after(raised, replace(prepared.record, opset=raised.opset)).noting(note), options)


def _attention_needs_opset(view: View, options: PassOptions) -> bool:
    is_free = options.policy.target.fusion.raises_opset and not (options.recorded or options.preparing.opset)
    if not (is_free and options.preparing.fuse and 0 < view.model.opset < _ATTENTION_OPSET):
        return False
    choices = Chooser(view, options, opset=_ATTENTION_OPSET).fastest(attention.find(view))
    return any(STANDARD in lowering.ops for _, lowering in choices)


def _with_asked_opset(prepared: Prepared, options: PassOptions) -> Prepared:
    model, asked, newest = prepared.view.model, options.preparing.opset, defs.onnx_opset_version()
    if asked > newest:
        raise InputError(f"--opset {asked} is newer than the installed onnx knows ({newest})")
    if not model.opset or asked == model.opset:
        return prepared
    if asked < model.opset:
        return prepared.noting(f"the opset stays {model.opset}: --opset {asked} cannot lower it")
    try:
        raised = _raised(prepared, options, asked)
    except UpgradeRefused as refusal:
        raise InputError(f"{model.label}: --opset {asked} cannot be reached: {refusal}") from refusal
    return prepared.after(raised, prepared.record).noting(
        f"opset raised from {model.opset} to {asked}, as --opset asks"
    )


def _with_targets_opset(prepared: Prepared, options: PassOptions) -> Prepared:
    model, target = prepared.view.model, options.policy.target
    opset, fuses = target.fusion.opset, options.preparing.fuse and options.preparing.fuse_norms
    if not (fuses and 0 < model.opset < opset) or options.policy.level is Level.WEIGHTS:
        return prepared
    if not any(len(norm.nodes) > 1 for norm in find_norms(prepared.view)):
        return prepared
    try:
        raised = _raised(prepared, options, opset)
    except UpgradeRefused:
        return prepared  # the report lists the norms that stay spelled out
    note = f"opset raised from {model.opset} to {opset}, whose norm ops {target.name} runs best"
    return prepared.after(raised, prepared.record).noting(f"{note}; --opset {model.opset} skips this step")


def _with_needed_opset(prepared: Prepared, options: PassOptions) -> Prepared:
    """As late as the ops need that are meant to be 16-bit, unless an earlier attempt has left them all in fp32."""
    model, dtype = prepared.view.model, options.policy.fmt.name
    newest = defs.onnx_opset_version()
    if model.opset > newest:
        raise InputError(f"{model.label}: opset {model.opset} is newer than the installed onnx knows ({newest})")
    needs = _needs(prepared.view, options.policy, options.fp32_ops)
    notes = []
    for opset in sorted(needs, reverse=True):
        ops = ", ".join(sorted(needs[opset]))
        try:
            raised = _raised(prepared, options, opset)
        except UpgradeRefused as refusal:
            notes.append(f"{ops} stays fp32: it takes {dtype} from opset {opset}, but {refusal}")
        else:
            note = f"opset raised from {model.opset} to {opset}, which {ops} needs for {dtype}"
            prepared = replace(prepared.after(raised, prepared.record), opset_is_for=frozenset(needs[opset] - {"Cast"}))
            return prepared.noting(note, *notes)
    return prepared.noting(*notes)


def _with_opset_for_bits(prepared: Prepared, options: PassOptions) -> Prepared:
    model, bits, formats = prepared.view.model, options.policy.bits, options.policy.target.quantised.formats
    opset = max((each.first_opset for each in formats if bits and each.bits >= bits), default=0)
    if not 0 < model.opset < opset:
        return prepared
    try:
        raised = _raised(prepared, options, opset)
    except UpgradeRefused as refusal:
        return prepared.noting(f"weights of {bits} bits take opset {opset}, but {refusal}")
    note = f"opset raised from {model.opset} to {opset}, which weights of {bits} bits need"
    return prepared.after(raised, prepared.record).noting(note)


def _needs(view: View, policy: Policy, fp32_ops: frozenset[str]) -> dict[int, set[str]]:
    """The later opsets that would let an op that is meant to be 16-bit be so, with those ops."""
    current, fmt, target = view.model.opset, policy.fmt, policy.target
    if not current:
        return {}
    later = range(current + 1, defs.onnx_opset_version() + 1)
    needs: dict[int, set[str]] = {}
    ops = {node.op for node in view.nodes if _meant_low(view, node, policy)} - fp32_ops
    # Most ops have always taken fp16; the few that came to it late are not worth a changed opset.
    for op in sorted(ops) if fmt is not FP16 else ():
        if not takes(signature("", op, current), fmt):
            usable = (v for v in later if takes(signature("", op, v), fmt) and target.has_kernel(op, fmt.name, v))
            if opset := next(usable, None):
                needs.setdefault(opset, set()).add(op)
    first = fmt.first_opset
    if first > current and (
        ops or policy.stores_weights or policy.precision.io or any("." in n.op for n in view.nodes)
    ):
        needs = {opset: names for opset, names in needs.items() if opset >= first}
        needs.setdefault(first, {"Cast"})
    return needs


def _meant_low(view: View, node: Node, policy: Policy) -> bool:
    if policy.level is Level.WEIGHTS or "." in node.op:
        return False
    entry = policy.lists.find(node.op, node.proto)
    wanted = (entry and entry.kind == "allow") or policy.forces(node)
    if not wanted or policy.keeps(node):
        return False
    return any(view.elem(name) == FLOAT for name in (*node.inputs, *node.outputs))


def _raised(prepared: Prepared, options: PassOptions, opset: int) -> Model:
    """A node that does nothing, such as a Dropout outside training, becomes an Identity if it would lose its kernel."""
    view, idle = prepared.view, {}
    lost = {op: _lost_kernel(op, options.policy, view.model.opset, opset) for op in {node.op for node in view.nodes}}
    for node in (node for node in view.nodes if lost[node.op]):
        has_other_results = any(name in view.readers or name in view.outputs for name in filter(None, node.outputs[1:]))
        if not has_other_results and (source := passed_on(view, node)):
            idle[node.outputs[0]] = source
        elif not options.recorded:
            raise UpgradeRefused(str(lost[node.op]))
    model = view.model.copy() if idle else view.model
    for proto in walk.nodes(model.proto.graph) if idle else ():
        if (result := next(iter(proto.output), "")) in idle:
            proto.CopyFrom(helper.make_node("Identity", [idle[result]], [result], name=proto.name))
    return upgrade_opset(model, opset)


def _lost_kernel(op: str, policy: Policy, current: int, opset: int) -> str | None:
    if "." in op or (defs.has(op, opset) and defs.get_schema(op, opset).deprecated):  # its successor takes its place
        return None
    if runs_on_cpu(op, current) and not runs_on_cpu(op, opset):
        return f"onnxruntime has no kernel for {op} there"
    for dtype in ("fp32", policy.fmt.name):
        if policy.target.has_kernel(op, dtype, current) and not policy.target.has_kernel(op, dtype, opset):
            return f"{policy.target.name} has no {dtype} kernel for {op} there"
    return None
