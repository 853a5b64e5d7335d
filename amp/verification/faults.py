"""What can be wrong with a converted model before anything is run."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from amp.graph.ops import MOVES, SHAPE_READERS
from amp.graph.patterns.cache_buffers import caches_in_one_buffer
from amp.graph.patterns.state import Pair
from amp.graph.schemas import known_ops
from amp.graph.types import Type
from amp.graph.view import View
from amp.graph.work.census import precision_of
from amp.model import walk
from amp.model.checker import new_fault
from amp.model.formats import BF16, FLOAT_TYPES, LOW_TYPES
from amp.policy.targets import Target
from amp.samples.samples import required_inputs

_NEED_NO_KERNEL = ("Cast", "Constant")


def validity_faults(original: View, converted: View) -> tuple[str, ...]:
    if fault := new_fault(original.model, converted.model):
        return (f"onnx's checker rejects the converted model: {fault}",)
    if len(converted.conflicts) > len(original.conflicts):
        return (f"the converted model is invalid: {converted.conflicts[0]}",)
    return ()


def target_faults(converted: View, target: Target) -> tuple[str, ...]:
    """What the target cannot run."""
    lacking = _without_kernel(converted, target)
    faults = [f"{target.name} cannot run {', '.join(sorted(lacking))}"] if lacking else []
    graphs = walk.graphs(converted.model.proto.graph) if target.caches_in_place else ()
    if shared := [new for graph in graphs for _, new in caches_in_one_buffer(graph)]:
        faults.append(
            f"{target.name} would write the cache {shared[0]!r} over the shorter one before it, and throw; "
            "declare its shape, or make both of them 16-bit inputs and outputs"
        )
    return tuple(faults)


def _without_kernel(converted: View, target: Target) -> set[str]:
    """onnxruntime gives the CPU what a provider lacks, but in bf16 the CPU can only move data."""
    if target.kernels is None:
        return set()
    opsets, listed = walk.opsets(converted.model.proto), {op for ops in target.kernels.values() for op in ops}
    stands_alone, lacking = target.builder not in (None, "onnxruntime"), set()
    for node in converted.nodes:
        if node.op in _NEED_NO_KERNEL or node.op in SHAPE_READERS or node.bodies or node.op not in known_ops():
            continue
        fmt, opset = LOW_TYPES.get(precision_of(converted, node) or 0), opsets.get(node.op.rpartition(".")[0], 1)
        # The tables leave out the standard ops that take no floats, such as And.
        if stands_alone and node.op not in listed and (precision_of(converted, node) or "." in node.op):
            lacking.add(node.op)
        elif fmt is BF16 and not target.has_kernel(node.op, fmt.name, opset) and (stands_alone or node.op not in MOVES):
            lacking.add(f"{node.op} in {fmt.name}")
    return lacking


def interface_faults(before: View, after: View, new_inputs: Collection[str]) -> tuple[str, ...]:
    """Where a caller of the original could not use the converted model. Float widths may differ."""
    inputs = [[value.name for value in required_inputs(view.model)] for view in (before, after)]
    outputs = [[value.name for value in view.root.graph.output] for view in (before, after)]
    added = [name for name in inputs[1] if name not in inputs[0] and name not in new_inputs]
    faults = []
    for what, (then, now) in (("input", inputs), ("output", outputs)):
        shared = [name for name in then if name in now]
        faults += [f"the converted model lacks the {what} {name!r}" for name in then if name not in now]
        if shared != [name for name in now if name in then]:
            faults.append(f"the order of the {what}s changed")
        for name in shared:
            if _changed_type(before.types.get(name), after.types.get(name)):
                faults.append(f"{name!r} changed type from {before.types[name].spelt()} to {after.types[name].spelt()}")
            axes = zip(before.shapes.get(name, ()), after.shapes.get(name, ()), strict=False)
            if what == "input" and any(old is None and new is not None for old, new in axes):
                faults.append(f"a dynamic axis of the input {name!r} became fixed")
    return (*faults, *(f"the converted model needs an input {name!r} that the original lacks" for name in added))


def state_faults(before: View, after: View, pairs: Iterable[Pair]) -> tuple[str, ...]:
    """Where an output can no longer be fed back as it is."""
    faults = []
    for pair in pairs:
        taken, given = after.types.get(pair.input), after.types.get(pair.output)
        if taken and given and taken != given and before.types.get(pair.input) == before.types.get(pair.output):
            faults.append(
                f"the output {pair.output!r} is {given.spelt()}, but the input {pair.input!r}, "
                f"to which it is fed back, takes {taken.spelt()}"
            )
    return tuple(faults)


def _changed_type(old: Type | None, new: Type | None) -> bool:
    if old is None or new is None:
        return False
    return old.container != new.container or (old.elem != new.elem and not {old.elem, new.elem} <= FLOAT_TYPES)
