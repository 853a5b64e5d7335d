"""Listening to what an application feeds to its onnxruntime sessions.

The methods are replaced on onnxruntime's classes, so sessions that already exist are heard too.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnxruntime
from onnx import helper

Feeds = dict[str, Any]
Listener = Callable[[Any, Feeds | Exception], None]
"""Called with the session and a copy of its inputs, or with the reason why they could not be copied."""

_CPU = "CPUExecutionProvider"
_Arguments = Mapping[str, Any]
_Reader = Callable[[_Arguments], Feeds]

_lock = threading.Lock()
_listeners: list[Listener] = []
_replaced = ExitStack()
_bound: WeakKeyDictionary[Any, Feeds] = WeakKeyDictionary()
"""The inputs of each IOBinding, which onnxruntime does not give back."""


class _Thread(threading.local):
    is_copying = False
    """Reading a buffer takes a session of amp's own, which must not be heard."""


_thread = _Thread()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Blocks may nest, or overlap in threads. onnxruntime is as it was once the last of them ends."""
    try:
        with _lock:
            _listeners.append(listener)
            if len(_listeners) == 1:
                _replace_methods()
        yield
    finally:
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                _replaced.close()
                _bound.clear()


def _replace_methods() -> None:
    readers: dict[str, _Reader] = {
        "run": lambda given: dict(given["input_feed"]),
        "run_async": lambda given: dict(given["input_feed"]),
        "run_with_ort_values": lambda given: dict(given["input_dict_ort_values"]),
        "run_with_ortvaluevector": _vector_feeds,
        "run_with_iobinding": _bound_feeds,
    }
    for name, reader in readers.items():
        _replace(onnxruntime.InferenceSession, name, functools.partial(_run, reader))
    for name in ("bind_cpu_input", "bind_ortvalue_input", "bind_input", "clear_binding_inputs"):
        _replace(onnxruntime.IOBinding, name, _bind)


def _replace(owner: type, name: str, hook: Callable[[Callable[[], Any], _Arguments], Any]) -> None:
    method = getattr(owner, name)
    signature = inspect.signature(method)

    @functools.wraps(method)
    def hooked(*arguments: Any, **keywords: Any) -> Any:
        call = functools.partial(method, *arguments, **keywords)
        if _thread.is_copying or not _listeners:  # the application may have kept this method beyond the block
            return call()
        return hook(call, signature.bind(*arguments, **keywords).arguments)

    if name in vars(owner):
        _replaced.callback(setattr, owner, name, method)
    else:
        _replaced.callback(delattr, owner, name)
    setattr(owner, name, hooked)


def _run(reader: _Reader, call: Callable[[], Any], given: _Arguments) -> Any:
    """The inputs are copied first, since an output may be written over them, and count only if the run succeeds."""
    copied = _attempt(lambda: {name: _copy(value) for name, value in reader(given).items()})
    result = call()
    for listener in list(_listeners):
        listener(given["self"], copied)
    return result


def _attempt(copy: Callable[[], Any]) -> Any:
    """Whatever goes wrong in copying, the application goes on."""
    _thread.is_copying = True
    try:
        return copy()
    except Exception as error:
        return error
    finally:
        _thread.is_copying = False


def _copy(value: Any) -> Any:
    if isinstance(value, Exception):
        raise value
    if hasattr(value, "is_tensor") and hasattr(value, "numpy"):  # an OrtValue
        return value.numpy().copy() if value.has_value() else None
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return [member.copy() for member in value]
    return None if value is None else np.array(value)


def _vector_feeds(given: _Arguments) -> Feeds:
    return {name: given["feeds"][index] for index, name in enumerate(given["feed_names"])}


def _bind(call: Callable[[], Any], given: _Arguments) -> Any:
    result = call()
    inputs = _bound.setdefault(given["self"], {})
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


def _bound_feeds(given: _Arguments) -> Feeds:
    providers = given["self"].get_providers()
    feeds = dict(_bound.get(given["iobinding"], {}))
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
