"""What the benchmarks share. It imports nothing heavy: a child's peak memory starts from its parent's."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

AMP = [sys.executable, "-m", "amp"]


class Run(NamedTuple):
    seconds: float
    megabytes: float
    code: int


def timed(command, limit=600):
    """The wall time and peak memory of a whole process."""
    start = time.perf_counter()
    child = subprocess.Popen(
        ["timeout", str(limit), *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    return Run(time.perf_counter() - start, usage.ru_maxrss / 1e3, child.returncode)


def report(*arguments):
    """amp's JSON report for a command."""
    return json.loads(subprocess.run([*AMP, *map(str, arguments), "--json"], capture_output=True, text=True).stdout)


def worst_error(found):
    outputs = (found.get("verification") or {}).get("outputs")
    return max(float(check["error"]) for check in outputs) if outputs else None


def zoo_models(zoo, names):
    return [Path(zoo) / name for name in names] or sorted(path.parent for path in Path(zoo).glob("*/model.onnx"))


def row(*cells):
    print(
        "| " + " | ".join("" if c is None else f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |",
        flush=True,
    )


def header(*titles):
    row(*titles)
    row(*["---"] * len(titles))
