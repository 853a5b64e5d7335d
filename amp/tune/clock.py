"""The tuner's clock: it says when the time is up, and keeps a log alive."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_log = logging.getLogger("amp.tuning")
_SECONDS_BETWEEN_LINES = 8.0
_SECONDS_ON_MADE_UP_INPUTS = 15.0


class Clock:
    """It runs only while the tuner does, so one clock serves all the searches for a model."""

    def __init__(self, limit: float | None = None) -> None:
        self.limit = math.inf if limit is None else limit
        self.how_to_get_more = "--max-time allows more"
        self._used, self._started = 0.0, math.inf

    def hurry(self) -> None:
        """For made-up inputs, on which no amount of tuning gives a conclusive result."""
        if self.limit == math.inf:
            self.limit = _SECONDS_ON_MADE_UP_INPUTS
            self.how_to_get_more = "it stops early on made-up inputs, so pass real ones with --data"

    @property
    def seconds_left(self) -> float:
        return self.limit - self._used - max(0.0, time.monotonic() - self._started)

    @contextmanager
    def running(self, status: Callable[[], str]) -> Iterator[None]:
        """Logs the status meanwhile. That takes a thread, since one trial of a large model can last minutes."""
        done = threading.Event()

        def keep_telling() -> None:
            while not done.wait(_SECONDS_BETWEEN_LINES):
                _log.info("tuning: %s", status())

        teller = threading.Thread(target=keep_telling, name="amp-tuning-log", daemon=True)
        self._started = time.monotonic()
        teller.start()
        try:
            yield
        finally:
            done.set()
            teller.join()
            self._used, self._started = self._used + time.monotonic() - self._started, math.inf
