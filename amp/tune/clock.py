"""The deadline of --max-time, which is the only way in which a clock may change a result, and the tuner's log."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_log = logging.getLogger("amp.tuning")
_SECONDS_BETWEEN_LINES = 8.0  # some CI services end a job that is silent for long


def now() -> float:
    return time.monotonic()


@dataclass(frozen=True)
class Deadline:
    at: float = math.inf

    @classmethod
    def after(cls, seconds: float | None) -> Deadline:
        return cls() if seconds is None else cls(now() + seconds)

    def earlier(self, seconds: float) -> Deadline:
        return Deadline(self.at - seconds)

    def halfway(self) -> Deadline:
        return Deadline((now() + self.at) / 2)

    @property
    def has_passed(self) -> bool:
        return now() >= self.at


@contextmanager
def logging_status(status: Callable[[], str]) -> Iterator[None]:
    """That takes a thread, since one trial of a large model can last minutes."""
    done = threading.Event()

    def keep_telling() -> None:
        while not done.wait(_SECONDS_BETWEEN_LINES):
            _log.info("tuning: %s", status())

    teller = threading.Thread(target=keep_telling, name="amp-tuning-log", daemon=True)
    teller.start()
    try:
        yield
    finally:
        done.set()
        teller.join()
