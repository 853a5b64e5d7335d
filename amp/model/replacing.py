"""The one way in which outputs replace files: checked, and renamed, while their folders are locked.

No output may replace an input, or the weights of a model that stays. The same check runs before the long work
too, but only under the lock does it hold against another run.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from amp import files
from amp.choices import Verdict
from amp.errors import InputError
from amp.model.load import data_names_in

# A model begins with its IR version, and then another of its first fields.
_START_OF_A_MODEL = re.compile(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]")
_START_OF_A_REPORT = re.compile(
    rf'"amp-report"|<testsuites .*name="amp"|(<title>|\A##? )({"|".join(Verdict)}|inspected): '.encode()
)
_CHUNK_BYTES = 1 << 20


class NotOurs(InputError):
    def __init__(self, path: Path, what: str) -> None:
        super().__init__(f"{path}: cannot write: it is {what}; remove it, or choose another name")


def check_outputs(paths: Collection[Path], protected: Collection[Path], data_files: Collection[Path] = ()) -> None:
    """`paths` are written together. `data_files` are those among them that will hold weights under a fixed name."""
    for path in paths:
        files.check_replaceable(path, protected)
    # A model whose data file is missing would take a new one of that name for its own.
    risky = [path for path in paths if path in data_files or (path.exists() and not _holds_no_weights(path))]
    for path, model in needed_by_others(risky, paths).items():
        raise InputError(f"{path}: cannot write: it holds the weights of {model}; choose another name")


@contextmanager
def replacing(
    paths: Collection[Path], protected: Collection[Path], data_files: Collection[Path] = ()
) -> Iterator[None]:
    """Rename drafts to `paths` inside this block."""
    with ExitStack() as locks:
        for folder, path in sorted({os.path.realpath(path.parent): path for path in paths}.items()):
            with files.writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                locks.enter_context(files.locked(Path(folder)))
        check_outputs(paths, protected, data_files)
        yield


def write_output(path: Path, content: bytes, protected: Collection[Path] = ()) -> None:
    with files.draft(path) as (temporary, file):
        file.write(content)
        files.complete(file)
        with replacing([path], protected):
            temporary.replace(path)


def needed_by_others(paths: Collection[Path], replaced: Iterable[Path]) -> dict[Path, Path]:
    """Those of `paths` in which a model that is not `replaced` has its weights, each with that model."""
    leaving = set(map(_place_of, replaced))
    needed = {}
    for model in _models_near({path.parent for path in paths}):
        # A link to a model that is replaced will lead to the new one.
        if _place_of(model) in leaving or Path(os.path.realpath(model)) in leaving or not contains(model, b"location"):
            continue
        data_files = [model.parent / name for name in data_names_in(model) if "\0" not in name]
        places = set(map(_place_of, data_files))
        needed.update({path: model for path in paths if _place_of(path) in places or files.is_among(path, data_files)})
    return needed


def is_converted_model(path: Path) -> bool:
    return bool(_START_OF_A_MODEL.match(_head(path))) and contains(path, b"amp.plan")


def is_report(path: Path) -> bool:
    return bool(_START_OF_A_REPORT.search(_head(path)))


def is_plan(path: Path) -> bool:
    return b'"amp-plan"' in _head(path)


def _holds_no_weights(path: Path) -> bool:
    """This spares the usual run a search through its neighbours."""
    return bool(_START_OF_A_MODEL.match(_head(path))) or is_report(path) or is_plan(path)


def _models_near(folders: Collection[Path]) -> Iterator[Path]:
    """A model's data lies beside it or below it. Beside it, a kept copy may have any name, such as `best.bak`."""
    above = {parent for folder in folders for parent in Path(os.path.realpath(folder)).parents}
    for folder in (*folders, *above):
        with suppress(OSError):
            for path in folder.iterdir():
                if files.is_temporary(path):  # another run's draft
                    continue
                if path.suffix.lower() == ".onnx" or (folder in folders and _START_OF_A_MODEL.match(_head(path))):
                    yield path


def _place_of(path: Path) -> Path:
    """The entry in its folder, whichever way leads there."""
    return Path(os.path.realpath(path.parent), path.name)


def _head(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():  # a pipe would block
            with path.open("rb") as file:
                return file.read(1000)
    return b""


def contains(path: Path, text: bytes) -> bool:
    """Far cheaper than parsing a model that holds its weights."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                tail = b""
                while chunk := file.read(_CHUNK_BYTES):
                    if text in tail + chunk:
                        return True
                    tail = chunk[-len(text) :]
    return False
