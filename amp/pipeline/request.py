"""What a run is asked for: its settings, and the files that they name, each read once and when first needed."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

from amp.choices import Dtype, FileLayout, Level
from amp.errors import InputError, unknown
from amp.model.formats import FORMATS
from amp.plan.planfile import SavedPlan, read_plan
from amp.policy.lists import load_lists
from amp.policy.loss_scaling import LossScaling
from amp.policy.policy import Policy
from amp.policy.targets import Target, load_target, shipped_targets
from amp.policy.weight_formats import HOLD_THEIR_WEIGHTS
from amp.prepare.prepared import PassOptions
from amp.runtime.backends import all_backends
from amp.runtime.backends.ort import Provider
from amp.runtime.providers import CPU
from amp.runtime.runner import check_provider
from amp.runtime.sessions import Runtime, find_backend
from amp.runtime.staging import Staging
from amp.settings import Precision, Settings
from amp.tune.clock import Deadline
from amp.verification.criteria import Criteria
from amp.verification.reference import Harness

_LIMITS = ("tolerance", "atol", "rtol", "metric")


class Request:
    def __init__(self, settings: Settings) -> None:
        self._given = settings
        self.progress = settings.running.progress
        self.deadline = Deadline.after(settings.converting.max_time)
        self.staging = Staging()

    @cached_property
    def settings(self) -> Settings:
        return self._given.but(**self.from_plan) if self.from_plan else self._given

    @cached_property
    def from_plan(self) -> dict[str, Any]:
        """A replay is judged as its plan was, unless it is told otherwise. One limit of the user's replaces all."""
        given = self._given
        if not (self.saved and given.converting.verify):
            return {}
        overruled = {*given.values, *(_LIMITS if any(map(given.has, _LIMITS)) else ())}
        return {name: value for name, value in self.saved.judging.items() if name not in overruled}

    @cached_property
    def saved(self) -> SavedPlan | None:
        path = self._given.converting.plan
        if path is None:
            return None
        saved = read_plan(path)
        fixed = {"dtype": saved.dtype, "level": saved.level, "bits": saved.bits, "padding": saved.preparation.padding}
        for name, recorded in fixed.items():
            if (value := self._given.values.get(name, recorded)) != recorded:
                raise InputError(f"{path}: the plan is for --{name} {recorded or 16}, not {value}")
        return saved

    @property
    def dtype(self) -> str:
        return self.settings.op_lists.dtype or (self.saved.dtype.value if self.saved else Dtype.FP16)

    @property
    def bits(self) -> int | None:
        """The fewest that a weight may get, if weights are quantised."""
        return self.saved.bits if self.saved else self.settings.converting.bits

    @property
    def level(self) -> Level:
        """With --bits, arithmetic is fp32 where the target says so, and in the Hub's q8, which any CPU runs."""
        if self.saved:
            return self.saved.level
        is_q8 = self.bits == 8 and self.settings.writing.layout is FileLayout.HUB
        in_fp32 = is_q8 or (self.bits and self.target.quantised.computes_in_fp32)
        return Level.WEIGHTS if in_fp32 and not self.settings.has("level") else self.settings.precision.level

    @property
    def variant(self) -> str:
        """What the name of the result says, such as "fp16" or "q4"."""
        return f"q{self.bits}" if self.bits else self.dtype

    @cached_property
    def target(self) -> Target:
        """A replay is verified for the plan's target, unless it is told otherwise."""
        named = self.settings.running.target
        if named is None and self.saved:
            named = self.saved.target
            if named not in shipped_targets():
                path = self.settings.converting.plan
                raise InputError(f"{path}: the plan is for the target {named!r}; pass its file to --target")
        usual = "webgpu" if self.settings.writing.layout is FileLayout.HUB else "onnx"
        target, builders = load_target(named or usual), [Provider.name, *all_backends()]
        if target.builder not in (None, *builders):
            raise unknown("builder", str(target.builder), builders, where=str(named))
        return target

    def pass_options(self, dtype: str) -> PassOptions:
        settings, fmt = self.settings, FORMATS[dtype]
        lists = load_lists(dtype, settings.op_lists)
        if not self.saved:
            policy = Policy(fmt, lists, self.target, replace(settings.precision, level=self.level), self.bits)
            barred = HOLD_THEIR_WEIGHTS if self.bits else frozenset()
            return PassOptions(policy, settings.preparing, LossScaling.of(settings.scaling), barred_ops=barred)
        policy = Policy(fmt, lists, self.target, Precision(level=self.level), self.bits)
        return PassOptions.replaying(policy, self.saved.preparation, self.saved.unfusable)

    @cached_property
    def harness(self) -> Harness:
        judging = self.settings.judging
        backend, provider = find_backend(judging.provider) if judging.provider else (Provider, CPU)
        options, custom_ops = dict(judging.provider_option), self.settings.running.custom_ops
        runtime = Runtime(self.staging, backend, provider, options, custom_ops)
        if runtime.provider != CPU:
            check_provider(replace(runtime, custom_ops=()))
        return Harness(Criteria(judging, self.bits), self.target, runtime, judging.provider is not None, self.progress)

    @property
    def wants_trace(self) -> bool:
        """The HTML report charts the error along the depth, which takes two more runs."""
        reports = self.settings.reporting.report
        return self.settings.judging.trace or any(path.suffix.lower() == ".html" for path in reports)
