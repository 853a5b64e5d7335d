"""Rebuild amp/graph/runtime_ops.json from the registries of the installed onnxruntime.

Run it as `python lists/runtime_ops.py`, with the plain `onnxruntime` package on x86-64. The registries are
private, and reading them crashes some other builds, which is why amp ships this table and does not ask.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnxruntime
from onnx import defs
from onnxruntime.capi import _pybind_state as registry

TABLE = Path(__file__).parents[1] / "amp" / "graph" / "runtime_ops.json"
FORMAT = 1


def spelt(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain else name


def signatures() -> dict[str, list[dict[str, Any]]]:
    """Each version of each op that onnxruntime defines and onnx does not."""
    versions = defaultdict(list)
    for schema in sorted(registry.get_all_operator_schema(), key=lambda schema: schema.since_version):
        if defs.has(schema.name, schema.since_version, schema.domain):
            continue
        version = {
            "since": schema.since_version,
            "inputs": [formal.typeStr for formal in schema.inputs],
            "outputs": [formal.typeStr for formal in schema.outputs],
            "types": {rule.type_param_str: sorted(rule.allowed_type_strs) for rule in schema.type_constraints},
            "attributes": sorted(schema.attributes),
            "mixed": not all(formal.isHomogeneous for formal in (*schema.inputs, *schema.outputs)),
        }
        versions[spelt(schema.domain, schema.name)].append(version)
    return versions


def cpu_kernels() -> dict[str, dict[str, list[Any]]]:
    """For each op: the versions that its CPU kernels serve, and the type variables that some kernel takes in fp16."""
    spans, in_fp16 = defaultdict(set), defaultdict(set)
    for kernel in registry.get_all_opkernel_def():
        if kernel.provider != "CPUExecutionProvider":
            continue
        op = spelt(kernel.domain, kernel.op_name)
        spans[op].add(tuple(kernel.version_range))
        for variable, types in kernel.type_constraints.items():
            if any("tensor(float16)" in name for name in types):
                in_fp16[op].add(variable)
    return {op: {"versions": sorted(spans[op]), "fp16": sorted(in_fp16[op])} for op in spans}


def table_text() -> str:
    """JSON with one op on each line, so that a diff shows what a release changed."""

    def section(entries: dict[str, Any]) -> str:
        return ",\n".join(f"  {json.dumps(op)}: {json.dumps(entries[op])}" for op in sorted(entries))

    return (
        f'{{"format": {FORMAT}, "generator": "lists/runtime_ops.py", "onnxruntime": "{onnxruntime.__version__}",\n'
        f'"signatures": {{\n{section(signatures())}\n}},\n'
        f'"cpu_kernels": {{\n{section(cpu_kernels())}\n}}}}\n'
    )


if __name__ == "__main__":
    TABLE.write_text(table_text(), encoding="utf-8")
