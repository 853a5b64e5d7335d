"""Colour and progress bars. Imported only on a terminal, which spares a CI run the time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.table import Table as Grid
from rich.text import Text

from amp.report.wording import Line

_LABEL_STYLES = {
    "passed": "bold green",
    "failed": "bold red",
    "inconclusive": "bold yellow",
    "unverified": "bold yellow",
    "problem": "red",
    "first bad": "red",
    "caveat": "yellow",
    "no faster": "bold yellow",
    "no gain": "bold yellow",
    "assumes": "bold yellow",
}


@contextmanager
def progress_bar(file: TextIO) -> Iterator[Callable[[str, int, int | None], None]]:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn("{task.completed}/{task.total}"),
        TimeElapsedColumn(),
    )
    # Redirecting stdout would send results to the bar's stream.
    with Progress(*columns, console=_console(file), transient=True, redirect_stdout=False) as bar:

        def show(stage: str, done: int, total: int | None) -> None:
            # A task cannot go back to an unknown total, so each stage gets its own.
            for task in bar.tasks:
                if task.description == stage:
                    bar.update(task.id, completed=done, total=total)
                    return
                bar.remove_task(task.id)
            bar.add_task(stage, completed=done, total=total)

        yield show


def print_labelled(lines: Sequence[Line], file: TextIO) -> None:
    grid = Grid.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, text in lines:
        grid.add_row(Text(label, _LABEL_STYLES.get(label, "bold")), Text(text))
    _console(file).print(grid)


def _console(file: TextIO) -> Console:
    return Console(file=file, force_jupyter=False)
