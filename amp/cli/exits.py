"""Exit codes, and the messages that go with them."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from amp.errors import InputError
from amp.report.escaping import log_text

DONE, FAILED, BAD_INPUT, INCONCLUSIVE, INTERNAL, INTERRUPTED = 0, 1, 2, 3, 70, 130


def say(message: str) -> None:
    with suppress(OSError):  # there is nowhere else to say it
        print(log_text(f"amp: {message}", sys.stderr.encoding or "utf-8"), file=sys.stderr)


def report_bug() -> None:
    with suppress(OSError):
        traceback.print_exc()
    say("internal error: this is a bug in amp; please report it with the lines above")


@contextmanager
def printing() -> Iterator[None]:
    """Around what goes to stdout, whose errors name no file."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"stdout: cannot write: {error.strerror}") from error
