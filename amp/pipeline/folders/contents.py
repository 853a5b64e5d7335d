"""Sorting the files of a folder into models to convert, files to copy, and the rest."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from amp import files
from amp.choices import Verdict
from amp.errors import InputError
from amp.model.load import belongs_to
from amp.model.outline import Outline, outline
from amp.samples.recordings import Source

_OTHER_WEIGHTS = re.compile(
    r".*\.(safetensors(\.index\.json)?|pt|pth|ckpt|h5|msgpack|ot|gguf|tflite|ort|mlmodel|onnx[._]data(_\d+)?)"
    r"|.*\.onnx\.[0-9a-f]{12}\.data|((diffusion_)?pytorch|openvino)_.*\.(bin|bin\.index\.json|xml)"
)
_VARIANT_NAME = re.compile(r".+[._-](b?fp?16|u?int[48]|q\d(f16)?|bnb4|quantized|qu?int8_\w+)")
_START_OF_A_REPORT = re.compile(rf'"amp-report"|<testsuites .*name="amp"|(<title>|\A##? )({"|".join(Verdict)}): ')


@dataclass
class Contents:
    models: list[Outline] = field(default_factory=list)
    variants: list[Outline] = field(default_factory=list)
    """Models that are 16-bit or quantised already."""
    companions: list[Path] = field(default_factory=list)
    """Configuration, tokenizers and whatever else an application may load."""
    other_weights: list[Path] = field(default_factory=list)
    """The same models for other runtimes."""

    @property
    def files(self) -> list[Path]:
        of_models = [file for model in (*self.models, *self.variants) for file in model.files]
        return [*of_models, *self.companions, *self.other_weights]


def contents_of(folder: Path, passed_over: Collection[Path]) -> Contents:
    """`passed_over` holds the run's samples and outputs, which may lie in the folder too."""
    found, contents = list(_files_in(folder, {os.path.realpath(path) for path in passed_over})), Contents()
    for path in found:
        if path.suffix.lower() == ".onnx":
            model = outline(path)
            # A clone often has only some of its files fetched, and the rest as Git LFS pointers.
            is_variant = model.variant or (model.problem and _VARIANT_NAME.fullmatch(path.stem))
            (contents.variants if is_variant else contents.models).append(model)
    if not contents.models:
        only = f", only {len(contents.variants)} that are 16-bit or quantised" if contents.variants else ""
        raise InputError(f"{folder}: there is no fp32 .onnx model in this folder{only}")
    of_models = set(contents.files)
    for path in found:
        if path not in of_models:
            is_weights = _OTHER_WEIGHTS.fullmatch(path.name.lower())
            (contents.other_weights if is_weights else contents.companions).append(path)
    return contents


def is_earlier_output(path: Path) -> bool:
    """Whether `path` may be written though it lies in the folder. Anything else there is one of the inputs."""
    if files.is_folder(path):
        return all(outline(model).variant for model in path.rglob("*.onnx"))
    with suppress(OSError), path.open(errors="replace") as file:
        return bool(_START_OF_A_REPORT.search(file.read(1000)))
    return False


def check_copyable(path: Path, folder: Path, model: Path) -> None:
    """A link must not bring a file from elsewhere into a result that may be published."""
    if not belongs_to(model, path, folder):
        raise InputError(f"{path}: this link leads outside the folder; put a copy in its place, or remove it")
    if not path.is_file():
        raise InputError(f"{path}: cannot be copied: it is not a regular file")


def _files_in(folder: Path, passed_over: set[str], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Hidden files, such as `.git`, are no part of a model. Nor is a recording, which holds the user's data."""
    if above and Source.read(folder):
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
