"""The entry point: parses the flags, and turns whatever happens into an exit code."""

from __future__ import annotations

import gc
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from amp.cli.flags import make_parsers
from amp.errors import AmpError
from amp.report.escaping import log_text

DONE, FAILED, BAD_INPUT, INCONCLUSIVE, INTERNAL, INTERRUPTED = 0, 1, 2, 3, 70, 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        parser, commands = make_parsers()
        flags = vars(parser.parse_args(argv))
        with _termination_as_interrupt(), _rare_collections():
            from amp.cli.commands import run  # here, so that --help does not wait for onnx

            return run(flags.pop("command"), flags, commands)
    except AmpError as error:
        say(f"error: {error}")
        return BAD_INPUT
    except KeyboardInterrupt:
        say("interrupted")
        return INTERRUPTED
    except BrokenPipeError:  # as in `amp lists | head`
        return INTERRUPTED
    except Exception:
        report_bug()
        return INTERNAL


def run_and_exit() -> NoReturn:
    code = main()
    gc.freeze()  # or Python would look over every object once more on its way out
    sys.exit(code)


def say(message: str) -> None:
    print(log_text(f"amp: {message}", sys.stderr.encoding or "utf-8"), file=sys.stderr)


def report_bug() -> None:
    traceback.print_exc()
    say("internal error: this is a bug in amp; please report it with the lines above")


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
    """CI runners cancel with SIGTERM, which would otherwise skip the removal of temporary files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
