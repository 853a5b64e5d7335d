"""Keeping text from a model as text. HTML and XML escape their own markup after `printable`."""

from __future__ import annotations

import re
from itertools import groupby

# A word that GitHub could read as markup, math, a link, a mention, a reference or an emoji.
_ACTIVE_WORD = re.compile(r"[\\`*_\[\]<>&|~#@$]|:.|^[-+=]|www\.|gh-\d", re.IGNORECASE)
# A phrase between backticks is a code span already.
_WORD = re.compile(r"(`[^`]+`[,.;]?)(?!\S)|(\S+)")
_LIST_MARKER = re.compile(r"^(\d+)([.)])(?= |$)")
# CI runners obey "::command" at the start of a line, and "##[command]" or "##vso[command]" anywhere in it.
_RUNNER_COMMAND = re.compile(r"(?<!\S):(?=:)|#(?=#(?:vso)?\[)")


def printable(text: str) -> str:
    """One line, with control, direction and surrogate characters spelt as Python escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def clipped(text: str, limit: int = 500) -> str:
    """Cut from the middle, since long names differ at their ends."""
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 + 3 :]}"


def log_text(text: str, encoding: str) -> str:
    """Safe for a terminal or a CI log that takes `encoding`."""
    line = _RUNNER_COMMAND.sub(lambda found: f"\\x{ord(found[0]):02x}", printable(text))
    return line.encode(encoding, "backslashreplace").decode(encoding)


def markdown_code(text: str) -> str:
    """A code span: the one place where GitHub makes no links or mentions, which backslashes do not stop."""
    return _code_span(clipped(printable(text)))


def _code_span(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def markdown_text(sentence: str, *, whole: bool = False) -> str:
    """A sentence that may quote names. The words that could be more than text go in code spans."""
    words = _WORD.findall(printable(sentence) if whole else clipped(printable(sentence)))
    parts = []
    for kind, run in groupby(words, key=lambda word: "quoted" if word[0] else bool(_ACTIVE_WORD.search(word[1]))):
        joined = " ".join(quoted or plain for quoted, plain in run)
        parts.append(_code_span(joined) if kind is True else joined)
    text = " ".join(parts)
    return _LIST_MARKER.sub(r"\1\\\2", text)
