"""Signals, while amp waits for a user's script: the script gets each one once, and does not outlive amp.

Ctrl-C goes to amp and the script alike, since they share a process group; `kill` goes to amp alone. amp cannot tell
the two apart, and a second Ctrl-C would cut the script's cleaning up short. So a third, tiny process stands by in the
group. A signal that it has got too is not passed on. It also kills the script if amp is killed.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

Process = subprocess.Popen[bytes]

_SECONDS_TO_REACH_ALL = 0.05
_FATAL_BY_DEFAULT = "HUP INT QUIT ABRT USR1 USR2 ALRM TERM STKFLT XCPU VTALRM PROF IO PWR BREAK"
_BYSTANDER = """
import os, signal, sys
script = int(sys.stdin.readline())
for line in sys.stdin:
    has_it = int(line) in signal.sigpending()
    if has_it:
        signal.sigwait([int(line)])
    print(int(has_it), flush=True)
os.kill(script, signal.SIGKILL)
"""


@contextmanager
def relaying_signals(start: Callable[[], Process]) -> Iterator[tuple[Process, set[int]]]:
    """Start the script once all is ready. Also yields a set that fills with the signals which amp gets meanwhile."""
    received: set[int] = set()
    is_main = threading.current_thread() is threading.main_thread()  # no other thread may set a handler
    numbers = _stopping_signals() if is_main else []
    with ExitStack() as stack:
        for number in numbers:
            before = signal.signal(number, lambda number, frame: received.add(number))
            stack.callback(signal.signal, number, before)
        if sys.platform == "win32":  # there, a console's signals always reach both
            yield start(), received
            return
        bystander = stack.enter_context(_bystander(numbers))
        scripts: list[Process] = []
        if is_main:
            stack.enter_context(_passing_on(numbers, scripts, bystander))
        if received:
            raise KeyboardInterrupt
        scripts.append(start())
        _tell(bystander, scripts[0].pid)
        yield scripts[0], received


def _stopping_signals() -> list[int]:
    """Without those that are ignored, as under nohup, or that native code handles."""
    named = [getattr(signal, f"SIG{name}", 0) for name in _FATAL_BY_DEFAULT.split()]
    real_time = range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1)
    numbers = filter(None, (*named, *real_time))
    return [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]


@contextmanager
def _bystander(numbers: Collection[int]) -> Iterator[Process]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # it inherits this, so its signals stay pending
    try:
        command = [sys.executable, "-I", "-S", "-c", _BYSTANDER]
        process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def _passing_on(numbers: Collection[int], scripts: list[Process], bystander: Process) -> Iterator[None]:
    """Python writes each signal's number to a pipe, which a thread reads. `scripts` fills when the script starts."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def pass_on() -> None:
        while first := os.read(reading, 1):
            time.sleep(_SECONDS_TO_REACH_ALL)  # `timeout` signals amp first, and then the whole group
            others = os.read(reading, 256) if select.select([reading], [], [], 0)[0] else b""
            for number in dict.fromkeys(first + others):
                if number in numbers and scripts and not _has_got(bystander, number):
                    scripts[0].send_signal(number)

    thread = threading.Thread(target=pass_on, name="amp-relay")
    before = signal.set_wakeup_fd(writing)
    thread.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        os.close(writing)
        thread.join()
        os.close(reading)


def _tell(bystander: Process, number: int) -> None:
    assert bystander.stdin
    with suppress(OSError):  # without it, every signal is passed on
        bystander.stdin.write(b"%d\n" % number)


def _has_got(bystander: Process, number: int) -> bool:
    assert bystander.stdout
    _tell(bystander, number)
    return bystander.stdout.readline().strip() == b"1"
