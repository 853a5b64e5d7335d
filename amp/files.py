"""Reading and writing files so that a failure names its cause and loses nothing."""

from __future__ import annotations

import errno
import hashlib
import os
import re
import stat
import tempfile
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from amp.errors import InputError, one_line

PathLike = str | os.PathLike[str]
_Parsed = TypeVar("_Parsed")
_OF_THE_SURROUNDINGS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class WouldOverwriteInput(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path}: cannot write: it is one of the inputs; choose another name")


def no_temporary_space(error: OSError) -> InputError:
    folder = tempfile.tempdir or os.environ.get("TMPDIR", "the temporary folder")  # gettempdir() itself may raise
    return InputError(f"{folder}: cannot write: {error.strerror}; set TMPDIR")


def parse(path: Path, parser: Callable[[str], _Parsed]) -> _Parsed:
    """Parse a UTF-8 text file, with or without a byte order mark."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return parser(text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except RecursionError as error:
        raise InputError(f"{path}: its brackets nest too deeply") from error
    except tomllib.TOMLDecodeError as error:
        # The line is quoted, which shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        raise InputError(f"{path}: {one_line(error)}" + (f": {line[:120]!r}" if line else "")) from error
    except ValueError as error:
        raise InputError(f"{path}: {one_line(error)}") from error


def temporary_name() -> str:
    return f".amp-{os.urandom(6).hex()}.tmp"


def is_temporary(path: Path) -> bool:
    return path.name.startswith(".amp-") and path.suffix == ".tmp"


def explained(error: OSError) -> InputError:
    """What the system refused, for an error that nothing nearer to its cause has worded."""
    if _working_folder_is_gone(error):
        was = os.environ.get("PWD", ".")
        return InputError(f"{was}: the working folder has been deleted; change to another, or give absolute paths")
    where = f"{error.filename}: " if isinstance(error.filename, str | os.PathLike) else ""
    return InputError(f"{where}{error.strerror or one_line(error)}")


@contextmanager
def blaming_the_surroundings() -> Iterator[None]:
    """A full disk and the like become an InputError. Any other OSError may come from the caller's own functions."""
    try:
        yield
    except OSError as error:
        if error.errno in _OF_THE_SURROUNDINGS or _working_folder_is_gone(error):
            raise explained(error) from error
        raise


def _working_folder_is_gone(error: OSError) -> bool:
    return isinstance(error, FileNotFoundError) and not absolute(Path()).is_absolute()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or one_line(error)}") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal into an error that names `path`, without any hidden folder that it is built in."""
    try:
        yield
    except OSError as error:
        if _working_folder_is_gone(error) and not path.is_absolute():
            raise explained(error) from error
        shown = Path(*(part for part in path.parts if not is_temporary(Path(part))))
        raise InputError(f"{shown}: cannot write: {error.strerror or one_line(error)}") from error


@contextmanager
def draft(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file beside `path`, removed on leaving unless it has been renamed."""
    temporary = path.with_name(temporary_name())
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                yield temporary, file
        finally:
            temporary.unlink(missing_ok=True)


def complete(file: BinaryIO) -> None:
    """Close a draft with its content on the disk, ready to be renamed."""
    file.flush()
    os.fsync(file.fileno())
    file.close()


def write(path: Path, content: bytes) -> None:
    """Replace `path` in one step: a reader, or a crash, sees the old content or the new."""
    with draft(path) as (temporary, file):
        file.write(content)
        complete(file)
        temporary.replace(path)


def replace_together(moves: Sequence[tuple[Path, Path]]) -> None:
    """Rename each draft to its destination: all of them, or after an error none.

    A file may refer to those before it in `moves`. The old files leave in reverse order before any new one
    arrives, so that even a kill never leaves a file beside another version of what it refers to.
    """
    set_aside = {path: path.with_name(temporary_name()) for _, path in moves}
    try:
        for _, path in reversed(moves):
            if os.path.lexists(path):
                path.replace(set_aside[path])
        for temporary, path in moves:
            temporary.replace(path)
    except BaseException:
        for temporary, path in reversed(moves):
            if not temporary.exists():
                path.unlink()
        for path, old in set_aside.items():
            if os.path.lexists(old):
                old.replace(path)
        raise
    for old in set_aside.values():
        old.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait until no other run is replacing files in `folder`. The system frees the lock of a run that is killed."""
    from filelock import FileLock  # which is slow to import

    with FileLock(folder / ".amp-lock.tmp") as lock:
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, filelock removes it
                Path(lock.lock_file).unlink()


def digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def absolute(path: Path) -> Path:
    """Unlike `Path.absolute`, this does not raise if the working folder has been deleted."""
    try:
        return path.absolute()
    except OSError:
        return path


def is_folder(path: PathLike) -> bool:
    """Unlike `Path.is_dir`, this does not raise on a name that is too long, or in a folder that cannot be read."""
    return os.path.isdir(path)  # noqa: PTH112


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Whether the file at `path` is one of `others`, under any name or link."""
    real = Path(os.path.realpath(path))  # which also sees through a `..` after a folder that is yet to be made
    if not os.path.lexists(real):
        return False
    for other in others:
        with suppress(OSError):
            if real.samefile(other):
                return True
    return False


def check_replaceable(path: Path, protected: Iterable[Path] = ()) -> None:
    """Refuse an output before the long work starts. `protected` holds the files that the run reads."""
    with writing(path), suppress(FileNotFoundError):
        mode = Path(os.path.realpath(path)).stat().st_mode
        if stat.S_ISDIR(mode):
            raise InputError(f"{path}: cannot write: it is a folder")
        if is_among(path, protected):
            raise WouldOverwriteInput(path)
        if not stat.S_ISREG(mode):
            raise InputError(f"{path}: cannot write: it is not a regular file")


def check_writable(path: Path, protected: Iterable[Path] = ()) -> None:
    """As `check_replaceable`, and its folder is made and tried."""
    check_replaceable(path, protected)
    with draft(path):
        pass


def check_folder(folder: Path) -> None:
    """Make a folder for outputs, and try it."""
    with writing(folder):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder}: cannot write: it is a file, and a folder is needed")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
