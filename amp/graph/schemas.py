"""Op signatures, from onnx's schemas and, for ops that only it has, onnxruntime's."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

from onnx import defs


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
    versions = [s for s in _runtime_schemas().get((domain, op_type), []) if s.since_version <= opset]
    return _from_schema(max(versions, key=lambda schema: schema.since_version)) if versions else None


def known_ops() -> set[str]:
    """Every op that onnx or onnxruntime defines, spelt as in the lists."""
    return {f"{domain}.{name}" if domain else name for domain, name in _runtime_schemas()} | {
        f"{schema.domain}.{schema.name}" if schema.domain else schema.name for schema in defs.get_all_schemas()
    }


def runs_on_cpu(op_type: str, opset: int) -> bool:
    """Whether onnxruntime's CPU provider has a kernel for this default-domain op, or can expand it."""
    found = signature("", op_type, opset)
    if found is None or op_type == "Constant":
        return found is not None
    # A kernel with an open range serves only the version of the op that it starts at.
    spans = (kernel.version_range for kernel in _kernels(op_type))
    if any(found.since == first or first < found.since <= last < 1000 for first, last in spans):
        return True
    if not defs.has(op_type, opset):
        return False
    schema: Any = defs.get_schema(op_type, opset)
    return bool(schema.has_function or schema.has_context_dependent_function)


@cache
def makes_on_cpu(op: str, found: Signature | None, elem: str) -> bool:
    """Whether some CPU kernel of the op gives its first output in this type. True if it has none at all."""
    if found is None or op in ("Cast", "CastLike", "ConstantOfShape") or not (kernels := _kernels(op)):
        return True
    allowed = (spelt for kernel in kernels for spelt in kernel.type_constraints.get(found.outputs[0].variable, ()))
    return any(f"tensor({elem})" in spelt for spelt in allowed)


@cache
def _kernels(op: str) -> list[Any]:
    return [k for k in _cpu_kernels() if (f"{k.domain}.{k.op_name}" if k.domain else k.op_name) == op]


@cache
def _cpu_kernels() -> list[Any]:
    from onnxruntime.capi import _pybind_state

    return [kernel for kernel in _pybind_state.get_all_opkernel_def() if kernel.provider == "CPUExecutionProvider"]


@cache
def _runtime_schemas() -> dict[tuple[str, str], list[Any]]:
    from onnxruntime.capi import _pybind_state

    schemas: dict[tuple[str, str], list[Any]] = {}
    for schema in _pybind_state.get_all_operator_schema():
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas


def _from_schema(schema: Any) -> Signature:
    native = isinstance(schema, defs.OpSchema)  # onnxruntime's binding spells two fields differently
    allowed = {c.type_param_str: frozenset(c.allowed_type_strs) for c in schema.type_constraints}

    def parameter(formal: Any) -> Parameter:
        variable = formal.type_str if native else formal.typeStr
        setting = native and formal.differentiation_category.name == "NonDifferentiable"
        return Parameter(variable, allowed.get(variable, frozenset({variable})), setting)

    formals = [*schema.inputs, *schema.outputs]
    return Signature(
        schema.since_version,
        tuple(map(parameter, schema.inputs)),
        tuple(map(parameter, schema.outputs)),
        frozenset(schema.attributes),
        not all(formal.is_homogeneous if native else formal.isHomogeneous for formal in formals),
    )
