"""Reading and writing files so that a failure names its cause and loses nothing."""

from __future__ import annotations

import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

from amp.errors import InputError, one_line

PathLike = str | os.PathLike[str]
_Parsed = TypeVar("_Parsed")


class WouldOverwriteInput(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path}: cannot write: it is one of the inputs; choose another name")


def no_temporary_space(error: OSError) -> InputError:
    return InputError(f"{tempfile.gettempdir()}: cannot write: {error.strerror}; set TMPDIR")


def parse(path: Path, parser: Callable[[str], _Parsed]) -> _Parsed:
    """Parse a UTF-8 text file, with or without a byte order mark."""
    try:
        return parser(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except ValueError as error:
        raise InputError(f"{path}: {one_line(error)}") from error


@contextmanager
def draft(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file beside `path`, removed on leaving unless `publish` has renamed it."""
    temporary = path.with_name(f".amp-{secrets.token_hex(6)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                yield temporary, file
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror}") from error


def publish(temporary: Path, file: BinaryIO, path: Path) -> None:
    file.flush()
    os.fsync(file.fileno())
    file.close()
    temporary.replace(path)


def write(path: Path, content: bytes) -> None:
    """Replace `path` in one step: a reader, or a crash, sees the old content or the new."""
    with draft(path) as (temporary, file):
        file.write(content)
        publish(temporary, file, path)


def check_writable(path: Path, protected: frozenset[Path] = frozenset()) -> None:
    """Refuse an output before the long work starts. `protected` holds the files that were read."""
    if path.is_dir():
        raise InputError(f"{path}: cannot write: it is a folder")
    if path.exists() and any(source.exists() and path.samefile(source) for source in protected):
        raise WouldOverwriteInput(path)
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: cannot write: it is not a regular file")
    with draft(path):
        pass
