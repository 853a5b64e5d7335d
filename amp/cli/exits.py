"""Exit codes, and the messages that go with them."""

from __future__ import annotations

import sys
import traceback

from amp.report.escaping import log_text

DONE, FAILED, BAD_INPUT, INCONCLUSIVE, INTERNAL, INTERRUPTED = 0, 1, 2, 3, 70, 130


def say(message: str) -> None:
    print(log_text(f"amp: {message}", sys.stderr.encoding or "utf-8"), file=sys.stderr)


def report_bug() -> None:
    traceback.print_exc()
    say("internal error: this is a bug in amp; please report it with the lines above")
