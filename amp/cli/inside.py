"""The part of `amp record` and `amp emulate` that runs in the script's process, and reports to amp through a pipe.

amp does all the keeping and saving, so nothing is lost however the script ends, and the script's signal handlers
and exit handlers are its own.
"""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import onnxruntime

from amp.cli.exits import say
from amp.cli.startup.sitecustomize import OwnImports, Pipe
from amp.samples.patching import Arguments, patched

_ALL_SIGNALS = signal.valid_signals()
_sending = threading.RLock()
_for_good = ExitStack()
"""Never closed, since the script's threads and exit handlers may run models too."""


def start_task(task: str, option: str, pipe: Pipe, own_imports: OwnImports) -> None:
    """Messages hold no class of amp's, which the script's modules could hide from pickle."""
    if task == "record":
        from amp.samples.listening import listening

        _for_good.enter_context(listening(lambda source, heard: _send(pipe, (source.path, source.sha256, heard))))
        return

    from amp.pipeline.emulate import emulating

    def tell(line: str) -> None:
        if not _send(pipe, line):
            say(line)  # as in a forked child

    def create(call: Callable[[], Any], given: Arguments) -> Any:
        with own_imports:  # making a twin imports more
            return call()

    _for_good.enter_context(emulating(option or None, tell))
    _for_good.enter_context(patched(onnxruntime.InferenceSession, "__init__", create))


def _send(pipe: Pipe, message: object) -> bool:
    """Whether it was sent."""
    if not pipe.is_open():
        return False
    rest = memoryview(pickle.dumps(message, protocol=5))
    with suppress(OSError), _sending, _signals_put_off():
        while rest:
            rest = rest[os.write(pipe.descriptor, rest) :]
    return not rest


@contextmanager
def _signals_put_off() -> Iterator[None]:
    """Ctrl-C in the middle of a message would spoil all those that follow."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
