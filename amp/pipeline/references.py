"""The samples of a run, and the original's results on them, each made when first needed."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial

from amp.choices import Origin, Padding
from amp.graph.patterns.state import find_pairs
from amp.graph.view import View
from amp.pipeline.raw.sources import samples_of
from amp.pipeline.request import Request
from amp.quantise.splitting import split
from amp.samples.padding import check_padding
from amp.samples.samples import Samples
from amp.verification.criteria import Criteria
from amp.verification.reference import Reference


class References:
    def __init__(
        self, original: View, request: Request, padding: Padding | None = None, bits: int | None = None
    ) -> None:
        """`padding` is what a finished model states about its inputs, and `bits` the fewest that its weights have."""
        settings, model = request.settings, original.model
        stated = request.saved.preparation.padding if request.saved else settings.preparing.padding
        self._original, self._verify = original, settings.converting.verify
        self.harness = replace(request.harness, padding=padding or stated, max_time=settings.converting.max_time)
        if bits:
            self.harness = replace(self.harness, criteria=Criteria(settings.judging, bits))
        self.harness.criteria.check_names([value.name for value in original.root.graph.output])
        self.state = find_pairs(original, settings.judging.state)
        self._tunes = settings.converting.tune and not settings.converting.plan
        self._shapes = dict(settings.judging.shape)
        data, held_out = settings.running.data, settings.converting.eval_data
        read = partial(samples_of, original, harness=self.harness, for_bits=bool(request.bits))
        self._given = read(data, Origin.GIVEN) if data else None
        self._held_out = read(held_out, Origin.HELD_OUT) if held_out else None
        self.unread = [note for samples in (self._given, self._held_out) if samples for note in samples.unread]
        self._to_try, self.for_rounding = self._given, None
        if request.bits and self._given:
            parts = split(model, self._given, holds_out=not self._held_out)
            self._given, self._to_try, self.for_rounding = parts.calibration, parts.search, parts.rounding
            self._held_out = self._held_out or parts.verdict

    @property
    def caveats(self) -> tuple[str, ...]:
        if self.for_rounding and not self._held_out:
            return ("the rounding has seen the only sample, so the error on other inputs may be larger",)
        return ()

    def check_padding(self) -> None:
        for samples in filter(None, (self._given, self._held_out)):
            check_padding(self._original, samples, self.harness.padding)

    @property
    def samples(self) -> Samples | None:
        """What calibration may see. Nothing is made up for a conversion that is not verified."""
        reference = self.for_tuning  # the original runs first, as its times set the limits of all later runs
        return self._given or (reference.samples if reference else None)

    @cached_property
    def for_tuning(self) -> Reference | None:
        if not self._verify:
            return None
        if self._given or self.harness.criteria.metric:  # without data, the metric's own inputs are the samples
            return Reference(self._original, self._to_try or Samples(self._original.model), self.harness)
        return Reference.on_made_up_inputs(self._original, self._shapes, self.harness)

    @property
    def for_trials(self) -> Reference | None:
        """What a new plan is tried on. One that is not tuned learns nothing from its samples, so any will do."""
        return self.for_tuning if self._tunes else self.for_verdict

    @cached_property
    def for_fusions(self) -> Reference:
        """Fusions are checked whenever there are samples, even if the result is not verified."""
        assert self.samples is not None
        return self.for_tuning or Reference(self._original, self._to_try or self.samples, self.harness)

    @cached_property
    def for_verdict(self) -> Reference | None:
        if not (self._held_out and self._verify):
            return self.for_tuning
        return Reference(self._original, self._held_out, self.harness, beside=self.for_tuning if self._tunes else None)
