"""The folder that `amp.record` writes: a folder of samples for each model, and which model each is for."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from amp import files
from amp.errors import InputError
from amp.model.outline import outline
from amp.samples.files import SOURCE_FILE, samples_in

_FORMAT, _VERSION = "amp-recording", 1
_NOTICE = "These samples hold the data that the application was given. Share them only as you would share that data."


@dataclass(frozen=True)
class Source:
    """The model that samples were recorded from: its file, unless the session was made from bytes, and its hash."""

    path: str = ""
    sha256: str = ""

    def write(self, folder: Path) -> None:
        sha256 = self.sha256
        with suppress(InputError):  # the application may have removed the file
            sha256 = sha256 or files.digest(Path(self.path))
        record = {"format": _FORMAT, "version": _VERSION, "path": self.path, "sha256": sha256, "notice": _NOTICE}
        files.write(folder / SOURCE_FILE, f"{json.dumps(record, indent=2)}\n".encode())

    def is_same(self, other: Source | None) -> bool:
        """New weights under the same path are the same model."""
        return other is not None and self.path == other.path and bool(self.path or self.sha256 == other.sha256)

    @classmethod
    def read(cls, folder: Path) -> Source | None:
        """None for a folder that was filled by hand."""
        path = folder / SOURCE_FILE
        with files.reading(path):
            if not path.is_file() or _FORMAT.encode() not in path.read_bytes():  # then it is the user's own
                return None
        record = files.parse(path, json.loads)
        if not isinstance(record, dict) or record.get("format") != _FORMAT:
            return None
        if record.get("version") != _VERSION:
            raise InputError(f"{path}: version {record.get('version')!r} is unknown; this amp reads version {_VERSION}")
        return cls(str(record.get("path", "")).replace("\0", ""), str(record.get("sha256", "")))


def recordings_in(root: object) -> list[Path]:
    """The folders in `root` that each hold the samples of one model. There are none if it is no folder."""
    with suppress(OSError):  # reading the samples will say what is wrong
        if isinstance(root, Path) and root.is_dir():
            folders = [child for child in root.iterdir() if child.is_dir() and not child.name.startswith(".")]
            if samples_in(root):  # then other folders may be anything, such as samples that are held out
                folders = [folder for folder in folders if (folder / SOURCE_FILE).is_file()]
            return sorted(filter(samples_in, folders))
    return []


def samples_for(source: Any, model: Path) -> list[Any]:
    """Of a recording, a model gets its own part. Any other samples are for every model."""
    recordings = recordings_in(source)
    return [*samples_in(source), *recordings_of(model, recordings)] if recordings else [source]


def recordings_of(model: Path, recordings: Sequence[Path]) -> list[Path]:
    """Those that were recorded from this model, and those that were filled by hand and are named after it."""
    sources = {recording: Source.read(recording) for recording in recordings}
    by_hand = [each for each, source in sources.items() if source is None and each.name == model.stem]
    recorded = {each: source for each, source in sources.items() if source and _is_from(source, model)}
    # Several models may share a name, as `unet/model.onnx` and `vae/model.onnx` do.
    closest = [each for each, source in recorded.items() if _has_same_folder(source, model)] or [*recorded]
    return [*(each for each in by_hand if not (closest and holds_models(each))), *closest]


def caveats_on_recordings(data: Path, model: Path) -> Iterator[str]:
    """What to tell the user of the recordings that `model` gets from `data`, where they may be another model's."""
    for recording in filter(files.is_folder, samples_for(data, model)):
        source = Source.read(recording)
        if source and source.path and not _is_from(source, model):  # the user has named this very recording
            yield f"the samples in {recording} were recorded from another model, {source.path}"
        elif source and not (source.sha256 or os.path.lexists(source.path) or _has_same_folder(source, model)):
            yield f"the samples in {recording} were recorded from {source.path}, which is gone; is this that model?"


def holds_models(folder: Path) -> bool:
    return any(path.suffix.lower() == ".onnx" for path in folder.iterdir())


def _is_from(source: Source, model: Path) -> bool:
    recorded = Path(source.path)
    if files.is_among(model, [recorded]):
        return True
    if source.path and recorded.name != model.name:
        return False
    if source.sha256 and os.path.isfile(model) and source.sha256 == files.digest(model):  # noqa: PTH113
        return True
    if not source.path:
        return False
    # In another checkout, new weights have neither the path nor the hash. A conversion never has.
    is_elsewhere = not os.path.lexists(recorded) and (_has_same_folder(source, model) or not source.sha256)
    return is_elsewhere or outline(model).is_16_bit


def _has_same_folder(source: Source, model: Path) -> bool:
    return Path(source.path).parent.name == files.absolute(model).parent.name
