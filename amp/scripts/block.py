"""`amp.emulate`, which does for a block of code what the command does for a script."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from amp.files import PathLike
from amp.pipeline.emulate import emulating
from amp.report.escaping import log_text
from amp.scripts.orders import NOTHING_EMULATED, ordering, target_option


@contextmanager
def emulate(target: PathLike | None = None) -> Iterator[None]:
    """onnxruntime's sessions that are made inside the block run their 16-bit models as twins, on the CPU.

    So do those of the Python processes that start inside it. The arithmetic is that of `target`, or else of the
    target that each model was converted for. The sessions keep the file's input and output types, and fp32 models
    run as they are. On leaving, stderr says what was emulated.
    """
    own: list[str] = []
    with ordering("emulate", target_option(target)) as order, emulating(target, own.append):
        before = {name: os.environ.get(name) for name in order.environment}
        os.environ.update(order.environment)
        try:
            yield
        finally:
            for name, value in before.items():
                os.environ.pop(name, None)
                os.environ.update({} if value is None else {name: value})
            for line in order.told(own) or [NOTHING_EMULATED]:
                print(log_text(f"amp: {line}", getattr(sys.stderr, "encoding", None) or "utf-8"), file=sys.stderr)
