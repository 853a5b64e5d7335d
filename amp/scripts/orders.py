"""What amp asks of a script's processes, and what they tell it. `startup/sitecustomize.py` is the other end."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from amp import files

NOTHING_EMULATED = "warning: nothing was emulated, as the application loaded no 16-bit model"


class Order(NamedTuple):
    environment: dict[str, str]
    """A Python process that starts with these variables carries the order out."""
    journal: Path
    """The folder in which the processes leave what they find."""

    def told(self, own: Iterable[str] = ()) -> list[str]:
        """Each line once, however many processes or sessions there were."""
        lines = (line for path in self.journal.glob("*.told") for line in path.read_bytes().splitlines())
        return list(dict.fromkeys([*own, *(line.decode("unicode_escape") for line in lines)]))


@contextmanager
def ordering(task: str, option: str = "") -> Iterator[Order]:
    with tempfile.TemporaryDirectory(prefix="amp-", ignore_cleanup_errors=True) as folder:
        path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]))
        yield Order({"PYTHONPATH": path, "AMP_SCRIPT": f"{task}\n{folder}\n{option}"}, Path(folder))


def target_option(target: files.PathLike | None) -> str:
    """It is refused now, and not when the script loads a model. By then the script may have changed its folder."""
    if target is None:
        return ""
    from amp.policy.targets import load_target, shipped_targets

    load_target(target)
    return str(target if target in shipped_targets() else files.absolute(Path(target)))
