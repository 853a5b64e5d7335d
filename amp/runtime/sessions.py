"""Running a model in onnxruntime, in a worker process."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from amp.files import no_temporary_space
from amp.model.blobs import FileSpan
from amp.model.model import Model
from amp.model.save import link_blobs, write_blobs
from amp.runtime import worker
from amp.runtime.limits import Pace, run_allowance
from amp.runtime.providers import CPU
from amp.runtime.serving import Load
from amp.runtime.worker import Crashed, Hung, RunError
from amp.samples.spool import Values

__all__ = ["CPU", "RunError", "Runtime", "Session", "open_session", "staged", "start_worker"]

_Answer = TypeVar("_Answer")
_FRESH_WORKER_AFTER_BYTES = 1 << 28  # only its exit makes a process give back all that a large model took
_SHORT_REQUEST_SECONDS = 60.0


@dataclass(frozen=True)
class Runtime:
    provider: str = CPU
    provider_options: Mapping[str, str] = field(default_factory=dict)
    custom_ops: tuple[Path, ...] = ()
    pace: Pace = field(default_factory=Pace, compare=False)
    """Sessions of the original fill it in, and all others take their time limits from it."""
    extended: bool = False
    """Whether the optimiser of a deployed model stops at ORT_ENABLE_EXTENDED."""


class Session:
    """After a crash or a hang, the next run loads the model again in a new worker."""

    def __init__(self, model: Model, load: Load, runtime: Runtime, *, original: bool) -> None:
        self._load, self._runtime, self._original = load, runtime, original
        self._allowance = run_allowance(model, runtime.provider, as_deployed=load.as_deployed)
        self._large = model.size() > _FRESH_WORKER_AFTER_BYTES
        self._worker: worker.Worker | None = None
        self._closed = False
        self._turn = threading.Lock()  # a metric may run the model from several threads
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
        seconds = self._worker.ask("load", self._load, doing="loading the model", limit=limit).seconds
        if self._original:
            self._runtime.pace.load = max(seconds, self._runtime.pace.load or 0)
        return self._worker

    def run(self, feeds: Values) -> Values:
        with self._turn:
            limit = self._allowance.given(self._reference_pace.run)
            reply = self._twice(lambda: self._loaded().ask("run", feeds, doing="running the model", limit=limit))
            self.seconds = reply.seconds
            if self._original:
                self._runtime.pace.run = max(reply.seconds, self._runtime.pace.run or 0)
            return dict(reply.value)

    def cpu_nodes(self) -> tuple[str, ...]:
        return tuple(self._asked("cpu_nodes"))

    def hides_rounding(self) -> bool:
        return bool(self._asked("hides_rounding"))

    def _asked(self, question: str) -> Any:
        with self._turn:
            limit = _SHORT_REQUEST_SECONDS
            return self._twice(lambda: self._loaded().ask(question, doing="listing nodes", limit=limit)).value

    def close(self) -> None:
        used, self._worker, self._closed = self._worker, None, True
        if used is None:
            return
        if used.alive and not self._large and not self._turn.locked():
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
    model: Model, runtime: Runtime, *, as_deployed: bool = False, original: bool = False
) -> Iterator[Session]:
    """`as_deployed` takes onnxruntime's defaults. Otherwise the graph runs as written, in little memory.

    The times of an `original` set the time limits of later sessions on this runtime.
    """
    with ExitStack() as stack:
        content, folder, temporary = staged(model, stack)
        load = Load(
            content=content,
            provider=runtime.provider,
            provider_options=dict(runtime.provider_options),
            custom_ops=tuple(str(library.absolute()) for library in runtime.custom_ops),
            as_deployed=as_deployed,
            weights_folder=str(folder.absolute()) if folder else None,
            temporary=temporary,
            extended=runtime.extended,
        )
        session = Session(model, load, runtime, original=original)
        stack.callback(session.close)  # before its files go
        session.load()
        yield session


def start_worker(runtime: Runtime | None = None) -> None:
    """Have a worker start in the background, so that the next session need not wait for it."""
    worker.give_back(worker.take(_purpose(runtime or Runtime())))


def _purpose(runtime: Runtime) -> Hashable:
    """Libraries stay loaded in a worker, and a provider's options may hold relative paths."""
    if runtime.provider == CPU:
        return runtime.custom_ops
    return runtime.provider, runtime.custom_ops, Path.cwd()


def staged(model: Model, stack: ExitStack) -> tuple[bytes, Path | None, bool]:
    """The model's bytes, the folder from which onnxruntime maps its weights, and whether that is temporary."""
    blobs = [blob for _, blob in model.detached()]
    if not blobs:
        return model.proto.SerializeToString(), None, False
    spans = {blob: blob.source for blob in blobs if isinstance(blob.source, FileSpan) and not blob.narrow_to}
    folders = {span.path.parent for span in spans.values()}
    temporary = len(spans) != len(set(blobs)) or len(folders) != 1
    if temporary:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="amp-", ignore_cleanup_errors=True)))
            with (folder / "weights").open("wb") as file:
                places = {blob: ("weights", offset) for blob, offset in write_blobs(model, file).items()}
        except OSError as error:
            raise no_temporary_space(error) from error
    else:
        folder, places = folders.pop(), {blob: (span.path.name, span.offset) for blob, span in spans.items()}
    proto = model.copy().proto
    link_blobs(model, proto, places)
    return proto.SerializeToString(), folder, temporary
