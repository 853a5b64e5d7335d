"""Recording samples from an application as it runs."""

from __future__ import annotations

import hashlib
import itertools
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from amp import files, options
from amp.errors import InputError, one_line
from amp.model.formats import Array
from amp.samples.archives import member_name, write_npz
from amp.samples.hooks import Feeds, listening
from amp.samples.recordings import Source
from amp.samples.selection import Selection


@contextmanager
def record(folder: files.PathLike) -> Iterator[None]:
    """Save a varied set of the inputs that onnxruntime's sessions get inside the block, for `data=`.

    They are written on leaving, also after an exception, as `folder/<model file's stem>/0.npz` and so on.
    They hold whatever data the application was given, so keep them as you would keep that data.
    """
    recorder = Recorder(folder)
    try:
        with recorder.recording():
            yield
    finally:
        for problem in recorder.problems.values():
            warnings.warn(f"amp.record: {problem}", stacklevel=3)


class Saved(NamedTuple):
    folder: Path
    samples: int
    calls: int


class Recorder:
    def __init__(self, folder: files.PathLike) -> None:
        self.saved: list[Saved] = []
        self.problems: dict[Source, str] = {}
        try:
            self._folder = options.path(folder).absolute()  # the application may change its folder
        except ValueError as error:
            raise InputError(str(error)) from error
        self._lock = threading.RLock()  # a signal's handler may save while its thread is being heard
        self._sources: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()
        self._selections: dict[Source, Selection] = {}
        self._process = os.getpid()

    @contextmanager
    def recording(self) -> Iterator[None]:
        files.check_folder(self._folder)  # now, and not when the application has done its work
        try:
            with listening(self._hear):
                yield
        finally:
            if os.getpid() == self._process:
                with self._lock:
                    self.saved = [self._save(source, selection) for source, selection in self._selections.items()]

    def _hear(self, session: Any, feeds: Feeds | Exception) -> None:
        if os.getpid() != self._process:  # a forked child would never write, and may have inherited a held lock
            return
        with self._lock:
            if session not in self._sources:
                self._sources[session] = _source_of(session)
            source = self._sources[session]
            try:
                arrays = _as_arrays(session, feeds)
                self._selections.setdefault(source, Selection()).offer(arrays)
            except Exception as error:  # the application goes on, whatever happens here
                self.problems[source] = f"some calls to {_stem_of(source)} were not recorded: {one_line(error)}"

    def _save(self, source: Source, selection: Selection) -> Saved:
        """Samples of an earlier recording stay, and the new ones are numbered after them."""
        with files.writing(self._folder), files.locked(self._folder):
            folder = self._folder_for(source)
            source.write(folder)
            taken = [int(path.stem) for path in folder.glob("*.npz") if path.stem.isdecimal()]
            for number, arrays in enumerate(selection.samples, max(taken, default=-1) + 1):
                write_npz(folder / f"{number}.npz", arrays)
        return Saved(folder, len(selection.samples), selection.calls)

    def _folder_for(self, source: Source) -> Path:
        """A second model file of the same name gets NAME-2."""
        stem = _stem_of(source)
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(self._folder / name for name in names if Source.read(self._folder / name) in (None, source))


def _source_of(session: Any) -> Source:
    """A session has no public record of its model. Without these attributes, its interface stands in for it."""
    path, content = getattr(session, "_model_path", None), getattr(session, "_model_bytes", None)
    if path:
        return Source(path=Path(os.fsdecode(path)).absolute().as_posix())
    interface = " ".join(map(str, [*session.get_inputs(), *session.get_outputs()]))
    return Source(sha256=hashlib.sha256(content or interface.encode()).hexdigest())


def _stem_of(source: Source) -> str:
    return Path(source.path).stem.lstrip(".") or f"model-{source.sha256[:8]}"


def _as_arrays(session: Any, feeds: Feeds | Exception) -> dict[str, Array]:
    """One call's inputs as an .npz holds them."""
    if isinstance(feeds, Exception):
        raise feeds
    types = {value.name: value.type for value in session.get_inputs()}
    for name, kind in types.items():
        if name not in feeds and not kind.startswith("optional"):
            raise ValueError(f"input {name!r} was bound before the recording began")
    arrays = {}
    for name, value in feeds.items():
        if isinstance(value, list) and "seq(" in types.get(name, ""):
            arrays.update({member_name(name, index): _plain(name, member) for index, member in enumerate(value)})
        elif value is not None:
            arrays[name] = _plain(name, np.asarray(value))
    return arrays


def _plain(name: str, array: Array) -> Array:
    """An array that is saved without pickling."""
    if array.dtype != object:
        return array
    if not all(isinstance(member, str | bytes) for member in array.flat):
        raise ValueError(f"input {name!r} is not a tensor or a sequence of tensors")
    texts = [member.decode() if isinstance(member, bytes) else member for member in array.flat]
    return np.array(texts, str).reshape(array.shape)
