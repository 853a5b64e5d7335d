"""Running a user's program in a Python process of its own, exactly as `python` would."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from amp.cli.exits import INTERRUPTED
from amp.cli.relay import relaying_signals
from amp.errors import InputError

_STARTUP = Path(__file__).with_name("startup")
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", 0))


class Program(NamedTuple):
    name: str
    """A script's path, or a module's name."""
    arguments: Sequence[str]
    is_module: bool

    def check(self) -> None:
        if not (self.is_module or os.path.exists(self.name)):  # noqa: PTH110, since Path.exists raises on a long name
            raise InputError(f"{self.name}: no such script; name the Python file, or a module after -m")


@contextmanager
def run_program(program: Program, task: str, option: str, receive: Callable[[Any], None]) -> Iterator[int]:
    """Run the program to its end, with `amp.cli.inside` doing `task` in it and sending its messages to `receive`.

    Yields the exit code. Until the block is left, no signal interrupts amp, so that it can save what it has.
    """
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as pipe, ExitStack() as stack:
        try:
            order = f"{_inheritable(writing)} {task} {option}"
            process, received = stack.enter_context(relaying_signals(lambda: _start(program, order)))
        finally:
            os.close(writing)
        stack.enter_context(process)
        stack.callback(process.kill)  # it has ended by then, unless amp has failed
        for message in _messages(pipe):
            receive(message)
        pipe.close()  # so that the script never waits to send more
        code = process.wait()
        if -code in received and -code in _INTERRUPTS:
            yield INTERRUPTED
        else:
            yield code if code >= 0 else 128 - code  # a signal, as shells report it


def _start(program: Program, order: str) -> subprocess.Popen[bytes]:
    """`startup/sitecustomize.py` reads the order, and takes both variables out of the environment again."""
    path = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    command = [sys.executable, "-m" if program.is_module else "--", program.name, *program.arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "AMP_SCRIPT": order}
    return subprocess.Popen(command, env=environment, close_fds=False)  # a shell may have opened files for it


def _inheritable(descriptor: int) -> int:
    os.set_inheritable(descriptor, True)
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.get_osfhandle(descriptor)
    return descriptor


def _messages(pipe: BinaryIO) -> Iterator[Any]:
    while True:
        try:
            yield pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):  # the second if the script was killed in the middle of one
            return
