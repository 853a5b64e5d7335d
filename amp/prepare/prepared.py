"""The interface of a pass: a model in, a model and its record out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from amp.choices import Padding
from amp.graph.assumptions import Assumption
from amp.graph.view import View
from amp.model.model import Model
from amp.policy.loss_scaling import LossScaling
from amp.policy.policy import Policy
from amp.prepare.record import Preparation, Rewrite
from amp.settings import Preparing


@dataclass(frozen=True)
class Fused:
    kind: str
    """Such as "attention" or "norm"."""
    form: str
    count: int


@dataclass(frozen=True)
class Unfused:
    kind: str
    name: str
    reason: str


@dataclass(frozen=True)
class PassOptions:
    """What the passes are asked for."""

    policy: Policy
    preparing: Preparing
    scaling: LossScaling | None = None
    recorded: Preparation | None = None
    """In a replay, what was done the first time. A pass then chooses nothing, and does the same again."""
    refused: frozenset[Rewrite] = frozenset()
    """The rewrites that did not give the original's results."""
    barred_ops: frozenset[str] = frozenset()
    """The fused ops that an earlier attempt found the target unable to run."""
    most_rewrites: int | None = None
    """Only so many rewrites are made, the first ones, to find the one that is to blame."""
    refuted: frozenset[Assumption] = frozenset()
    """What the samples contradict, so that no form may take it for granted."""
    stream_shifts: Mapping[str, int] = field(default_factory=dict)

    def hint(self, advice: str) -> str:
        """The end of a note that names an option, unless a plan overrides the options."""
        return "" if self.recorded else f"; {advice}"


@dataclass(frozen=True)
class Prepared:
    """A model on its way through the passes, with what has been done to it."""

    view: View
    record: Preparation
    notes: tuple[str, ...] = ()
    fused: tuple[Fused, ...] = ()
    unfused: tuple[Unfused, ...] = ()
    rewrites: tuple[Rewrite, ...] = ()
    """The clean-ups and the fusions, in the order in which they were chosen."""
    faster_with: frozenset[Padding] = frozenset()
    """The values of --padding that would have opened a faster form."""

    def after(self, model: Model, record: Preparation) -> Prepared:
        return replace(self, view=self.view if model is self.view.model else View(model), record=record)

    def noting(self, *notes: str) -> Prepared:
        return replace(self, notes=(*self.notes, *notes))


Pass = Callable[[Prepared, PassOptions], Prepared]
"""It never edits the model that it is given, and what it returns computes the same in fp32."""
