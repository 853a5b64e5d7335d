"""What plan files and a model's metadata both hold, as JSON values. Readers raise TypeError or ValueError."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from amp.choices import Padding
from amp.graph.assumptions import Assumed, Assumption
from amp.plan.plan import LARGEST_SHIFT, Plan
from amp.policy.loss_scaling import LossScaling
from amp.prepare.record import LoweringId, Preparation, Rewrite


def heading(plan: Plan) -> dict[str, Any]:
    preparation = plan.preparation
    return {
        "dtype": plan.dtype,
        "level": plan.level,
        "target": plan.target,
        "preparation": {
            "opset": preparation.opset,
            "freeze_initializers": preparation.freeze_initializers,
            "clean_up": preparation.clean_up,
            "kept": sorted(preparation.kept),
            "fused": _grouped(preparation.fused),
            "fuse_norms": preparation.fuse_norms,
            "claimed": sorted(preparation.claimed),
            "refused": _grouped(sorted(preparation.refused)),
            "loss_scaling": preparation.loss_scaling and asdict(preparation.loss_scaling),
            "stream_shifts": dict(preparation.stream_shifts),
            "padding": preparation.padding,
            "assumes": [assumption._asdict() for assumption in sorted(preparation.assumes)],
            "refuted": [assumption._asdict() for assumption in sorted(preparation.refuted)],
        },
        "low_io": sorted(plan.low_io),
    }


def read_preparation(stored: Mapping[str, Any]) -> Preparation:
    scaling, fused = stored.get("loss_scaling"), _rewrites(stored["fused"])
    return Preparation(
        opset=int(stored["opset"]),
        freeze_initializers=bool(stored.get("freeze_initializers")),
        clean_up=bool(stored["clean_up"]),
        kept=frozenset(names(stored["kept"])),
        fused=fused,
        # Up to version 3, only the fusions themselves show that norms were wanted.
        fuse_norms=bool(stored.get("fuse_norms", any("Normalization" in form.op for form, _ in fused))),
        claimed=frozenset(names(stored.get("claimed", ()))),
        refused=frozenset(_rewrites(stored.get("refused", ()))),
        loss_scaling=LossScaling(**{**scaling, "gradients": names(scaling["gradients"])}) if scaling else None,
        stream_shifts={name: shift(amount) for name, amount in stored.get("stream_shifts", {}).items()},
        padding=Padding(stored.get("padding", Padding.ANY)),
        assumes=_assumptions(stored.get("assumes", ())),
        refuted=_assumptions(stored.get("refuted", ())),
    )


def names(stored: Any) -> tuple[str, ...]:
    if not isinstance(stored, list | tuple):
        raise TypeError(f"{stored!r} is not a list of names")
    return tuple(map(text, stored))


def text(stored: Any) -> str:
    if not isinstance(stored, str):
        raise TypeError(f"{stored!r} is not text")
    return stored


def shift(stored: Any) -> int:
    if abs(int(stored)) > LARGEST_SHIFT:
        raise ValueError(f"a shift of {stored} is beyond the largest, {LARGEST_SHIFT}")
    return int(stored)


def _grouped(rewrites: Iterable[Rewrite]) -> list[dict[str, Any]]:
    values: dict[LoweringId, list[str]] = {}
    for lowering, result in rewrites:
        values.setdefault(lowering, []).append(result)
    return [{**lowering._asdict(), "values": results} for lowering, results in values.items()]


def _rewrites(stored: Iterable[Mapping[str, Any]]) -> tuple[Rewrite, ...]:
    return tuple(
        Rewrite(LoweringId(text(entry["op"]), names(entry["features"])), result)
        for entry in stored
        for result in names(entry["values"])
    )


def _assumptions(stored: Iterable[Mapping[str, Any]]) -> frozenset[Assumption]:
    found = frozenset(
        Assumption(Assumed(entry["kind"]), names(entry["inputs"]), tuple(map(int, entry["axes"]))) for entry in stored
    )
    for kind, inputs, axes in found:
        if kind in (Assumed.SAME_SIZE, Assumed.SUM_OF_SIZES) and not 1 < len(inputs) == len(axes):
            raise ValueError(f"the assumption {kind} needs several inputs, and an axis of each")
    return found
