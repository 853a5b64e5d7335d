"""Choosing among the calls that were heard, and saving them as a recording."""

from __future__ import annotations

import itertools
import os
import threading
from contextlib import suppress
from pathlib import Path

from amp import files, options
from amp.errors import InputError, one_line
from amp.model.formats import Array
from amp.samples.archives import write_npz
from amp.samples.recordings import Source, holds_models
from amp.samples.selection import Selection

Heard = dict[str, Array] | Exception
"""One call's inputs, or why they could not be copied."""


class Recorder:
    def __init__(self, folder: files.PathLike) -> None:
        self.saved: dict[Source, tuple[Path, int]] = {}
        """The folder of each model, and how many samples it got."""
        self.problems: dict[Source, str] = {}
        try:
            named = options.path(folder)
        except ValueError as error:
            raise InputError(str(error)) from error
        files.check_folder(named)  # now, and not when the application has done its work
        self._folder = named.absolute()  # the application may change its folder
        self._lock = threading.RLock()  # a signal's handler may run a model while its thread is being heard
        self._selections: dict[Source, Selection] = {}

    def offer(self, source: Source, heard: Heard) -> None:
        try:
            if isinstance(heard, Exception):
                raise heard
            with self._lock:
                self._selections.setdefault(source, Selection()).offer(heard)
        except Exception as error:  # the application goes on, whatever happens here
            self.problems[source] = not_recorded(source, error)

    def save(self) -> None:
        """Raises if any model's samples cannot be written, once all the others have been."""
        errors = []
        with self._lock:
            for source, selection in self._selections.items():
                try:
                    self.saved[source] = self._save(source, selection), len(selection.samples)
                except InputError as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def _save(self, source: Source, selection: Selection) -> Path:
        """Samples of an earlier recording stay, and the new ones are numbered after them."""
        with files.writing(self._folder), files.locked(self._folder):
            folder = self._folder_for(source)
            source.write(folder)
            taken = [int(path.stem) for path in folder.iterdir() if path.stem.isdecimal()]
            for number, arrays in enumerate(selection.samples, max(taken, default=-1) + 1):
                write_npz(folder / f"{number}.npz", arrays)
        return folder

    def _folder_for(self, source: Source) -> Path:
        """NAME, or NAME-2 and so on if that is anything but a recording of this model."""
        stem = _stem_of(source)
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(self._folder / name for name in names if _is_free_for(source, self._folder / name))


def not_recorded(source: Source, error: Exception) -> str:
    return f"some calls to {_stem_of(source)} were not recorded: {one_line(error)}"


def _is_free_for(source: Source, folder: Path) -> bool:
    if not folder.is_dir():
        return not os.path.lexists(folder)
    if holds_models(folder):  # a model's folder may be published
        return False
    with suppress(InputError):  # a recording that is damaged, or from a later amp
        return not any(folder.iterdir()) or source.is_same(Source.read(folder))
    return False


def _stem_of(source: Source) -> str:
    return Path(source.path).stem.lstrip(".") or f"model-{source.sha256[:8]}"
