"""The entry point: parses the flags, and turns whatever happens into an exit code."""

from __future__ import annotations

import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import click

from amp.cli.exits import BAD_INPUT, INTERNAL, INTERRUPTED, report_bug, say
from amp.cli.grammar import amp
from amp.errors import AmpError
from amp.files import explained


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else list(argv)
    try:
        with _termination_as_interrupt(), _rare_collections():
            return int(amp.main(arguments, prog_name="amp", standalone_mode=False))
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "amp"
        say(f"error: {error.format_message().rstrip('.')}; see `{command} --help`")
        return BAD_INPUT
    except AmpError as error:
        say(f"error: {error}")
        return BAD_INPUT
    except OSError as error:
        say(f"error: {explained(error)}")
        return BAD_INPUT
    except MemoryError:
        say("error: there is not enough memory")
        return BAD_INPUT
    except (KeyboardInterrupt, click.Abort):
        say("interrupted")
        return INTERRUPTED
    except Exception:
        report_bug()
        return INTERNAL


def run_and_exit() -> NoReturn:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # amp was started with it closed
            setattr(sys, name, io.StringIO())
    code = main()
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would try again on its way out, and then exit with a code of its own
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    gc.freeze()  # or Python would look over every object once more on its way out
    sys.exit(code)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """A graph is many small objects that all stay alive, and looking them over takes a fifth of the time."""
    before = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """CI runners cancel with SIGTERM, and a closed terminal sends SIGHUP. Both would skip all cleaning up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [signal.SIGTERM] if sys.platform == "win32" else [signal.SIGTERM, signal.SIGHUP]
    numbers = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]  # as under nohup
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
