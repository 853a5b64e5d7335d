"""Targets: which kernels a runtime has, and how it computes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from amp.errors import InputError, unknown
from amp.files import PathLike
from amp.model.formats import FORMATS
from amp.policy.lists import check_op
from amp.policy.tables import BUILT_IN, check_keys, choose, read_table

_KEYS = {
    "name": str,
    "description": str,
    "source": str,
    "store_weights": bool,
    "arithmetic": dict,
    "kernels": dict,
}
_RANGE = re.compile(r"\s*(\d+)\s*(?:-\s*(\d+)|(\+))?\s*")


@dataclass(frozen=True)
class Arithmetic:
    accumulate: str = "fp32"
    """The width in which 16-bit products are summed: "fp32" or "16-bit"."""
    flush_subnormals: bool = False
    tf32: bool = False

    def describe(self, dtype: str) -> str:
        parts = [
            f"emulated {dtype} storage",
            f"{'fp32' if self.accumulate == 'fp32' else dtype} accumulation",
        ]
        return ", ".join(parts + ["subnormals flushed"] * self.flush_subnormals + ["TF32"] * self.tf32)


@dataclass(frozen=True)
class Target:
    name: str
    store_weights: bool
    arithmetic: Arithmetic
    kernels: Mapping[str, Mapping[str, tuple[range, ...]]] | None
    """By dtype and op, the opsets that have a kernel. None: whatever the schemas allow."""

    def computes_in(self, dtype: str) -> bool:
        return self.kernels is None or bool(self.kernels.get(dtype))

    def has_kernel(self, op: str, dtype: str, opset: int) -> bool:
        return self.kernels is None or any(opset in span for span in self.kernels.get(dtype, {}).get(op, ()))


def shipped_targets() -> dict[str, Path]:
    return {path.stem: path for path in sorted((BUILT_IN / "targets").glob("*.toml"))}


def load_target(name_or_path: PathLike) -> Target:
    shipped = shipped_targets()
    path = shipped.get(str(name_or_path), Path(name_or_path))
    if not path.suffix and not path.is_file():
        raise unknown("target", str(name_or_path), shipped)
    table = read_table(path, _KEYS)
    declared = table.get("arithmetic", {})
    check_keys(declared, {"accumulate": str, "flush_subnormals": bool, "tf32": bool}, f"{path} [arithmetic]")
    arithmetic = Arithmetic(**declared)
    choose("accumulate", arithmetic.accumulate, ("fp32", "16-bit"), str(path))
    kernels = None
    if "kernels" in table:
        check_keys(table["kernels"], dict.fromkeys(("fp32", *FORMATS), dict), f"{path} [kernels]")
        trusted = path in shipped.values()  # a shipped table may name ops that this onnx does not have yet
        kernels = {
            dtype: {
                op if trusted else check_op(op, str(path)): _opsets(spans, f"{path}: {op}")
                for op, spans in _flat(ops).items()
            }
            for dtype, ops in table["kernels"].items()
        }
    return Target(table.get("name", path.stem), table.get("store_weights", False), arithmetic, kernels)


def _flat(table: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """TOML reads an unquoted com.microsoft.Gelu as nested tables."""
    flat: dict[str, object] = {}
    for key, value in table.items():
        flat.update(_flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def _opsets(spelt: object, where: str) -> tuple[range, ...]:
    spans = []
    for part in str(spelt).split(","):
        match = _RANGE.fullmatch(part)
        if match:
            spans.append(range(int(match[1]), 2**31 if match[3] else int(match[2] or match[1]) + 1))
        if not match or not spans[-1]:
            raise InputError(f'{where}: {spelt!r} is no range of opsets, such as "13+" or "1-10, 13"')
    return tuple(spans)
