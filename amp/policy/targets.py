"""Targets: which kernels a runtime has, and how it computes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from amp.errors import InputError, unknown
from amp.files import PathLike
from amp.graph.ops import MEANS, having
from amp.graph.ops.record import Holds
from amp.model.formats import FORMATS, FP16, Format
from amp.policy.dispatch import AttentionKernel
from amp.policy.fusion import Fusion as Fusion  # Programs import it from here too.
from amp.policy.fusion import read_fusion
from amp.policy.lists import check_op
from amp.policy.tables import BUILT_IN, check_keys, check_strings, choose, read_table
from amp.policy.weight_formats import Quantised, read_quantised

_FORMAT = 4
_KEYS = {
    "name": str,
    "description": str,
    "source": str,
    "store_weights": bool,
    "folds_casts": bool,
    "builder": str,
    "caches_in_place": bool,
    "assumes": list,
    **dict.fromkeys(("arithmetic", "inside", "fusion", "releases", "added", "refuses", "quantised", "kernels"), dict),
}
_ARITHMETIC = {"accumulate": str, "terms_at_once": int, "fp32_sums": bool, "flush_subnormals": bool, "tf32": bool}
_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})|(\+))?\s*")
_RELEASE = re.compile(r"\d{1,4}\.\d{1,4}")

Release = tuple[int, int]
"""Of onnxruntime: 1.27 is (1, 27)."""


@dataclass(frozen=True)
class Intermediates:
    """The ops whose kernels lose digits on the way to their result, by how they do."""

    rounds_scores: tuple[str, ...] = ()
    """Attention ops that keep their projections, scores and weights in 16 bits."""
    rounds_sum: tuple[str, ...] = ()
    """Fused ops that keep the sum that they begin with, of a residual or a bias, in 16 bits."""
    rounds_state: tuple[str, ...] = ()
    """Recurrent ops that keep their state in 16 bits from step to step."""
    rounds_totals: tuple[str, ...] = ()
    """Ops that hold a total in 16 bits which may overflow where their result would not."""
    sums_in_fp16: tuple[str, ...] = ()
    """Ops that add term after term in fp16. For MatMul, Gemm and Conv, `accumulate` says so."""
    near_zero_error: Mapping[str, float] = field(default_factory=dict)
    """Ops whose error does not shrink with their result, each with its root mean square in fp16."""
    attention: tuple[AttentionKernel, ...] = ()
    """The target's attention kernels, as [fusion] lists them."""


_MODELLED = {
    "rounds_scores": having(Holds.SCORES),
    "rounds_sum": having(Holds.SUM),
    "rounds_state": having(Holds.STATE),
    "rounds_totals": having(Holds.TOTAL),
    "sums_in_fp16": MEANS | {"Einsum", "CumSum", "ReduceSum"},
}
"""The ops that each list of `Intermediates` may name: for any other, the twin would not know what to do."""


@dataclass(frozen=True)
class Arithmetic:
    accumulate: str = "fp32"
    """The width in which 16-bit products are summed: "fp32" or "16-bit"."""
    flush_subnormals: bool = False
    tf32: bool = False
    inside: Intermediates = field(default_factory=Intermediates)
    terms_at_once: int = 1
    """How many products are added to a 16-bit sum between one rounding and the next."""
    fp32_sums: bool = False
    """Whether a 16-bit product sums in fp32 when it is written between Casts, as `patterns/fp32_sums.py` shows."""

    def sums_in_16_bits(self, fmt: Format) -> bool:
        """Of products. Tensor cores sum bf16 products in fp32, whatever they do for fp16."""
        return self.accumulate != "fp32" and fmt is FP16

    def describe(self, fmt: Format) -> str:
        parts = [f"emulated {fmt.name} storage", f"{fmt.name if self.sums_in_16_bits(fmt) else 'fp32'} accumulation"]
        return ", ".join(parts + ["subnormals flushed"] * self.flush_subnormals + ["TF32"] * self.tf32)


