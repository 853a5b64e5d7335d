"""The errors that amp raises."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class AmpError(Exception):
    """The base of every error that amp raises on purpose."""


class InputError(AmpError):
    """A model, a sample, a file or an option cannot be used. The message names the cause."""


def unknown(what: str, name: str, choices: Iterable[str], *, where: str = "") -> InputError:
    """The error for a misspelt name: it suggests the nearest choice, or lists them when they are few."""
    by_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(name.lower(), by_case, n=1)
    message = f"{where}: " * bool(where) + f"unknown {what} {name!r}"
    if near:
        message += f"; did you mean {by_case[near[0]]!r}?"
    elif 0 < len(by_case) <= 16:
        message += f"; choose from {', '.join(by_case.values())}"
    return InputError(message)


def one_line(error: BaseException | str, limit: int = 400) -> str:
    """Another library's message, fit to be quoted in one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."
