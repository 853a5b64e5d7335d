"""The program that runs in the worker process: it holds one session at a time, and answers requests.

Every run of amp waits for it to start, so it imports nothing that needs onnx.
"""

from __future__ import annotations

import os
import pickle
import shutil
import sys
import threading
import time
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple, NoReturn

from amp.runtime import on_openvino, on_tensorrt
from amp.runtime.engine import Engine, Profile
from amp.runtime.providers import CPU, OPENVINO, NotStarted, create_session

_PARENT_CHECK_SECONDS = 0.5


@dataclass(frozen=True)
class Load:
    """All that it takes to open a session."""

    content: bytes
    provider: str
    provider_options: dict[str, str]
    custom_ops: tuple[str, ...]
    as_deployed: bool
    weights_folder: str | None
    temporary: bool
    """Whether that folder was made for this session."""
    extended: bool = False
    """With `as_deployed`: stop the optimiser at ORT_ENABLE_EXTENDED, as many applications do."""


class Reply(NamedTuple):
    value: Any
    error: str | None
    seconds: float
    reason_in_log: bool = False


def send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, protocol=5)  # which passes arrays on without a copy
    pipe.flush()


class Server:
    """A request is the name of one of these methods, with its arguments."""

    def __init__(self) -> None:
        self._session: Any = None
        self._outputs: list[str] = []
        self.temporary_folder: str | None = None

    def start(self) -> None:
        import onnxruntime  # noqa: F401

    def load(self, load: Load) -> None:
        self.temporary_folder = load.weights_folder if load.temporary else None
        if load.provider == OPENVINO:
            self._session = on_openvino.Compiled(load.content, load.weights_folder, load.provider_options)
            return
        self._session = create_session(load.content, _options(load), load.provider, load.provider_options)
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        if isinstance(self._session, on_openvino.Compiled):
            return self._session.run(feeds)
        return dict(zip(self._outputs, self._session.run(None, feeds), strict=True))

    def cpu_nodes(self) -> tuple[str, ...]:
        if isinstance(self._session, on_openvino.Compiled):
            return ()
        groups = (group for group in self._session.get_provider_graph_assignment_info() if group.ep_name == CPU)
        return tuple(f"{node.name} ({node.op_type})".strip() for group in groups for node in group.get_nodes())

    def hides_rounding(self) -> bool:
        """Whether OpenVINO computes in fp32 what another processor would compute in 16 bits."""
        if not isinstance(self._session, on_openvino.Compiled):
            return False
        engine = self._session.engine()
        return not engine.is_native or engine.fp32_products == engine.products

    def build_tensorrt(self, load: Load, profile: Profile) -> Engine:
        self.temporary_folder = load.weights_folder if load.temporary else None
        return on_tensorrt.build(load.content, load.weights_folder, profile)

    def build_openvino(self, load: Load, profile: Profile) -> Engine:
        self.temporary_folder = load.weights_folder if load.temporary else None
        return on_openvino.Compiled(load.content, load.weights_folder, load.provider_options).engine()

    def optimise(self, load: Load, path: str) -> None:
        """Write the graph with onnxruntime's fusions, but without its changes of layout."""

        self.temporary_folder = load.weights_folder if load.temporary else None
        options = _options(replace(load, extended=True))
        options.optimized_model_filepath = path
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        create_session(load.content, options, CPU, {})

    def close(self) -> None:
        self._session = self.temporary_folder = None


def _options(load: Load) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if load.as_deployed:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, amp needs the cores
        # It changes no result, and holds a second copy of the activations. Other providers are timed, so they keep it.
        options.enable_mem_pattern = load.provider != CPU
        if load.extended:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    else:
        # The optimiser would fuse the roundings away.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # File order: the default order puts observers last, and so keeps every activation alive.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        # Buffers are shared by the names of axes, which may lie, and a probe gives those axes different sizes.
        options.enable_mem_reuse = False
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if load.weights_folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", load.weights_folder)
    for library in load.custom_ops:
        try:
            options.register_custom_ops_library(library)
        except Exception as error:
            raise RuntimeError(f"--custom-ops {library}: {error}") from error
    return options


def serve() -> NoReturn:
    # Native libraries print, and that must not land among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is an ordinary event, and leaves no core file
    server = Server()
    threading.Thread(target=_leave_with_parent, args=(os.getppid(), server), daemon=True).start()
    try:
        while True:
            send(_answer(server, *pickle.load(sys.stdin.buffer)), replies)
    except (EOFError, OSError, pickle.UnpicklingError):
        _leave(server)


def _answer(server: Server, method: str, *arguments: Any) -> Reply:
    start = time.perf_counter()
    try:
        value = getattr(server, method)(*arguments)
    except Exception as error:  # onnxruntime's errors share no base class of their own
        return Reply(None, str(error) or type(error).__name__, 0, reason_in_log=isinstance(error, NotStarted))
    return Reply(value, None, time.perf_counter() - start)


def _leave_with_parent(parent: int, server: Server) -> None:
    """A run that never ends would never notice that the pipe has closed."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    _leave(server)


def _leave(server: Server) -> NoReturn:
    """The parent was killed, and could not clean up."""
    if server.temporary_folder:
        shutil.rmtree(server.temporary_folder, ignore_errors=True)
    os._exit(0)
