"""Running an application with each 16-bit model replaced by its twin."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import ModelProto
from onnxruntime import InferenceSession, IOBinding, OrtValue, SessionOptions

from amp.errors import InputError
from amp.files import PathLike
from amp.model.load import ModelSource, parse
from amp.policy.targets import Target, load_target
from amp.prepare.inlining import open_model
from amp.rewrite.stamp import stated_target
from amp.runtime.given_weights import GivenWeights, gives_weights
from amp.runtime.providers import CPU
from amp.runtime.staging import Staging
from amp.runtime.stand_in import low_formats_in, stand_in
from amp.samples.hooks import WAYS_TO_RUN
from amp.samples.patching import Arguments, patched, unhooked

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_KEPT_OPTIONS = ("intra_op_num_threads", "inter_op_num_threads", "log_severity_level", "logid")
_WAYS_TO_GIVE: dict[str, Callable[..., None]] = {
    "add_initializer": lambda self, name, value: None,
    "add_external_initializers": lambda self, names, values: None,
    "add_external_initializers_from_files_in_memory": lambda self, names, buffers, lengths: None,
}
_Call = Callable[[], Any]


@contextmanager
def emulating(target: PathLike | None, tell: Callable[[str], None]) -> Iterator[None]:
    """`tell` gets a line for each model that is emulated, and a warning or an error for each that is not."""
    emulator = _Emulator(None if target is None else load_target(target), tell)
    patches = [
        patched(InferenceSession, "__init__", emulator.create),
        patched(InferenceSession, "set_providers", emulator.set_providers),
        patched(SessionOptions, "register_custom_ops_library", emulator.register, like=lambda self, library: None),
        patched(SessionOptions, "__init__", emulator.give, like=lambda self: None),
        *(
            patched(SessionOptions, name, emulator.give, like)
            for name, like in _WAYS_TO_GIVE.items()
            if hasattr(SessionOptions, name)
        ),
        *(patched(InferenceSession, name, emulator.run) for name in WAYS_TO_RUN),
    ]
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        patches += [patched(IOBinding, name, _in_host_memory) for name in ("bind_input", "bind_output")]
        patches += [patched(OrtValue, f"ortvalue_from_{what}", _in_host_memory) for what in ("numpy", "shape_and_type")]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


_until_exit: list[ExitStack] = []
_twins: WeakSet[Any] = WeakSet()
"""The sessions that run a twin. They go on doing so after their block."""


class _Emulator:
    """Its public methods are hooks on onnxruntime's."""

    def __init__(self, target: Target | None, tell: Callable[[str], None]) -> None:
        self._target, self._tell = target, tell
        self._seen: WeakSet[Any] = WeakSet()
        self._libraries: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()
        """The custom ops of each SessionOptions, which onnxruntime does not give back."""
        self._weights: WeakKeyDictionary[Any, GivenWeights] = WeakKeyDictionary()
        """Of each SessionOptions that was made inside the block."""

    def create(self, call: _Call, given: Arguments) -> None:
        session, source = given["self"], given["path_or_bytes"]
        self._seen.add(session)
        formats = _formats_of(source)
        try:
            if formats:
                self._create_twin(session, source, given.get("sess_options"), formats)
                return
            call()
            if formats is None:
                raise InputError("amp reads only ONNX files, so it cannot tell whether this one has 16 bits")
        except InputError as error:  # the application may catch it and go on, so amp says it too
            problem = f"{_label(source)} cannot be emulated: {str(error).removeprefix(f'{_label(source)}: ')}"
            self._tell(f"error: {problem}")
            raise InputError(problem) from error

    def _create_twin(self, session: Any, source: Any, options: Any, formats: list[str]) -> None:
        view = open_model(self._with_its_weights(source, options))
        target = self._target or load_target(stated_target(view.model))
        twin = stand_in(view, target.arithmetic)
        # The weights' temporary file can go at once, as onnxruntime has mapped it into memory.
        with ExitStack() as stack, unhooked():
            staging = stack.enter_context(Staging())
            content, weights_folder = staging.stage(twin)
            if sys.platform == "win32":  # a mapped file cannot be removed there, so it goes when this process has ended
                _until_exit.append(stack.pop_all())
            InferenceSession.__init__(session, content, self._options_for_twin(options, weights_folder), [CPU])
        # Libraries read these to find a model's other files, and `amp.record` to name it.
        is_path = not isinstance(source, bytes)
        session._model_path, session._model_bytes = (os.fspath(source), None) if is_path else (None, source)
        session._sess_options = options or SessionOptions()
        _twins.add(session)
        self._tell(f"emulated {_label(source)} in {' and '.join(formats)}, for the target {target.name}")

    def _with_its_weights(self, source: Any, options: Any) -> ModelSource:
        weights = GivenWeights() if options is None else self._weights.get(options)
        if weights is None:
            with unhooked():
                if gives_weights(options, _parsed(source)):
                    raise InputError("its SessionOptions got weights before the block; make them inside it")
        if not (weights or isinstance(source, bytes)):
            return Path(source)
        # For bytes, onnxruntime looks for external data where the options say, or else in the current folder.
        proto, folder = _parsed(source), "." if isinstance(source, bytes) else str(Path(source).parent)
        if options is not None and isinstance(source, bytes):
            with suppress(RuntimeError):  # it is not set
                folder = options.get_session_config_entry(_WEIGHTS_FOLDER)
        if weights:
            weights.put_into(proto)
        onnx.load_external_data_for_model(proto, folder)
        return proto

    def give(self, call: _Call, given: Arguments) -> None:
        call()
        if len(given) == 1:  # the options are being made
            self._weights[given["self"]] = GivenWeights()
        weights = self._weights.get(given["self"], GivenWeights())
        if "value" in given:
            weights.values[given["name"]] = given["value"]
        weights.values.update(zip(given.get("names", ()), given.get("values", ()), strict=False))
        weights.files.update(zip(given.get("names", ()), given.get("buffers", ()), strict=False))

    def set_providers(self, call: _Call, given: Arguments) -> None:
        if given["self"] not in _twins:  # onnxruntime would load the file itself
            call()

    def register(self, call: _Call, given: Arguments) -> None:
        call()
        self._libraries.setdefault(given["self"], []).append(given["library"])

    def run(self, call: _Call, given: Arguments) -> Any:
        session = given["self"]
        if session not in self._seen and session not in _twins:
            self._seen.add(session)
            source = getattr(session, "_model_path", None) or getattr(session, "_model_bytes", None)
            if source and _formats_of(source):
                self._tell(f"warning: {_label(source)} was not emulated: its session was made before the block")
        return call()

    def _options_for_twin(self, theirs: Any, weights_folder: Path | None) -> Any:
        """New ones, since the application may give its own to other sessions too."""
        options = SessionOptions()
        options.log_severity_level = 3
        if theirs is not None:
            for name in _KEPT_OPTIONS:
                setattr(options, name, getattr(theirs, name))
            for library in self._libraries.get(theirs, ()):
                options.register_custom_ops_library(library)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # it drops roundings
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # widens each weight only when it is read
        options.enable_mem_reuse = False  # buffers are shared by the names of axes, which may lie
        # Prepacked, a MatMulNBits of accuracy level 4 misreads scales that a Cast has widened.
        options.add_session_config_entry("session.disable_prepacking", "1")
        if weights_folder:
            options.add_session_config_entry(_WEIGHTS_FOLDER, str(weights_folder.absolute()))
        return options


def _in_host_memory(call: _Call, given: Arguments) -> Any:
    """Where there is no CUDA, what a script would put on its GPU stays with the twin, on the CPU."""
    if given.get("device_type") == "cuda":
        given |= {"device_type": "cpu", "device_id": 0}
        if "numpy_obj" in given:  # a GPU gets a copy
            given["numpy_obj"] = np.array(given["numpy_obj"])
    return call()


def _formats_of(source: Any) -> list[str] | None:
    """None if it cannot be read, in which case onnxruntime has the last word."""
    try:
        return low_formats_in(_parsed(source))
    except (InputError, DecodeError, TypeError):
        return None


def _parsed(source: Any) -> ModelProto:
    return ModelProto.FromString(source) if isinstance(source, bytes) else parse(Path(source))


def _label(source: Any) -> str:
    return f"a model of {len(source):,} bytes" if isinstance(source, bytes) else os.fspath(source)
