"""`amp record`: running a user's script while its sessions are recorded.

The script gets a Python process of its own, which runs this module. So its threads, exit handlers,
tracebacks and exit code are as they always are.
"""

from __future__ import annotations

import atexit
import os
import runpy
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from amp import files
from amp.cli.exits import BAD_INPUT, DONE, say
from amp.errors import AmpError, InputError

_SECONDS_TO_STOP = 2


def record_script(folder: Path, script: str, arguments: Sequence[str]) -> int:
    """Returns the script's own exit code, or 2 if it ended well and yet nothing was recorded."""
    if not os.path.exists(script):  # noqa: PTH110, since Path.exists raises on a name that is too long
        raise InputError(f"{script}: no such script; name the Python file, as in `amp record -o samples app.py`")
    files.check_folder(folder)
    before = set(folder.glob("*/*.npz"))
    with subprocess.Popen([sys.executable, "-m", __name__, folder, script, *arguments]) as process:
        try:
            code = process.wait()
        except KeyboardInterrupt:
            with suppress(subprocess.TimeoutExpired):  # Ctrl-C has reached the script too, but SIGTERM has not
                process.wait(_SECONDS_TO_STOP)
            process.terminate()
            process.wait()
            raise
    if code == DONE and set(folder.glob("*/*.npz")) <= before:
        say(f"error: nothing was recorded; {script} has to run an onnxruntime session in its own process")
        return BAD_INPUT
    return code if code >= 0 else 128 - code  # a signal, as shells report it


def _run_recorded(folder: str, script: str, *arguments: str) -> None:
    from amp.samples.recorder import Recorder  # only this process waits for onnxruntime

    recorder, recording = Recorder(folder), ExitStack()
    recording.enter_context(recorder.recording())
    process = os.getpid()

    def finish() -> None:
        if os.getpid() != process:  # a child that the script has forked
            return
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            recording.close()
        except AmpError as error:
            say(f"error: {error}")
        for problem in recorder.problems.values():
            say(f"warning: {problem}")
        for saved in recorder.saved:
            say(f"{Path(folder, saved.folder.name)}: kept {saved.samples} of {saved.calls} calls")
        if recorder.saved:
            say("the samples hold the data that the script was given; keep them as you would keep that data")

    def terminate(number: int, frame: object) -> None:
        finish()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    atexit.register(finish)  # it runs after the script's threads have ended, and after its own handlers
    signal.signal(signal.SIGTERM, terminate)
    sys.argv = [script, *arguments]
    sys.path[0 : 0 if sys.flags.safe_path else 1] = [str(Path(script).resolve().parent)]
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    _run_recorded(*sys.argv[1:])
