"""Running a user's program in a Python process of its own, as `python` would."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from amp.cli.exits import INTERRUPTED
from amp.errors import InputError
from amp.scripts.orders import Order

_FROM_KEYS = ("SIGINT", "SIGQUIT", "SIGBREAK")
_INTERRUPTS = ("SIGINT", "SIGTERM", "SIGHUP")
_FOR_THE_SCRIPT_ALONE = ("SIGUSR1", "SIGUSR2")
_PR_SET_PDEATHSIG = 1


class Program(NamedTuple):
    name: str
    """A script's path, or a module's name."""
    arguments: Sequence[str]
    is_module: bool

    def check(self) -> None:
        if not (self.is_module or os.path.exists(self.name)):  # noqa: PTH110, since Path.exists raises on a long name
            raise InputError(f"{self.name}: no such script; name the Python file, or a module after -m")


@contextmanager
def run_program(program: Program, order: Order) -> Iterator[int]:
    """Run the program to its end, and yield its exit code.

    Until the block is left, no signal interrupts amp, so that it can save what it has.
    """
    with ExitStack() as stack:
        # A terminal's keys reach the script by themselves. Anywhere else it has a process group of its own, so
        # that it gets each signal once, from amp.
        at_terminal = _has_the_terminal()
        script = subprocess.Popen(
            [sys.executable, "-m" if program.is_module else "--", program.name, *program.arguments],
            env=os.environ | order.environment,
            close_fds=False,  # a shell may have opened files for it
            process_group=None if at_terminal else 0,
            preexec_fn=_die_with_amp if sys.platform == "linux" else None,
        )
        received = set()

        def pass_on(number: int, frame: object) -> None:
            name = signal.Signals(number).name
            received.add(number if name in _INTERRUPTS else None)
            if not at_terminal and name not in _FOR_THE_SCRIPT_ALONE:
                with suppress(OSError):  # it has ended
                    os.killpg(script.pid, number)
            elif name not in _FROM_KEYS:
                script.send_signal(number)

        for name in {*_FROM_KEYS, *_INTERRUPTS, *_FOR_THE_SCRIPT_ALONE} & signal.Signals.__members__.keys():
            number = signal.Signals[name]
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # as under nohup
                with suppress(ValueError):  # only the main thread may set a handler
                    stack.callback(signal.signal, number, signal.signal(number, pass_on))
        code = script.wait()
        yield INTERRUPTED if -code in received else code if code >= 0 else 128 - code


def _has_the_terminal() -> bool:
    if sys.platform == "win32":  # a console's Ctrl-C reaches all its processes
        return True
    with suppress(OSError), Path("/dev/tty").open("rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _die_with_amp() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
