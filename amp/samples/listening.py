"""The application's side of a recording: each call to a session, as its model and its arrays."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnxruntime

from amp import files
from amp.model.formats import Array
from amp.samples.archives import member_name
from amp.samples.hooks import Feeds, hearing_feeds
from amp.samples.patching import Arguments, patched
from amp.samples.recorder import Heard, Recorder
from amp.samples.recordings import Source


@contextmanager
def record(folder: files.PathLike) -> Iterator[None]:
    """Save a varied set of the inputs that onnxruntime's sessions get inside the block, for `data=`.

    They are written on leaving, also after an exception, as `folder/<model file's stem>/0.npz` and so on.
    They hold whatever data the application was given, so keep them as you would keep that data.
    """
    recorder, process = Recorder(folder), os.getpid()
    try:
        # A forked child would never write, and may have inherited a held lock.
        with listening(lambda source, heard: recorder.offer(source, heard) if os.getpid() == process else None):
            yield
    finally:
        if os.getpid() == process:
            recorder.save()
            for problem in recorder.problems.values():
                warnings.warn(f"amp.record: {problem}", stacklevel=3)


@contextmanager
def listening(offer: Callable[[Source, Heard], object]) -> Iterator[None]:
    sources: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()

    def hear(session: Any, feeds: Feeds | Exception) -> None:
        if session not in sources:
            sources[session] = _source_of(session)
        try:
            heard: Heard = _as_arrays(session, feeds)
        except Exception as error:  # the application goes on, whatever happens here
            heard = error
        offer(sources[session], heard)

    def create(call: Callable[[], Any], given: Arguments) -> None:
        call()
        if not isinstance(given["path_or_bytes"], bytes):  # by its first run, the current folder may be another
            sources[given["self"]] = _source_of(given["self"])

    with hearing_feeds(hear), patched(onnxruntime.InferenceSession, "__init__", create):
        yield


def _source_of(session: Any) -> Source:
    """A session has no public record of its model. Without these attributes, its interface stands in for it."""
    path, content = getattr(session, "_model_path", None), getattr(session, "_model_bytes", None)
    if path:
        return Source(path=files.absolute(Path(os.fsdecode(path))).as_posix())
    interface = " ".join(map(str, [*session.get_inputs(), *session.get_outputs()]))
    return Source(sha256=hashlib.sha256(content or interface.encode()).hexdigest())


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
