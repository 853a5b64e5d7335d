"""The keywords of the API, which mirror the flags, and the checked values that they become."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

from amp.errors import InputError, one_line, unknown
from amp.files import PathLike
from amp.model.formats import FORMATS
from amp.policy.lists import load_lists
from amp.policy.loss_scaling import LossScaling
from amp.policy.policy import Policy, as_tuple, io_rules
from amp.policy.tables import choose
from amp.policy.targets import load_target
from amp.runtime.runner import Progress
from amp.runtime.sessions import CPU, Runtime, find_provider
from amp.samples.samples import Data
from amp.verification.criteria import Criteria, Metric
from amp.verification.reference import Bench

Names = str | Iterable[str]


class CommonOptions(TypedDict, total=False):
    data: Data | None
    target: PathLike | None
    custom_ops: PathLike | Iterable[PathLike] | None
    report: PathLike | Iterable[PathLike] | None
    progress: Progress | None


class InspectOptions(CommonOptions, total=False):
    dtype: str | None
    level: str | None
    allow: Names | None
    deny: Names | None
    fallback: Names | None
    lists: PathLike | None
    keep_fp32: Names | None
    force_low: Names | None
    io: Names | Mapping[str, str] | None
    low_weights: bool
    fuse_norms: bool
    freeze_initializers: bool


class VerifyOptions(CommonOptions, total=False):
    shape: Names | Mapping[str, Sequence[int] | str] | None
    tolerance: float | Names | Mapping[str, float] | None
    atol: float | None
    rtol: float | None
    metric: Metric | str | None
    max_drop: float | None
    lower_is_better: bool
    provider: str | None
    provider_option: Names | Mapping[str, object] | None
    min_top1: float | str | None
    min_work: float | str | None
    max_size: float | str | None
    trace: bool


class ConvertOptions(InspectOptions, VerifyOptions, total=False):
    output: PathLike | None
    verify: bool
    strict: bool
    eval_data: Data | None
    keep_failed: bool
    tune: bool
    max_trials: int | None
    plan: PathLike | None
    save_plan: PathLike | None
    loss_seed: str | None
    gradients: Names | None
    loss_scale: float | None
    scale_growth: float | None
    growth_interval: int | None
    scale_backoff: float | None
    backoff_interval: int | None
    fixed_scale: bool


Options = Mapping[str, Any]
"""Keywords that `given` has checked, without those that are None."""

_SCALING_FIELDS = {
    "loss_scale": "initial",
    "scale_growth": "growth",
    "growth_interval": "growth_interval",
    "scale_backoff": "backoff",
    "backoff_interval": "backoff_interval",
    "fixed_scale": "fixed",
}


def given(options: Mapping[str, object], kind: Any) -> Options:
    for key in options:
        if key not in kind.__optional_keys__:
            raise unknown("keyword", key, sorted(kind.__optional_keys__))
    return {key: value for key, value in options.items() if value is not None}


def paths(value: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(value)] if isinstance(value, str | os.PathLike) else [Path(item) for item in value]


def make_policy(options: Options) -> Policy:
    dtype = choose("dtype", options.get("dtype", "fp16"), tuple(FORMATS))
    flags = {kind: as_tuple(options.get(kind, ())) for kind in ("allow", "deny", "fallback")}
    return Policy(
        FORMATS[dtype],
        options.get("level", "balanced"),
        load_lists(dtype, Path(options["lists"]) if "lists" in options else None, flags),
        load_target(options.get("target", "onnx")),
        as_tuple(options.get("keep_fp32", ())),
        as_tuple(options.get("force_low", ())),
        io_rules(options.get("io", ())),
        options.get("low_weights", False),
        options.get("fuse_norms", True),
        options.get("freeze_initializers", False),
    )


def make_bench(options: Options) -> Bench:
    tolerance = options.get("tolerance", {})
    tolerances = {"*": tolerance} if isinstance(tolerance, int | float) else _pairs(tolerance, default_name="*")
    metric = options.get("metric")
    criteria = Criteria(
        {name: _number("--tolerance", value) for name, value in tolerances.items()},
        options.get("atol"),
        options.get("rtol"),
        _imported(metric) if isinstance(metric, str) else metric,
        options.get("max_drop"),
        options.get("lower_is_better", False),
    )
    settings = {key: str(value) for key, value in _pairs(options.get("provider_option", {}), first=True).items()}
    if settings and "provider" not in options:
        raise InputError("--provider-option needs --provider")
    runtime = Runtime(
        find_provider(options["provider"]) if "provider" in options else CPU,
        settings,
        tuple(map(str, paths(options.get("custom_ops", ())))),
    )
    target = load_target(options.get("target", "onnx"))
    return Bench(criteria, target, runtime, "provider" in options, options.get("progress", lambda *_: None))


def make_loss_scaling(options: Options) -> LossScaling | None:
    fields = {field: options[key] for key, field in _SCALING_FIELDS.items() if options.get(key, False) is not False}
    if not (fields or "loss_seed" in options or "gradients" in options):
        return None
    return LossScaling(options.get("loss_seed", ""), as_tuple(options.get("gradients", ())), **fields)


def input_shapes(options: Options) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, shape in _pairs(options.get("shape", {})).items():
        axes = re.split(r"[x,]", shape.lower().strip("[]")) if isinstance(shape, str) else list(shape)
        if not all(str(axis).strip().isdecimal() for axis in axes if shape):
            raise InputError(f"--shape {name}: {shape!r} is no shape, such as 1x128")
        shapes[name] = tuple(int(axis) for axis in axes if shape)
    return shapes


def _pairs(value: Names | Mapping[str, Any], *, default_name: str = "", first: bool = False) -> dict[str, Any]:
    """From a mapping, or from NAME=VALUE strings. `first` splits at the first "=", not the last."""
    if isinstance(value, Mapping):
        return dict(value)
    pairs = {}
    for item in map(str, as_tuple(value)):
        name, equals, text = item.partition("=") if first else item.rpartition("=")
        if not ((name and equals) or default_name):
            raise InputError(f"{item!r} is not of the form NAME=VALUE")
        pairs[name or default_name] = text
    return pairs


def _number(flag: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise InputError(f"{flag}: {value!r} is not a number") from None


def _imported(spelt: str) -> Metric:
    module, _, name = spelt.partition(":")
    if not (module and name):
        raise InputError(f"--metric: {spelt!r} is not of the form module:function")
    try:
        return cast(Metric, getattr(importlib.import_module(module.removesuffix(".py")), name))
    except Exception as error:  # the user's module may raise anything
        raise InputError(f"--metric {spelt}: {type(error).__name__}: {one_line(error)}") from error


def wants_trace(options: Options) -> bool:
    """The HTML report charts the error along the depth, which takes two more runs."""
    return options.get("trace", False) or any(p.suffix.lower() == ".html" for p in paths(options.get("report", ())))