@dataclass(frozen=True)
class Target:
    name: str
    store_weights: bool
    arithmetic: Arithmetic
    kernels: Mapping[str, Mapping[str, tuple[range, ...]]] | None
    """By dtype and op, the opsets that have a kernel. None: whatever the schemas allow."""
    fusion: Fusion
    releases: Mapping[str, Mapping[str, Release]]
    """By dtype and op, the first onnxruntime that runs it as amp expects."""
    added: Mapping[str, Mapping[str, Mapping[Release, tuple[range, ...]]]]
    """By dtype and op, the releases that brought its kernel, each with the opsets."""
    refuses: Mapping[str, Mapping[str, Mapping[str, list[Any]]]]
    """By dtype and op, the values of attributes that its kernel does not take; with none, amp does not use it."""
    builder: str | None = None
    """The runtime that can be asked, with no accelerator, what it makes of a model for this target."""
    caches_in_place: bool = False
    """Whether its attention kernels may write a new cache over the old one."""
    assumes: tuple[str, ...] = ()
    """How the runtime must be set up to compute as this target says, each as a phrase that follows "assumes"."""
    folds_casts: bool = False
    """Whether a weight behind a Cast costs no time in a run, so that an fp32 node's weight may be stored in 16 bits."""
    quantised: Quantised = field(default_factory=Quantised)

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
    table = read_table(path, _KEYS, _FORMAT)
    # A shipped table may name ops that this onnx does not have yet.
    spelt = (lambda op: op) if path in shipped.values() else (lambda op: check_op(op, str(path)))

    assumed = Intermediates()
    if path != shipped["onnx"]:
        assumed = load_target("onnx").arithmetic.inside
    fusion = read_fusion(table.get("fusion", {}), f"{path} [fusion]", spelt)
    inside = replace(assumed, **_inside(table.get("inside", {}), f"{path} [inside]", spelt), attention=fusion.kernels)
    declared = table.get("arithmetic", {})
    check_keys(declared, _ARITHMETIC, f"{path} [arithmetic]")
    arithmetic = Arithmetic(**declared, inside=inside)
    choose("accumulate", arithmetic.accumulate, ("fp32", "16-bit"), str(path))
    if arithmetic.terms_at_once < 1:
        raise InputError(f"{path}: terms_at_once must be at least 1, not {arithmetic.terms_at_once}")

    def by_dtype(key: str, parse: Callable[[object, str], Any], *, nested: bool = False) -> dict[str, dict[str, Any]]:
        check_keys(table.get(key, {}), dict.fromkeys(("fp32", *FORMATS), dict), f"{path} [{key}]")
        parsed = {}
        for dtype, ops in table.get(key, {}).items():
            entries = ops if nested else _flat(ops)
            parsed[dtype] = {spelt(op): parse(value, f"{path}: {op}") for op, value in entries.items()}
        return parsed

    return Target(
        name=table.get("name", path.stem),
        store_weights=table.get("store_weights", False),
        arithmetic=arithmetic,
        kernels=by_dtype("kernels", _opsets) if "kernels" in table else None,
        fusion=fusion,
        releases=by_dtype("releases", _release),
        added=by_dtype("added", _added, nested=True),
        refuses=by_dtype("refuses", _refused, nested=True),
        folds_casts=table.get("folds_casts", False),
        quantised=read_quantised(table.get("quantised", {}), f"{path} [quantised]"),
        caches_in_place=table.get("caches_in_place", False),
        assumes=check_strings(table.get("assumes", []), f"{path}: assumes"),
        builder=table.get("builder"),
    )


def _inside(given: Mapping[str, Any], where: str, spelt: Callable[[str], str]) -> dict[str, Any]:
    check_keys(given, {**dict.fromkeys(_MODELLED, list), "near_zero_error": dict}, where)
    values: dict[str, Any] = {}
    for key in given.keys() & _MODELLED.keys():
        ops = check_strings(given[key], f"{where}: {key}")
        values[key] = tuple(choose(f"op for {key}", spelt(op), tuple(sorted(_MODELLED[key])), where) for op in ops)
    if "near_zero_error" in given:
        errors = _flat(given["near_zero_error"])
        for op, error in errors.items():
            if not (isinstance(error, float) and 1e-9 <= error < 1):
                raise InputError(f"{where}: the near_zero_error of {op} must lie between 1e-9 and 1, not {error!r}")
        values["near_zero_error"] = {spelt(op): error for op, error in errors.items()}
    return values


def _release(spelt: object, where: str) -> Release:
    if not (isinstance(spelt, str) and _RELEASE.fullmatch(spelt)):
        raise InputError(f'{where}: {spelt!r} is no release, such as "1.20"')
    major, minor = spelt.split(".")
    return int(major), int(minor)


def _added(given: object, where: str) -> dict[Release, tuple[range, ...]]:
    if not isinstance(given, dict):
        raise InputError(f'{where}: {given!r} is no table of releases and opsets, such as {{ "1.25" = "19+" }}')
    return {_release(release, where): _opsets(opsets, where) for release, opsets in given.items()}


def _refused(given: object, where: str) -> dict[str, list[Any]]:
    if not (isinstance(given, dict) and all(isinstance(values, list) for values in given.values())):
        raise InputError(f'{where}: {given!r} is no table of attributes and values, such as {{ reduction = ["max"] }}')
    return given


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
