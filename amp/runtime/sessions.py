"""A model that is loaded in a worker process, on any backend."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from amp.errors import InputError
from amp.model.model import Model
from amp.runtime import worker
from amp.runtime.backends import all_backends
from amp.runtime.backends.base import Backend, Description, Load, Profile
from amp.runtime.backends.ort import Provider, Twin
from amp.runtime.limits import Pace, run_allowance
from amp.runtime.providers import CPU, find_provider
from amp.runtime.staging import Staging
from amp.runtime.worker import Crashed, Hung, RunError
from amp.samples.spool import Values

__all__ = ["CPU", "RunError", "Runtime", "Session", "open_session", "start_worker"]

_Answer = TypeVar("_Answer")
_FRESH_WORKER_AFTER_BYTES = 1 << 28  # only its exit makes a process give back all that a large model took
_SHORT_REQUEST_SECONDS = 60.0


@dataclass(frozen=True)
class Runtime:
    """A backend, with its options."""

    staging: Staging = field(compare=False)
    backend: type[Backend] = Twin
    provider: str = CPU
    """One of onnxruntime's, or the title of another backend."""
    provider_options: Mapping[str, str] = field(default_factory=dict)
    custom_ops: tuple[Path, ...] = ()
    pace: Pace = field(default_factory=Pace, compare=False)
    """Sessions of the original fill it in, and all others take their time limits from it."""
    extended: bool = False
    """Whether the optimiser of a deployed model stops at ORT_ENABLE_EXTENDED."""


def find_backend(provider: str) -> tuple[type[Backend], str]:
    """For the value of --provider: the backend, and its full name. onnxruntime's own providers come first."""
    try:
        return Provider, find_provider(provider)
    except InputError:
        backend = all_backends().get(provider.lower())
        if backend is None or not backend.runs:
            raise
    if not backend.is_installed():
        needs = f"the package {backend.package}, which amp's extra {backend.name!r} installs"
        raise InputError(f"--provider {backend.name} needs {needs}")
    return backend, backend.title


class Session:
    """After a crash or a hang, the next run loads the model again in a new worker."""

    def __init__(self, model: Model, load: Load, runtime: Runtime, *, original: bool) -> None:
        self._load, self._runtime, self._original = load, runtime, original
        self._allowance = run_allowance(model, runtime.provider, is_twin=runtime.backend is Twin)
        self._large = model.size() > _FRESH_WORKER_AFTER_BYTES
        self._worker: worker.Worker | None = None
        self._closed = False
        self._lock = threading.Lock()  # a metric may run the model from several threads
        self.seconds = 0.0
        """How long the last run took in onnxruntime, without the way to the worker and back."""

    def load(self) -> None:
        self._twice(self._loaded)

    def _twice(self, request: Callable[[], _Answer]) -> _Answer:
        """The system or a user may kill a worker at any time, so a death counts against a model only if it repeats."""
        try:
            return request()
        except Crashed as first:
            if self._original:  # nothing is blamed for it: the run ends with an error
                raise
            try:
                return request()
            except Hung:
                raise first from None

    def _loaded(self) -> worker.Worker:
        if self._closed:
            raise RunError("the session is closed")
        if self._worker and self._worker.alive:
            return self._worker
        if self._worker:
            self._worker.stop()
        self._worker = worker.take(_purpose(self._runtime))
        limit = self._reference_pace.load_limit(self._runtime.provider)
        reply = self._worker.ask("load", self._runtime.backend, self._load, doing="loading the model", limit=limit)
        if self._original:
            self._runtime.pace.load = max(reply.seconds, self._runtime.pace.load or 0)
        return self._worker

    def run(self, feeds: Values) -> Values:
        with self._lock:
            limit = self._allowance.given(self._reference_pace.run)
            reply = self._twice(lambda: self._loaded().ask("run", feeds, doing="running the model", limit=limit))
            self.seconds = reply.seconds
            if self._original:
                self._runtime.pace.run = max(reply.seconds, self._runtime.pace.run or 0)
            return dict(reply.value)

    def describe(self) -> Description:
        with self._lock:
            limit = _SHORT_REQUEST_SECONDS
            reply = self._twice(lambda: self._loaded().ask("describe", doing="describing the model", limit=limit))
        description: Description = reply.value
        return description

    def close(self) -> None:
        used, self._worker, self._closed = self._worker, None, True
        if used is None:
            return
        # A mere builder keeps its state and its memory, so its worker goes too.
        if used.alive and self._runtime.backend.runs and not self._large and not self._lock.locked():
            with suppress(RunError):  # the results stand, whatever happens now
                used.ask("close", doing="closing the model", limit=_SHORT_REQUEST_SECONDS)
                worker.give_back(used)
                return
        used.stop()
        if self._large and self._runtime.provider == CPU:  # the next one starts while amp builds its model
            start_worker(self._runtime)

    @property
    def _reference_pace(self) -> Pace:
        return Pace() if self._original else self._runtime.pace


@contextmanager
def open_session(
    model: Model, runtime: Runtime, profile: Profile | None = None, *, original: bool = False
) -> Iterator[Session]:
    """The times of an `original` set the time limits of later sessions on this runtime."""
    content, folder = runtime.staging.stage(model)
    load = Load(
        content=content,
        weights_folder=str(folder) if folder else None,
        provider=runtime.provider,
        options=dict(runtime.provider_options),
        custom_ops=tuple(str(library.absolute()) for library in runtime.custom_ops),
        profile=profile or Profile({}, {}),
        extended=runtime.extended,
    )
    session = Session(model, load, runtime, original=original)
    try:
        session.load()
        yield session
    finally:
        session.close()


def start_worker(runtime: Runtime | None = None) -> None:
    """Have a worker start in the background, so that the next session need not wait for it."""
    worker.give_back(worker.take(_purpose(runtime) if runtime else ()))


def _purpose(runtime: Runtime) -> Hashable:
    """Libraries stay loaded in a worker, and a provider's options may hold relative paths."""
    if runtime.provider == CPU:
        return runtime.custom_ops
    return runtime.provider, runtime.custom_ops, Path.cwd()
