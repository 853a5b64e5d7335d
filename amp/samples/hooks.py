"""Copying what an application feeds to its onnxruntime sessions, whichever way it runs them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnxruntime
from onnx import helper

from amp.samples.patching import Arguments, patched, unhooked

Feeds = dict[str, Any]
Listener = Callable[[Any, Feeds | Exception], None]
"""Called with the session and a copy of its inputs, or with the reason why they could not be copied."""

_CPU = "CPUExecutionProvider"
_Reader = Callable[[Arguments], Feeds]
_Bound = WeakKeyDictionary[Any, Feeds]
"""The inputs of each IOBinding, which onnxruntime does not give back."""

WAYS_TO_RUN = ("run", "run_async", "run_with_ort_values", "run_with_ortvaluevector", "run_with_iobinding")


@contextmanager
def hearing_feeds(listener: Listener) -> Iterator[None]:
    """Sessions that already exist are heard too."""
    bound: _Bound = WeakKeyDictionary()
    readers: dict[str, _Reader] = {
        "run": lambda given: dict(given["input_feed"]),
        "run_async": lambda given: dict(given["input_feed"]),
        "run_with_ort_values": lambda given: dict(given["input_dict_ort_values"]),
        "run_with_ortvaluevector": _vector_feeds,
        "run_with_iobinding": functools.partial(_bound_feeds, bound),
    }
    with ExitStack() as patches:
        for name in WAYS_TO_RUN:
            hook = functools.partial(_run, readers[name], listener)
            patches.enter_context(patched(onnxruntime.InferenceSession, name, hook))
        for name in ("bind_cpu_input", "bind_ortvalue_input", "bind_input", "clear_binding_inputs"):
            patches.enter_context(patched(onnxruntime.IOBinding, name, functools.partial(_bind, bound)))
        yield


def _run(reader: _Reader, listener: Listener, call: Callable[[], Any], given: Arguments) -> Any:
    """The inputs are copied first, since an output may be written over them, and count only if the run succeeds."""
    copied = _attempt(lambda: {name: _copy(value) for name, value in reader(given).items()})
    result = call()
    listener(given["self"], copied)
    return result


def _attempt(copy: Callable[[], Any]) -> Any:
    """Whatever goes wrong in copying, the application goes on."""
    try:
        with unhooked():  # reading a buffer takes a session of amp's own
            return copy()
    except Exception as error:
        return error


def _copy(value: Any) -> Any:
    if isinstance(value, Exception):
        raise value
    if hasattr(value, "is_tensor") and hasattr(value, "numpy"):  # an OrtValue
        return value.numpy().copy() if value.has_value() else None
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return [member.copy() for member in value]
    return None if value is None else np.array(value)


def _vector_feeds(given: Arguments) -> Feeds:
    return {name: given["feeds"][index] for index, name in enumerate(given["feed_names"])}


def _bind(bound: _Bound, call: Callable[[], Any], given: Arguments) -> Any:
    result = call()
    inputs = bound.setdefault(given["self"], {})
    if "name" not in given:
        inputs.clear()
    elif "buffer_ptr" in given:
        buffer = _Buffer(*(given[key] for key in ("device_type", "device_id", "element_type", "shape", "buffer_ptr")))
        if buffer.device == "cpu":
            buffer.when_bound = _attempt(lambda: buffer.read([_CPU]))
        inputs[given["name"]] = buffer
    else:
        inputs[given["name"]] = given["ortvalue"] if "ortvalue" in given else given["arr_on_cpu"]
    return result


def _bound_feeds(bound: _Bound, given: Arguments) -> Feeds:
    providers = given["self"].get_providers()
    feeds = dict(bound.get(given["iobinding"], {}))
    for name, value in feeds.items():
        if isinstance(value, _Buffer):
            # A session on a GPU takes its copy of the CPU's memory on binding, and that may be freed by now.
            was_copied = value.device == "cpu" and providers[0] != _CPU
            feeds[name] = value.when_bound if was_copied else value.read(providers)
    return feeds


@dataclass
class _Buffer:
    """An input that was bound by its address."""

    device: str
    device_id: int
    element_type: Any
    shape: Any
    address: int
    when_bound: Any = None

    def read(self, providers: list[str]) -> Any:
        """Only onnxruntime can read a device's memory, so the buffer is passed through an Identity."""
        elem = self.element_type
        if not isinstance(elem, int):
            elem = helper.np_dtype_to_tensor_dtype(np.dtype(elem))
        if 0 in self.shape:
            return np.empty(tuple(self.shape), helper.tensor_dtype_to_np_dtype(elem))
        usable = [_CPU] if self.device == "cpu" else [name for name in providers if "Tensorrt" not in name]
        session = _identity(elem, usable[0], self.device_id)
        binding = session.io_binding()
        binding.bind_input("x", self.device, self.device_id, self.element_type, self.shape, self.address)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]


@functools.cache
def _identity(elem: int, provider: str, device_id: int) -> Any:
    values = [[helper.make_tensor_value_info(name, elem, None)] for name in ("x", "y")]
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "identity", values[0], values[1])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 16)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    chosen = provider if provider == _CPU else (provider, {"device_id": device_id})
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[chosen])
