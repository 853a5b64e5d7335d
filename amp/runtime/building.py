"""Asking a runtime, in a worker, what it makes of a model. Nothing is run."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from amp.errors import one_line
from amp.graph.view import View
from amp.model import walk
from amp.runtime import on_openvino, on_tensorrt, worker
from amp.runtime.engine import Engine, Profile
from amp.runtime.limits import UNMEASURED_SECONDS
from amp.runtime.providers import CPU, OPENVINO
from amp.runtime.serving import Load
from amp.runtime.sessions import RunError, Runtime, staged
from amp.samples.spool import Values

BUILDERS = {"tensorrt": ("TensorRT-RTX", on_tensorrt.PACKAGE), "openvino": ("OpenVINO", on_openvino.PACKAGE)}
"""By the name of amp's extra: what to call the builder, and its package."""

_LARGE_MODEL_BYTES = 1 << 24
_MOST_AXES = 8  # no longer vector of integers is a shape


def is_installed(builder: str) -> bool:
    return find_spec(BUILDERS[builder][1]) is not None


def profile_of(samples: Iterable[Values]) -> Profile:
    profile = Profile({}, {})
    for sample in samples:
        for name, value in sample.items():
            if isinstance(value, np.ndarray):
                profile.shapes.setdefault(name, []).append(value.shape)
                if value.dtype.kind in "iub" and value.size <= _MOST_AXES:
                    profile.integers.setdefault(name, []).append(value.astype(np.int64))
    return profile


@dataclass(frozen=True)
class Build:
    """Gives the engine, or why there is none. With `View.once`, each model is built only once."""

    builder: str
    runtime: Runtime = field(compare=False)
    profile: Profile = field(compare=False)

    def __call__(self, view: View) -> Engine | str:
        try:
            engine: Engine = _ask(view, self.runtime, f"build_{self.builder}", self.profile)
        except RunError as error:  # the worker calls whatever crashes in it onnxruntime
            return one_line(str(error).removeprefix("onnxruntime "), 400)
        return engine


@dataclass(frozen=True)
class Optimisation:
    """Gives the ops in onnxruntime's optimised graph for the CPU, or None if the model does not load."""

    runtime: Runtime = field(compare=False)

    def __call__(self, view: View) -> Counter[str] | None:
        with tempfile.TemporaryDirectory(prefix="amp-") as folder:
            path = Path(folder) / "optimised.onnx"
            try:
                _ask(view, self.runtime, "optimise", str(path))
            except RunError:
                return None
            return Counter(map(walk.op_name, walk.nodes(onnx.load(path, load_external_data=False).graph)))


def _ask(view: View, runtime: Runtime, method: str, argument: object) -> Any:
    """A worker is used again only after a small model that went well, since a builder keeps its state and memory."""
    with ExitStack() as stack:
        content, folder, temporary = staged(view.model, stack)
        load = Load(
            content=content,
            provider=CPU,
            provider_options=dict(runtime.provider_options) if runtime.provider == OPENVINO else {},
            custom_ops=tuple(str(library.absolute()) for library in runtime.custom_ops),
            as_deployed=True,
            weights_folder=str(folder.absolute()) if folder else None,
            temporary=temporary,
        )
        asked = worker.take((method, runtime.custom_ops))
        try:
            answer = asked.ask(method, load, argument, doing="building the model", limit=UNMEASURED_SECONDS).value
        except RunError:
            asked.stop()
            raise
        if view.model.size() > _LARGE_MODEL_BYTES:
            asked.stop()
        else:
            worker.give_back(asked)
        return answer
