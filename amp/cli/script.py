"""`amp record` and `amp emulate`: running a user's script, and saying what came of it."""

from __future__ import annotations

from pathlib import Path

from amp.cli.exits import BAD_INPUT, DONE, say
from amp.cli.launch import Program, run_program
from amp.errors import InputError
from amp.scripts.orders import NOTHING_EMULATED, ordering, target_option


def record_script(folder: str, program: Program) -> int:
    """Returns the script's own exit code, or 2 if it ended well and yet left no recording."""
    from amp.samples.journal import read_journal
    from amp.samples.recorder import Recorder

    program.check()
    recorder = Recorder(folder)
    with ordering("record") as order, run_program(program, order) as code:
        calls, lines = read_journal(order.journal, recorder), order.told()
        try:
            recorder.save()
        except InputError as error:
            lines.append(f"error: {error}")
    if not calls and code == DONE:
        lines.append(f"error: nothing was recorded; {program.name} has to run an onnxruntime session from Python")
    for source, (saved, samples) in recorder.saved.items():
        lines.append(f"{Path(folder, saved.name)}: kept {samples} of {calls[source]} calls")
    if recorder.saved:
        lines.append("the samples hold the data that the script was given; keep them as you would keep that data")
    return _concluded(code, lines)


def emulate_script(target: str | None, program: Program) -> int:
    """Returns the script's own exit code, or 2 if it ended well though a model could not be emulated."""
    program.check()
    with ordering("emulate", target_option(target)) as order, run_program(program, order) as code:
        return _concluded(code, order.told() or [NOTHING_EMULATED])


def _concluded(code: int, lines: list[str]) -> int:
    for line in lines:
        say(line)
    return BAD_INPUT if code == DONE and any(line.startswith("error:") for line in lines) else code
