"""The folder that `amp.record` writes: a folder of samples for each model, and which model each is for."""

from __future__ import annotations

import filecmp
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from amp import files
from amp.errors import InputError
from amp.model.outline import Outline, outline
from amp.samples.files import SOURCE_FILE, samples_in

_FORMAT, _VERSION = "amp-recording", 1
_NOTICE = "These samples hold the data that the application was given. Share them only as you would share that data."
_CERTAIN = 1000


@dataclass(frozen=True)
class Source:
    """The model that samples were recorded from: its file, or for a session made from bytes, their hash."""

    path: str = ""
    sha256: str = ""

    def write(self, folder: Path) -> None:
        record = {"format": _FORMAT, "version": _VERSION, **asdict(self), "notice": _NOTICE}
        files.write(folder / SOURCE_FILE, f"{json.dumps(record, indent=2)}\n".encode())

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


def samples_for(source: Any, models: Sequence[Path], index: int) -> list[Any]:
    """Of a recording, the model at `index` gets its own part. Any other samples are for every model."""
    recordings = recordings_in(source)
    if not recordings:
        return [source]
    return [*samples_in(source), *assign(recordings, models)[index]]


def assign(recordings: Sequence[Path], models: Sequence[Path]) -> list[list[Path]]:
    """The recordings of each model.

    Files may have moved since they were recorded, and may share a name, as `unet/model.onnx` and
    `vae/model.onnx` do. So a model and a recording belong together if neither has a closer match, and the
    recorded model is not to be found elsewhere.
    """
    candidates = [_Candidate(model) for model in models]
    closeness = {}
    for recording in recordings:
        source = Source.read(recording)
        closeness[recording] = [candidate.closeness(recording, source) for candidate in candidates]
    assigned = []
    for index in range(len(models)):
        own = {recording: row[index] for recording, row in closeness.items() if 0 < row[index] == max(row)}
        assigned.append([each for each in own if own[each] == max(own.values()) or _is_filled_by_hand(each)])
    return assigned


def doubts_on_recordings(source: Path, model: Path) -> Iterator[str]:
    """What to tell the user of the recordings that `model` gets from `source`, where they may be another model's."""
    for recording in filter(files.is_folder, samples_for(source, [model], 0)):
        origin = Source.read(recording)
        if origin is None or not origin.path:
            continue
        recorded, candidate = Path(origin.path), _Candidate(model)
        if rival := candidate.rival(origin):  # the user has named this very recording
            yield f"the samples in {recording} were recorded from another model, {rival}"
        elif not candidate.original_of(origin) and recorded.parent.name != files.absolute(model).parent.name:
            yield f"the samples in {recording} were recorded from {recorded}, which is gone; is this that model?"


def holds_models(folder: Path) -> bool:
    return any(path.suffix.lower() == ".onnx" for path in folder.iterdir())


def _is_filled_by_hand(recording: Path) -> bool:
    return Source.read(recording) is None and not holds_models(recording)


@dataclass
class _Candidate:
    path: Path

    def closeness(self, recording: Path, source: Source | None) -> int:
        by_name = int(recording.name == self.path.stem)
        if source is None:
            return by_name
        if source.sha256:
            return _CERTAIN if source.sha256 == self._sha256 else by_name
        if files.is_among(self.path, [Path(source.path)]):
            return _CERTAIN
        recorded, own = PurePosixPath(source.path).parts, files.absolute(self.path).parts
        shared = 0  # how many parts the two paths end with alike
        while shared < min(len(recorded), len(own)) and recorded[-1 - shared] == own[-1 - shared]:
            shared += 1
        if not shared:
            return by_name  # the user has renamed the recording for this model
        return 0 if self.rival(source) else shared

    def original_of(self, source: Source) -> Path | None:
        """The recorded model, where it was, or where it has moved along with this one from another folder."""
        recorded, own = PurePosixPath(source.path).parts, files.absolute(self.path).parts
        depths = range(min(len(recorded), len(own)) - 1, 1, -1)
        places = [Path(source.path), *(Path(*own[:-depth], *recorded[-depth:]) for depth in depths)]
        return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113, which never raises

    def rival(self, source: Source) -> Path | None:
        """The recorded model, unless this one is that file, a copy of it, or may be its conversion."""
        found = self.original_of(source)
        if found is None or files.is_among(self.path, [found]):
            return None
        this = outline(self.path)
        return None if this.problem or this.is_16_bit or _are_copies(this, outline(found)) else found

    @cached_property
    def _sha256(self) -> str | None:
        with suppress(OSError), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
        return None


def _are_copies(one: Outline, other: Outline) -> bool:
    with suppress(OSError):
        pairs = zip(one.files, other.files, strict=False)
        return all(filecmp.cmp(first, second, shallow=False) for first, second in pairs)
    return False
