"""Bringing a model into the form in which precisions are chosen."""

from __future__ import annotations

from dataclasses import dataclass

from amp.graph.sites import Sites
from amp.graph.view import View
from amp.model.formats import FLOAT, Format
from amp.model.load import ModelSource, load
from amp.model.upgrade import flatten, freeze_defaults, upgrade_opset
from amp.plan.opset import with_needed_opset
from amp.plan.pins import check_patterns
from amp.plan.plan import Preparation
from amp.policy.loss_scaling import LossScaling
from amp.policy.policy import Policy
from amp.rewrite.loss_scaling import add_loss_scaling
from amp.rewrite.norms import fusable_norms, fuse_norms


@dataclass(frozen=True)
class Prepared:
    sites: Sites
    preparation: Preparation
    notes: tuple[str, ...]


def open_model(source: ModelSource) -> View:
    return View(flatten(load(source)))


def prepare(original: View, policy: Policy, scaling: LossScaling | None) -> Prepared:
    check_patterns(original, policy)
    view = View(freeze_defaults(original.model)) if policy.freeze_initializers else original
    upgraded, notes = with_needed_opset(view, policy)
    view = view if upgraded is view.model else View(upgraded)
    preparation = Preparation(upgraded.opset, policy.freeze_initializers, fusable_norms(view, policy), scaling)
    return _finish(view, preparation, policy.form, notes)


def prepare_again(original: View, preparation: Preparation, form: Format) -> Prepared:
    """As a saved plan has it."""
    model = freeze_defaults(original.model) if preparation.freeze_initializers else original.model
    notes = []
    if model.opset and preparation.opset > model.opset:
        notes.append(f"opset raised from {model.opset} to {preparation.opset}, as the plan has it")
        model = upgrade_opset(model, preparation.opset)
    return _finish(original if model is original.model else View(model), preparation, form, notes)


def _finish(view: View, preparation: Preparation, form: Format, notes: list[str]) -> Prepared:
    if preparation.fused_norms:
        view = View(fuse_norms(view, preparation.fused_norms))
        notes.append(
            f"spelled-out norms that became one op: {len(preparation.fused_norms)} (--no-fuse-norms keeps them)"
        )
    if scaling := preparation.loss_scaling:
        view = View(add_loss_scaling(view, scaling))
        notes.append(
            f"loss scaling added: start with loss_scale = {scaling.initial:g} and good_steps = bad_steps = 0, "
            "and feed each step's next_* outputs to the next"
        )
    if defaults := [name for name in view.defaults if view.elem(name) == FLOAT]:
        notes.append(
            f"weights that are also inputs, such as {defaults[0]!r}, keep the input's type ({len(defaults)} of them); "
            "--freeze-initializers makes them plain 16-bit weights"
        )
    return Prepared(Sites(view, form), preparation, tuple(notes))
