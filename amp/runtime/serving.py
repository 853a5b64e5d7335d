"""The program that runs in the worker process: it holds one session at a time, and answers requests.

Every run of amp waits for it to start, so it imports nothing that needs onnx.
"""

from __future__ import annotations

import os
import pickle
import sys
import threading
import time
from typing import IO, Any, NamedTuple, NoReturn

from amp.runtime.backends.base import Backend, Description, Load
from amp.runtime.providers import NotStarted

_PARENT_CHECK_SECONDS = 0.5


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

    _loaded: Backend

    def start(self) -> None:
        import onnxruntime  # noqa: F401

    def load(self, backend: type[Backend], load: Load) -> None:
        self._loaded = backend(load)

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        return self._loaded.run(feeds)

    def describe(self) -> Description:
        return self._loaded.describe()

    def close(self) -> None:
        vars(self).clear()


def serve() -> NoReturn:
    # Native libraries print, and that must not land among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is an ordinary event, and leaves no core file
    server = Server()
    threading.Thread(target=_leave_with_parent, args=(os.getppid(),), daemon=True).start()
    try:
        while True:
            send(_answer(server, *pickle.load(sys.stdin.buffer)), replies)
    except (EOFError, OSError, pickle.UnpicklingError):
        os._exit(0)


def _answer(server: Server, method: str, *arguments: Any) -> Reply:
    start = time.perf_counter()
    try:
        value = getattr(server, method)(*arguments)
    except Exception as error:  # onnxruntime's errors share no base class of their own
        return Reply(None, str(error) or type(error).__name__, 0, reason_in_log=isinstance(error, NotStarted))
    return Reply(value, None, time.perf_counter() - start)


def _leave_with_parent(parent: int) -> None:
    """A run that never ends would never notice that the pipe has closed."""
    if sys.platform == "win32":  # there, a process keeps the id of its parent for good
        import _winapi

        amp = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, int(os.environ["AMP_PARENT"]))
        _winapi.WaitForSingleObject(amp, _winapi.INFINITE)
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(0)
