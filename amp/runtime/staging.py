"""The temporary files from which workers map a model's weights.

A conversion loads many models that share their weights, so each weight is written once, and stays while it is in use.
"""

from __future__ import annotations

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from amp.files import no_temporary_space
from amp.model.blobs import Blob, FileSpan
from amp.model.model import Model
from amp.model.save import link_blobs, write_blobs
from amp.runtime.worker import OWN_PROCESS_GROUP

# Its input ends when amp does, even if amp is killed and can remove nothing itself.
_JANITOR = """
import os, shutil, sys, time
sys.stdin.read()
for attempt in range(50):  # on Windows, a file stays until the last process that has mapped it is gone
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    time.sleep(0.1 * os.path.exists(sys.argv[1]))
"""


class _File:
    """It is removed with the last of the blobs that lie in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        weakref.finalize(self, _remove, path).atexit = False


def _remove(path: Path) -> None:
    with suppress(OSError):  # on Windows, a worker may still have it open; it then goes with the folder
        path.unlink()


class Staging(ExitStack):
    """Closing it removes the files."""

    def __init__(self) -> None:
        super().__init__()
        self._folder: Path | None = None
        self._places: weakref.WeakKeyDictionary[Blob, tuple[_File, int]] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()

    def stage(self, model: Model) -> tuple[bytes, Path | None]:
        """The model's bytes, and the folder of the files that they refer to. Keep the model while they are in use."""
        blobs = list(dict.fromkeys(blob for _, blob in model.detached()))
        if not blobs:
            return model.proto.SerializeToString(), None
        spans = {blob: blob.source for blob in blobs if isinstance(blob.source, FileSpan) and not blob.narrow_to}
        folders = {span.path.parent for span in spans.values()}
        if len(spans) == len(blobs) and len(folders) == 1:  # its own data files will do
            folder, places = folders.pop(), {blob: (span.path.name, span.offset) for blob, span in spans.items()}
        else:
            folder = self._write(model, [blob for blob in blobs if blob not in self._places])
            places = {blob: (file.path.name, offset) for blob, (file, offset) in self._places.items()}
        proto = model.copy().proto
        link_blobs(model, proto, places)
        return proto.SerializeToString(), folder.absolute()

    def _write(self, model: Model, blobs: list[Blob]) -> Path:
        try:
            folder = self._folder or self._new_folder()
            if blobs:
                file = _File(folder / f"weights{next(self._numbers)}")
                with file.path.open("wb") as stream:
                    offsets = write_blobs(model, stream, only=blobs)
                self._places.update({blob: (file, offset) for blob, offset in offsets.items()})
        except OSError as error:
            raise no_temporary_space(error) from error
        return folder

    def _new_folder(self) -> Path:
        self._folder = Path(tempfile.mkdtemp(prefix="amp-"))
        self.callback(self._forget, self._folder)
        command = [sys.executable, "-I", "-S", "-c", _JANITOR, str(self._folder)]
        environment = os.environ | {"AMP_SCRIPT": ""}  # `amp emulate` is not for amp's own processes
        janitor = self.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, **OWN_PROCESS_GROUP)
        )
        self.callback(janitor.kill)
        return self._folder

    def _forget(self, folder: Path) -> None:
        self._folder = None
        self._places.clear()
        shutil.rmtree(folder, ignore_errors=True)
