"""Op signatures, from onnx's schemas and, for ops that only it has, onnxruntime's.

What onnxruntime defines and runs comes from a shipped table, which `lists/runtime_ops.py` generates. So a model
gets the same plan under every build.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from onnx import defs

_OPEN_ENDED = 1000  # the last version of a kernel that is registered as "13+" is far above this


@dataclass(frozen=True)
class Parameter:
    variable: str
    """The type variable, or the one type allowed."""
    types: frozenset[str]
    setting: bool
    """An input that steers the op and is no data to it, such as Dropout's ratio."""


@dataclass(frozen=True, eq=False)
class Signature:
    since: int
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attributes: frozenset[str]
    mixed: bool
    """Whether the members of a variadic parameter may differ in type."""

    def input(self, index: int) -> Parameter | None:
        return self.inputs[min(index, len(self.inputs) - 1)] if self.inputs else None

    def output(self, index: int) -> Parameter | None:
        return self.outputs[min(index, len(self.outputs) - 1)] if self.outputs else None


@cache
def signature(domain: str, op_type: str, opset: int) -> Signature | None:
    if defs.has(op_type, opset, domain):
        return _from_schema(defs.get_schema(op_type, opset, domain))
    known = _runtime_ops()["signatures"].get(_spelt(domain, op_type), [])
    versions = [version for version in known if version["since"] <= opset]
    return _from_table(versions[-1]) if versions else None


@cache
def known_ops() -> frozenset[str]:
    """Every op that onnx or onnxruntime defines, spelt as in the lists."""
    standard = (_spelt(schema.domain, schema.name) for schema in defs.get_all_schemas())
    return frozenset((*_runtime_ops()["signatures"], *standard))


def runs_on_cpu(op_type: str, opset: int, *, surely: bool = False) -> bool:
    """Whether onnxruntime's CPU provider has a kernel for this default-domain op, or can expand it.

    A body that was written for an earlier opset expands only while its ops are unchanged, which `surely` rules out.
    """
    found = signature("", op_type, opset)
    if found is None or op_type == "Constant":
        return found is not None
    kernels = _runtime_ops()["cpu_kernels"].get(op_type)
    for first, last in kernels["versions"] if kernels else ():
        # A kernel with an open range serves only the version of the op that it starts at.
        if found.since == first or first < found.since <= last < _OPEN_ENDED:
            return True
    if not defs.has(op_type, opset):
        return False
    schema: Any = defs.get_schema(op_type, opset)
    bodies = (*schema.function_opset_versions, *schema.context_dependent_function_opset_versions)
    return opset in bodies if surely else bool(bodies)


def makes_fp16_on_cpu(op: str, found: Signature | None) -> bool:
    """Whether some CPU kernel of the op gives its first output in fp16. True if it has no kernel at all."""
    if found is None or op in ("Cast", "CastLike", "ConstantOfShape"):
        return True
    kernels = _runtime_ops()["cpu_kernels"].get(op)
    return kernels is None or found.outputs[0].variable in kernels["fp16"]


@cache
def _runtime_ops() -> Any:
    return json.loads(Path(__file__).with_name("runtime_ops.json").read_bytes())


def _spelt(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def _from_table(version: dict[str, Any]) -> Signature:
    def parameter(variable: str) -> Parameter:
        return Parameter(variable, frozenset(version["types"].get(variable, [variable])), setting=False)

    return Signature(
        since=version["since"],
        inputs=tuple(map(parameter, version["inputs"])),
        outputs=tuple(map(parameter, version["outputs"])),
        attributes=frozenset(version["attributes"]),
        mixed=version["mixed"],
    )


def _from_schema(schema: Any) -> Signature:
    allowed = {rule.type_param_str: rule.allowed_type_strs for rule in schema.type_constraints}

    def parameter(formal: Any) -> Parameter:
        types = frozenset(allowed.get(formal.type_str, [formal.type_str]))
        return Parameter(formal.type_str, types, setting=formal.differentiation_category.name == "NonDifferentiable")

    return Signature(
        since=schema.since_version,
        inputs=tuple(map(parameter, schema.inputs)),
        outputs=tuple(map(parameter, schema.outputs)),
        attributes=frozenset(schema.attributes),
        mixed=not all(formal.is_homogeneous for formal in (*schema.inputs, *schema.outputs)),
    )
