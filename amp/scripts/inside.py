"""The part of `amp record` and `amp emulate` that runs in the script's processes.

Each leaves what it finds in a folder at once, and amp reads that afterwards. So nothing is lost however a process ends.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import onnxruntime

from amp.samples.patching import patched

_for_good = ExitStack()
"""Never closed, since the script's threads and exit handlers may run models too."""


def start_task(
    task: str, folder: str, option: str, tell: Callable[[str], None], own_imports: AbstractContextManager[None]
) -> None:
    if task == "record":
        from amp.samples.journal import Journal
        from amp.samples.listening import listening

        _for_good.enter_context(listening(Journal(Path(folder), tell).offer))
        return

    from amp.pipeline.emulate import emulating

    def create(call: Callable[[], None], given: object) -> None:
        with own_imports:  # making a twin imports more
            call()

    _for_good.enter_context(emulating(option or None, tell))
    _for_good.enter_context(patched(onnxruntime.InferenceSession, "__init__", create))
