"""Sorting the files of a folder into models to convert, files to copy, and the rest."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from amp import files
from amp.errors import InputError
from amp.model.load import belongs_to
from amp.model.outline import Outline, outline
from amp.model.replacing import is_converted_model, is_report
from amp.samples.files import SOURCE_FILE
from amp.samples.recordings import Source, holds_models

_OTHER_WEIGHTS = re.compile(
    r".*\.(safetensors(\.index\.json)?|pt|pth|ckpt|h5|msgpack|ot|gguf|tflite|ort|mlmodel|onnx[._]data(_\d+)?)"
    r"|.*\.onnx\.[0-9a-f]{12}\.data|((diffusion_)?pytorch|openvino)_.*\.(bin|bin\.index\.json|xml)"
)
_VARIANT_NAME = re.compile(r".+[._-](b?fp?16|u?int[48]|q\d(f16)?|bnb4|quantized|qu?int8_\w+)")


@dataclass
class Contents:
    models: list[Outline] = field(default_factory=list)
    variants: list[Outline] = field(default_factory=list)
    """Models that are 16-bit or quantised already."""
    companions: list[Path] = field(default_factory=list)
    """Configuration, tokenizers and whatever else an application may load."""
    other_weights: list[Path] = field(default_factory=list)
    """The same models for other runtimes."""
    samples: list[Path] = field(default_factory=list)

    @property
    def files(self) -> list[Path]:
        of_models = [file for model in (*self.models, *self.variants) for file in model.files]
        return [*of_models, *self.companions, *self.other_weights, *self.samples]


def contents_of(folder: Path, passed_over: Collection[Path]) -> Contents:
    """`passed_over` holds what earlier runs have written into the folder. amp's reports are passed over anyway."""
    found, contents = list(_files_in(folder, {os.path.realpath(path) for path in passed_over})), Contents()
    outlines = [outline(path) for path in found if path.suffix.lower() == ".onnx"]
    data_files = {file for model in outlines for file in model.files[1:]}
    for model in outlines:
        # A clone often has only some of its files fetched, and the rest as Git LFS pointers.
        is_variant = model.variant or (model.problem and _VARIANT_NAME.fullmatch(model.path.stem))
        if model.path not in data_files:  # which may have any name
            (contents.variants if is_variant else contents.models).append(model)
    of_models = set(contents.files)
    for path in (path for path in found if path not in of_models):
        if _OTHER_WEIGHTS.fullmatch(path.name.lower()):
            contents.other_weights.append(path)
        elif _is_sample(path, outlines):
            contents.samples.append(path)
        elif not is_report(path):
            contents.companions.append(path)
    return contents


def is_earlier_output(folder: Path) -> bool:
    """Whether a subfolder holds a result, and no originals. Any other subfolder is a part of the input."""
    models = [path for path in folder.rglob("*") if path.suffix.lower() == ".onnx"]
    return any(map(is_converted_model, models)) and all(outline(model).variant for model in models)


def _is_sample(path: Path, models: Collection[Outline]) -> bool:
    """Whether it is known by its place or its content, though the run does not name it."""
    if path.parent.name.startswith("test_data_set_"):
        return True
    if path.name == SOURCE_FILE:
        return Source.read(path.parent) is not None
    if path.suffix.lower() != ".npz" or not path.is_file():
        return False
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = {name.removesuffix(".npy") for name in archive.namelist()}
        return Source.read(path.parent) is not None or any(names and names <= model.inputs for model in models)
    return False


def check_copyable(path: Path, folder: Path, model: Path) -> None:
    """A link must not bring a file from elsewhere into a result that may be published."""
    if not belongs_to(model, path, folder):
        raise InputError(f"{path}: this link leads outside the folder; put a copy in its place, or remove it")
    if not path.is_file():
        raise InputError(f"{path}: cannot be copied: it is not a regular file")


def _files_in(folder: Path, passed_over: set[str], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Hidden files, such as `.git`, are no part of a model. Nor is a recording, which holds the user's data."""
    if above and Source.read(folder) and not holds_models(folder):
        return
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from error
    for child in children:
        if child.name.startswith(".") or child.name == "__pycache__" or os.path.realpath(child) in passed_over:
            continue
        if not child.is_dir():
            yield child
        elif not files.is_among(child, (*above, folder)):  # a link may lead back up
            yield from _files_in(child, passed_over, (*above, folder))
