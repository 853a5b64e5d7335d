"""The errors that amp raises."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class AmpError(Exception):
    """The base of every error that amp raises on purpose."""


class InputError(AmpError):
    """A model, a sample, a file or an option cannot be used. The message names the cause."""


def unknown(what: str, name: str, choices: Iterable[str], *, where: str = "") -> InputError:
    """The error for a misspelt name."""
    prefix = f"{where}: " if where else ""
    return InputError(f"{prefix}unknown {what} {name!r}{suggestion(name, choices)}")


def missing_extra(extra: str, what: str, error: ModuleNotFoundError) -> InputError:
    return InputError(f'{what} needs {error.name}; install amp with its extra, as in `pip install ".[{extra}]"`')


def suggestion(name: str, choices: Iterable[str]) -> str:
    """The end of a message: the nearest choice, or all of them when they are few."""
    by_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(name.lower(), by_case, n=1)
    if near:
        return f"; did you mean {by_case[near[0]]!r}?"
    if 0 < len(by_case) <= 16:
        return f"; choose from {', '.join(by_case.values())}"
    return ""


def one_line(error: BaseException | str, limit: int = 400) -> str:
    """Another library's message, fit to be quoted in one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."
