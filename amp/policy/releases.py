"""The oldest onnxruntime that runs a model."""

from __future__ import annotations

from amp.graph.view import View
from amp.graph.work.census import precision_of
from amp.model.formats import LOW_TYPES
from amp.policy.targets import Release, Target

# The minor number of the first release, from onnxruntime's compatibility table and its released wheels.
_BY_OPSET = {
    13: 6,
    14: 8,
    15: 9,
    16: 11,
    17: 12,
    18: 14,
    19: 15,
    20: 17,
    21: 18,
    22: 21,
    23: 23,
    24: 24,
    26: 25,
    27: 32,
}
_BY_IR_VERSION = {7: 6, 8: 10, 9: 15, 10: 18, 11: 23, 12: 24, 14: 32}


def oldest_onnxruntime(view: View, target: Target) -> str | None:
    """A lower bound, from the opset, the file format, and the fused ops that the target has a release for.

    None if the model has an op of another domain whose release is not known, since the bound could be far too low.
    """
    dated = {op for ops in target.releases.values() for op in ops}
    if any("." in node.op and node.op not in dated for node in view.nodes):
        return None
    releases: list[Release] = [(1, 0)]
    for table, version in ((_BY_OPSET, view.model.opset), (_BY_IR_VERSION, view.model.proto.ir_version)):
        releases += [(1, minor) for first, minor in table.items() if version >= first]
    for node in view.nodes:
        fmt = LOW_TYPES.get(precision_of(view, node) or 0)
        if fmt and node.op in target.releases.get(fmt.name, {}):
            releases.append(target.releases[fmt.name][node.op])
    major, minor = max(releases)
    return f"{major}.{minor}"
