"""The calls that a script's processes have heard, on disk at every moment, for `amp record` to save afterwards."""

from __future__ import annotations

import itertools
import os
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from amp.samples.recorder import Heard, Recorder, not_recorded
from amp.samples.recordings import Source
from amp.samples.selection import Selection


class Journal:
    """Holds a file for each call that is worth keeping so far, and for each model a file with a byte for each call."""

    def __init__(self, folder: Path, tell: Callable[[str], None]) -> None:
        self._folder, self._tell = folder, tell
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._lock = threading.RLock()  # a signal's handler may run a model while its thread is being heard
        self._models: dict[Source, tuple[Path, Selection]] = {}
        self._files: dict[int, Path] = {}
        self._numbers = itertools.count()

    def offer(self, source: Source, heard: Heard) -> None:
        try:
            with self._lock:
                self._write(source, heard)
        except Exception as error:  # the application goes on, whatever happens here
            self._tell(f"warning: {not_recorded(source, error)}")

    def _write(self, source: Source, heard: Heard) -> None:
        """Nothing that is pickled is a class of amp's, which the script's own modules could hide."""
        if isinstance(heard, Exception):
            raise heard
        if source not in self._models:
            model = self._folder / f"{time.time_ns()}-{os.getpid()}-{len(self._models)}.model"
            model.write_bytes(pickle.dumps((source.path, source.sha256)))
            self._models[source] = model, Selection()
        model, selection = self._models[source]
        with model.with_suffix(".count").open("ab") as count:
            count.write(b".")
        dropped = selection.offer(heard)
        if not any(arrays is heard for arrays in dropped):
            path = self._files[id(heard)] = model.with_suffix(f".{next(self._numbers):012}.call")
            path.write_bytes(pickle.dumps(heard, protocol=5))
        for arrays in dropped:
            if arrays is not heard:
                self._files.pop(id(arrays)).unlink()


def read_journal(folder: Path, recorder: Recorder) -> Counter[Source]:
    """Offer the calls that were kept. Returns how many each model had in all."""
    calls: Counter[Source] = Counter()
    for model in sorted(folder.glob("*.model")):
        # A process may have been killed, or have filled the disk, in the middle of a file.
        with suppress(EOFError, pickle.UnpicklingError, FileNotFoundError):
            source = Source(*pickle.loads(model.read_bytes()))
            calls[source] += sum(count.stat().st_size for count in folder.glob(f"{model.stem}.count"))
            for call in sorted(folder.glob(f"{model.stem}.*.call")):
                recorder.offer(source, pickle.loads(call.read_bytes()))
    return calls
