"""Running a model on samples that were made for the original."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

from amp.errors import AmpError, InputError
from amp.graph.types import tensor_type_of
from amp.graph.view import View
from amp.model.model import Model
from amp.policy.loss_scaling import FOUND_INF, STATE, LossScaling
from amp.policy.targets import Arithmetic
from amp.runtime.adapters import with_captured_casts_shielded, with_numpy_interface
from amp.runtime.backends.ort import Twin
from amp.runtime.noise import with_fixed_draws
from amp.runtime.sessions import RunError, Runtime, Session, open_session
from amp.runtime.staging import Staging
from amp.runtime.twin import make_twin
from amp.samples.spool import Values


def emulated(view: View, arithmetic: Arithmetic) -> Model:
    """The twin, with fixed random draws: a new model, which the caller may edit."""
    _check_rounding_is_kept()
    fixed = with_fixed_draws(view)
    return make_twin(view if fixed is view.model else View(fixed), arithmetic)


class Runner:
    def __init__(self, model: Model, session: Session, scaling: LossScaling | None) -> None:
        self.session, self._scaling = session, scaling
        self._scale = scaling.initial if scaling else 1.0
        tensors = {value.name: tensor_type_of(value.type) for value in model.proto.graph.input}
        self._dtypes = {
            n: helper.tensor_dtype_to_np_dtype(t.elem_type) for n, t in tensors.items() if t and t.elem_type
        }

    def run(self, sample: Values) -> Values:
        """With loss scaling, a step that overflows is repeated at a lower scale, as training would."""
        feeds = {name: self._as_declared(name, value) for name, value in sample.items()}
        if not self._scaling or STATE[0] in sample:
            return self.session.run(feeds)
        while True:
            state = (np.array(self._scale, np.float32), np.array(0, np.int64), np.array(0, np.int64))
            outputs = self.session.run(feeds | dict(zip(STATE, state, strict=True)))
            if not outputs[FOUND_INF] or self._scale <= 1 or self._scaling.fixed:
                return outputs
            self._scale = max(self._scale * self._scaling.backoff, 1)

    def _as_declared(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._as_declared(name, member) for member in value]
        if not isinstance(value, np.ndarray) or name not in self._dtypes:
            return value
        with np.errstate(over="ignore"):
            return value.astype(self._dtypes[name], copy=False)


@contextmanager
def open_runner(
    model: Model, runtime: Runtime, scaling: LossScaling | None = None, *, original: bool = False
) -> Iterator[Runner]:
    model = with_numpy_interface(with_captured_casts_shielded(model) if runtime.backend is Twin else model)
    with open_session(model, runtime, original=original) as session:
        yield Runner(model, session, scaling)


def check_provider(runtime: Runtime) -> None:
    """Refuse a provider that does not start, before the long work on the CPU."""
    try:
        with open_session(_probe("y = Relu(x)"), runtime):
            pass
    except RunError as error:
        raise InputError(f"--provider {runtime.provider}: {error}") from error


@cache
def _check_rounding_is_kept() -> None:
    """Every verdict rests on this behaviour of onnxruntime, so a release that lost it must not be trusted."""
    probe = _probe("a = Abs(x) b = Cast<to = 10>(a) c = Cast<to = 1>(b) y = Abs(c)")
    with open_session(probe, Runtime(Staging())) as session:
        if session.run({"x": np.array([1e5], np.float32)})["y"][0] != np.inf:
            raise AmpError("the installed onnxruntime drops explicit Casts to fp16, so nothing can be verified")


def _probe(nodes: str) -> Model:
    text = f'<ir_version: 7, opset_import: ["": 13]> g (float[1] x) => (float[1] y) {{{nodes}}}'
    return Model(onnx.parser.parse_model(text), {}, "probe")
