"""Worker processes, so that a crash or a hang in onnxruntime ends a session and not amp.

A worker is a plain subprocess: `multiprocessing` would import the user's script again, and cannot start from
every notebook. Each open session has one to itself. Starting takes a third of a second, so a worker whose session
has closed waits a little for the next.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from amp.errors import AmpError, InputError, one_line
from amp.files import absolute, no_temporary_space
from amp.runtime.serving import Reply, send

_IDLE_SECONDS = 20.0
_MOST_IDLE = 3
_TICK_SECONDS = 0.2
_EXIT_SECONDS = 5.0
# Ctrl-C is for amp to act on, and must not look like a crash. Each system heeds one of the two.
OWN_PROCESS_GROUP: dict[str, Any] = {
    "process_group": 0,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}
_READY = "amp's worker is ready"
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from amp.runtime.serving import serve; print({_READY!r}); serve()"
# numpy computes nothing there, what is printed must be in the log by the time of the reply, and models are private.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "ORT_DISABLE_TELEMETRY": "1"}
_ENVIRONMENT["AMP_SCRIPT"] = ""  # `amp record` and `amp emulate` are not for amp's own runs
# As it was when amp found its own dependencies: the user's folders may come to stand before them later.
_IMPORT_PATH = [str(path) for entry in sys.path if (path := absolute(Path(entry))).is_absolute()]
# Status codes, the colours and heads of log lines, and places in onnxruntime's own source with their C++ signatures
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|\x1b\[[\d;]*m|[\d-]+ [\d:.]+ \[\w:onnxruntime:[^]]*\] "
    r"|Non-zero status code returned while running (?=\w+ node)|Name:'' |Status Message: "
    r"|\S+\.(?:cc|h|cpp):\d+ (?:[^()]*::[^()]*\(.*?\)(?: const)? (?:\[with .*?\] )?)?"
)


class RunError(InputError):
    """onnxruntime did not load or run a model."""


class Crashed(RunError):
    """The worker died, or the system killed it."""


class Hung(RunError):
    """The worker passed its time limit, and was stopped."""


class Worker:
    def __init__(self, purpose: Hashable) -> None:
        self.purpose = purpose
        try:
            self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise no_temporary_space(error) from error
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *_IMPORT_PATH],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | _ENVIRONMENT | {"AMP_PARENT": str(os.getpid())},
                **OWN_PROCESS_GROUP,
            )
        except OSError as error:
            self._log.close()
            raise AmpError(f"cannot start {sys.executable} to run onnxruntime: {error.strerror}") from error
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._started = self._timed_out = False
        self._seconds_left = math.inf
        self._clock = threading.Lock()
        _all.add(self)
        threading.Thread(target=self._watch, name="amp-watchdog", daemon=True).start()

    @property
    def alive(self) -> bool:
        return not self._timed_out and self._process.poll() is None

    def ask(self, method: str, *arguments: Any, doing: str, limit: float) -> Reply:
        """Call a method of the `Server`. `doing` names the stage in an error, as in "running the model"."""
        if not self._started:
            self._await_start()
        printed_before = 0 if method == "start" else self._log.seek(0, os.SEEK_END)
        self.allow(limit)
        try:
            send((method, *arguments), self._requests)
            reply: Reply = pickle.load(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._cause_of_death(doing, limit, printed_before) from None
        except BaseException:  # such as Ctrl-C: the reply would be taken for that of the next request
            self.stop()
            raise
        self.allow(math.inf)
        if reply.error is not None:
            first_words = self._printed_since(printed_before)[:1] if reply.reason_in_log else []
            raise RunError(one_line(_NOISE.sub("", ": ".join([reply.error, *first_words]))))
        return reply

    def allow(self, seconds: float) -> None:
        """Kill the worker after this long, unless it is allowed more before then."""
        with self._clock:
            self._seconds_left = seconds

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self.close_files()

    def close_files(self) -> None:
        _all.discard(self)
        # Beneath the buffers, which would flush, or wait for a thread that a fork left behind.
        for pipe in (self._requests, self._replies):
            pipe.raw.close()  # type: ignore[attr-defined]
        self._log.close()

    def _await_start(self) -> None:
        """A broken installation is no finding about a model, so it is no RunError."""
        self._started = True
        try:
            for line in self._replies:  # whatever a sitecustomize or a .pth file has printed comes first
                if _READY.encode() in line:
                    break
            self.ask("start", doing="starting", limit=math.inf)
        except RunError as error:
            self.stop()
            raise AmpError(f"onnxruntime does not start in {sys.executable}: {error}") from error
        except BaseException:
            self.stop()
            raise

    def _watch(self) -> None:
        """Counts ticks and reads no clock, so that time in which amp was suspended does not count."""
        while self._process.poll() is None:
            time.sleep(_TICK_SECONDS)
            with self._clock:
                self._seconds_left -= _TICK_SECONDS
                if self._seconds_left < 0:
                    self._timed_out = True
                    self._process.kill()

    def _printed_since(self, position: int) -> list[str]:
        self._log.seek(position)
        return self._log.read().decode(errors="replace").strip().splitlines()

    def _cause_of_death(self, doing: str, limit: float, printed_before: int) -> RunError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        printed = self._printed_since(printed_before)
        self.stop()
        code = self._process.returncode
        if self._timed_out:
            return Hung(f"onnxruntime was still {doing} after {limit:.0f} s, and was stopped")
        ending = signal.Signals(-code).name if -code in list(signal.Signals) else f"exit code {code}"
        if ending == "SIGKILL":
            return Crashed(f"onnxruntime was killed while {doing}, most likely for lack of memory")
        last_words = f": {one_line(printed[-1], 200)}" if printed else ""
        return Crashed(f"onnxruntime crashed with {ending} while {doing}{last_words}")


_all: set[Worker] = set()
_idle: list[Worker] = []
_idle_lock = threading.Lock()


def take(purpose: Hashable) -> Worker:
    """A worker for the caller alone. One that has waited will do, if it served the same purpose."""
    with _idle_lock:
        for worker in [worker for worker in reversed(_idle) if worker.purpose == purpose]:
            _idle.remove(worker)
            worker.allow(math.inf)
            if worker.alive:
                return worker
            worker.stop()
    return Worker(purpose)


def give_back(worker: Worker) -> None:
    worker.allow(_IDLE_SECONDS)
    with _idle_lock:
        _idle.append(worker)
        if len(_idle) > _MOST_IDLE:
            _idle.pop(0).stop()


@atexit.register
def stop_all() -> None:
    for worker in list(_all):
        worker.stop()


def _disown_all() -> None:
    """After a fork, the workers are the parent's."""
    global _idle_lock
    _idle_lock = threading.Lock()
    _idle.clear()
    for worker in list(_all):
        worker.close_files()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_all)
