"""Finding the texts, pictures and sounds among what `--data` names."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path

from amp import files


class Medium(StrEnum):
    TEXT = "text"
    PICTURES = "pictures"
    SOUND = "sound"


_SUFFIXES = {
    Medium.TEXT: (".txt", ".tsv"),
    Medium.PICTURES: (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    Medium.SOUND: (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff"),
}


def medium_of(path: Path) -> Medium | None:
    return next((medium for medium, suffixes in _SUFFIXES.items() if path.suffix.lower() in suffixes), None)


def files_below(path: Path) -> list[Path]:
    """The file itself, or the visible files of a folder and of its subfolders, which often stand for classes."""
    if not files.is_folder(path):
        return [path]
    found = (child for child in path.rglob("*") if child.is_file())
    return sorted(child for child in found if not any(part[0] == "." for part in child.relative_to(path).parts))


def is_raw(source: object) -> bool:
    """In a folder of tensors, a text file is a remark on them. In one of pictures or sounds, JSON holds labels."""
    if not isinstance(source, Path):
        return False
    found = files_below(source)
    media, suffixes = {medium_of(path) for path in found} - {None}, {path.suffix.lower() for path in found}
    tensors = {".npz", ".npy", ".pb", *([".json"] if media == {Medium.TEXT} else [])}
    return bool(media) and not suffixes & tensors
