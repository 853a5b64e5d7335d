"""The interface of a pass: a model in, a model and its record out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from amp.graph.assumptions import Assumption
from amp.graph.nodes import Node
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
    """In a replay, what was done the first time."""
    claimed: frozenset[str] = frozenset()
    """In a replay, the values whose nodes the user gave a precision, with an option, a list or an edit."""
    refused: frozenset[Rewrite] = frozenset()
    """The rewrites that did not give the original's results."""
    barred_ops: frozenset[str] = frozenset()
    """The fused ops that an earlier attempt found the target unable to run."""
    fp32_ops: frozenset[str] = frozenset()
    """The ops that an earlier attempt raised the opset for, and then left in fp32."""
    most_rewrites: int | None = None
    """Only so many rewrites are made, the first ones, to find the one that is to blame."""
    refuted: frozenset[Assumption] = frozenset()
    """What the samples contradict, so that no lowering may take it for granted."""
    stream_shifts: Mapping[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """Why earlier attempts were given up."""

    @classmethod
    def replaying(cls, policy: Policy, recorded: Preparation, edited: Iterable[str] = ()) -> PassOptions:
        """What the user chose and what the samples ruled out still hold. The fusions are chosen anew."""
        preparing = Preparing(
            fuse=recorded.clean_up,
            padding=recorded.padding,
            fuse_norms=recorded.fuse_norms,
            freeze_initializers=recorded.freeze_initializers,
        )
        return cls(
            policy,
            preparing,
            recorded.loss_scaling,
            recorded,
            claimed=recorded.claimed.union(edited),
            refused=recorded.refused,
            barred_ops=recorded.barred_ops,
            refuted=recorded.refuted,
            stream_shifts=recorded.stream_shifts,
        )

    def noting(self, *notes: str) -> PassOptions:
        return replace(self, notes=(*self.notes, *notes))

    def users_claim(self, nodes: Iterable[Node]) -> str:
        """What the user says of a node, which could not take effect if the node were gone."""
        for node in nodes:
            if not self.claimed.isdisjoint(node.outputs):
                return f"the plan fixes the precision of {node.label!r}"
            if self.policy.keeps(node) or self.policy.forces(node):
                return f"--keep-fp32 or --force-low names {node.label!r}"
            entry = self.policy.lists.find(node.op, node.proto)
            if entry and entry.by_user and entry.kind == "deny":
                return f"{node.op} is on your deny list"
        return ""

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
    opset_is_for: frozenset[str] = frozenset()
    """The ops that take the 16-bit format only at this opset, for which it was raised."""

    def after(self, model: Model, record: Preparation) -> Prepared:
        return replace(self, view=self.view if model is self.view.model else View(model), record=record)

    def noting(self, *notes: str) -> Prepared:
        return replace(self, notes=(*self.notes, *notes))


Pass = Callable[[Prepared, PassOptions], Prepared]
"""It never edits the model that it is given, and what it returns computes the same in fp32."""
