"""What a run is asked for: its settings, and the files that they name, each read once and when first needed."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from amp.choices import Dtype
from amp.errors import InputError
from amp.model.formats import FORMATS
from amp.plan.planfile import SavedPlan, read_plan
from amp.policy.lists import load_lists
from amp.policy.loss_scaling import LossScaling
from amp.policy.policy import Policy
from amp.policy.targets import Target, load_target, shipped_targets
from amp.prepare.draft import Brief
from amp.runtime.providers import CPU, find_provider
from amp.runtime.runner import check_provider
from amp.runtime.sessions import Runtime
from amp.settings import Settings
from amp.tune.clock import Clock
from amp.verification.criteria import Criteria
from amp.verification.reference import Bench


class Request:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.progress = settings.running.progress

    @cached_property
    def saved(self) -> SavedPlan | None:
        path = self.settings.converting.plan
        if path is None:
            return None
        saved = read_plan(path)
        for name, _, value in self.settings.given:
            recorded = {"dtype": saved.plan.dtype, "level": saved.plan.level}.get(name, value)
            if recorded is not value and recorded != value:
                raise InputError(f"{path}: the plan is for --{name} {recorded}, not {value}")
        return saved

    @property
    def dtype(self) -> str:
        return self.settings.op_lists.dtype or (self.saved.plan.dtype if self.saved else Dtype.FP16)

    @cached_property
    def target(self) -> Target:
        """A replay is verified for the plan's target, unless it is told otherwise."""
        named = self.settings.running.target
        if named is None and self.saved:
            named = self.saved.plan.target
            if named not in shipped_targets():
                path = self.settings.converting.plan
                raise InputError(f"{path}: the plan is for the target {named!r}; pass its file to --target")
        return load_target(named or "onnx")

    def brief(self, dtype: str) -> Brief:
        settings, plan = self.settings, self.saved.plan if self.saved else None
        precision = replace(settings.precision, level=plan.level) if plan else settings.precision
        policy = Policy(FORMATS[dtype], load_lists(dtype, settings.op_lists), self.target, precision)
        if plan:
            return Brief(policy, settings.preparing, recorded=plan.preparation)
        return Brief(policy, settings.preparing, scaling=LossScaling.of(settings.scaling))

    @cached_property
    def bench(self) -> Bench:
        judging = self.settings.judging
        runtime = Runtime(
            provider=find_provider(judging.provider) if judging.provider else CPU,
            provider_options=dict(judging.provider_option),
            custom_ops=self.settings.running.custom_ops,
        )
        if runtime.provider != CPU:
            check_provider(replace(runtime, custom_ops=()))
        return Bench(Criteria(judging), self.target, runtime, judging.provider is not None, self.progress)

    @cached_property
    def clock(self) -> Clock:
        return Clock(self.settings.converting.max_time)

    @property
    def wants_trace(self) -> bool:
        """The HTML report charts the error along the depth, which takes two more runs."""
        reports = self.settings.reporting.report
        return self.settings.judging.trace or any(path.suffix.lower() == ".html" for path in reports)
