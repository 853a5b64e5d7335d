"""`amp record` and `amp emulate`: running a user's script, and saying what came of it."""

from __future__ import annotations

from pathlib import Path

from amp import files
from amp.cli.exits import BAD_INPUT, DONE, say
from amp.cli.launch import Program, run_program
from amp.errors import InputError
from amp.report.emulated import closing_lines


def record_script(folder: str, program: Program) -> int:
    """Returns the script's own exit code, or 2 if it ended well and yet left no recording."""
    from amp.samples.recorder import Heard, Recorder
    from amp.samples.recordings import Source

    program.check()
    recorder, problem = Recorder(folder), ""

    def receive(message: tuple[str, str, Heard]) -> None:
        path, sha256, heard = message
        recorder.offer(Source(path, sha256), heard)

    with run_program(program, "record", "", receive) as code:
        try:
            recorder.save()
        except InputError as error:
            problem = str(error)
    for warning in recorder.problems.values():
        say(f"warning: {warning}")
    for saved in recorder.saved:
        say(f"{Path(folder, saved.folder.name)}: kept {saved.samples} of {saved.calls} calls")
    if recorder.saved:
        say("the samples hold the data that the script was given; keep them as you would keep that data")
    elif code == DONE and not problem:
        problem = f"nothing was recorded; {program.name} has to run an onnxruntime session in its own process"
    if problem:
        say(f"error: {problem}")
    return BAD_INPUT if problem and code == DONE else code


def emulate_script(target: str | None, program: Program) -> int:
    """Returns the script's own exit code."""
    program.check()
    option = "" if target is None else _checked_target(target)
    told: list[str] = []
    with run_program(program, "emulate", option, told.append) as code:
        for line in closing_lines(told):
            say(line)
    return code


def _checked_target(target: str) -> str:
    """It is refused now, and not when the script loads a model. By then the script may have changed its folder."""
    from amp.policy.targets import load_target, shipped_targets

    load_target(target)
    return target if target in shipped_targets() else str(files.absolute(Path(target)))
