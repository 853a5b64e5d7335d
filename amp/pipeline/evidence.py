"""The samples of a run, and the original's results on them, each made when first needed."""

from __future__ import annotations

from functools import cached_property

from amp.errors import InputError
from amp.graph.view import View
from amp.pipeline.options import Options, input_shapes, make_bench
from amp.samples.samples import Samples, load_samples
from amp.verification.reference import Reference

_NEED_VERIFYING = ("eval_data", "strict", "provider", "metric")


class Evidence:
    def __init__(self, original: View, options: Options) -> None:
        self._original, self._verify = original, options.get("verify", True)
        for key in _NEED_VERIFYING if not self._verify else ():
            if options.get(key, False) is not False:
                raise InputError(f"--{key.replace('_', '-')} needs verification; drop --no-verify")
        self.bench = make_bench(options)
        self.bench.criteria.check_names([value.name for value in original.root.graph.output])
        self._shapes = input_shapes(options)
        model = original.model
        self._given = load_samples(model, options["data"]) if "data" in options else None
        self._held_out = load_samples(model, options["eval_data"], "held out") if "eval_data" in options else None

    @property
    def samples(self) -> Samples | None:
        """What calibration may see. Nothing is made up for a conversion that is not verified."""
        return self.for_tuning.samples if self.for_tuning else self._given

    @cached_property
    def for_tuning(self) -> Reference | None:
        if not self._verify:
            return None
        if self._given or self.bench.criteria.metric:  # without data, the metric's own inputs are the samples
            return Reference(self._original, self._given or Samples(self._original.model), self.bench)
        return Reference.on_made_up_inputs(self._original, self._shapes, self.bench)

    @cached_property
    def for_verdict(self) -> Reference | None:
        return Reference(self._original, self._held_out, self.bench) if self._held_out else self.for_tuning
