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
    """A lower bound, from the opset, the file format, and the releases that brought or mended the 16-bit kernels.

    None if the model has an op of another domain whose release is not known, since the bound could be far too low.
    """
    # Where the releases' own tables were compared, a kernel that none of them added is in all.
    dated = {
        op for ops in (target.kernels if target.added and target.kernels else target.releases).values() for op in ops
    }
    if any("." in node.op and node.op not in dated for node in view.nodes):
        return None
    releases: list[Release] = [(1, 0)]
    for table, version in ((_BY_OPSET, view.model.opset), (_BY_IR_VERSION, view.model.proto.ir_version)):
        releases += [(1, minor) for first, minor in table.items() if version >= first]
    for node in view.nodes:
        fmt = LOW_TYPES.get(precision_of(view, node) or 0)
        if fmt:
            opset, added = 1 if "." in node.op else view.model.opset, target.added.get(fmt.name, {}).get(node.op, {})
            releases.append(target.releases.get(fmt.name, {}).get(node.op, (1, 0)))
            releases += [release for release, spans in added.items() if any(opset in span for span in spans)]
    major, minor = max(releases)
    return f"{major}.{minor}"
