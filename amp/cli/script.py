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
    from amp.samples.journal import read_journal
    from amp.samples.recorder import Recorder

    program.check()
    recorder = Recorder(folder)
    with run_program(program, "record") as (code, journal):
        calls, lines = read_journal(journal, recorder), _told(journal)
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
    with run_program(program, "emulate", "" if target is None else _checked_target(target)) as (code, journal):
        return _concluded(code, closing_lines(_told(journal)))


def _told(journal: Path) -> list[str]:
    """What `tell` in `startup/sitecustomize.py` has written, each line once."""
    lines = (line for path in journal.glob("*.told") for line in path.read_bytes().splitlines())
    return list(dict.fromkeys(line.decode("unicode_escape") for line in lines))


def _concluded(code: int, lines: list[str]) -> int:
    for line in lines:
        say(line)
    return BAD_INPUT if code == DONE and any(line.startswith("error:") for line in lines) else code


def _checked_target(target: str) -> str:
    """It is refused now, and not when the script loads a model. By then the script may have changed its folder."""
    from amp.policy.targets import load_target, shipped_targets

    load_target(target)
    return target if target in shipped_targets() else str(files.absolute(Path(target)))
