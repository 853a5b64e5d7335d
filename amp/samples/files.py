"""Reading samples from files. Nothing is unpickled."""

from __future__ import annotations

import base64
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ValueInfoProto, numpy_helper

from amp import files
from amp.errors import InputError, one_line

UNNAMED = "arr_0"
"""numpy's name for an array that was saved without one."""

_SUFFIXES = (".npz", ".npy", ".json")
_KINDS = ".npz or .npy files, test_data_set_* folders or Polygraphy's JSON"
_CORRUPT = (ValueError, TypeError, EOFError, KeyError, zipfile.BadZipFile, zlib.error, DecodeError)


def sample_paths(path: Path) -> list[Path]:
    """The files, or folders of .pb files, that `path` stands for."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir() or any(path.glob("input_*.pb")):
        return [path]
    # Hidden files are passed over: macOS leaves a "._" twin beside each file on foreign disks.
    visible = [child for child in path.iterdir() if not child.name.startswith(".")]
    found = [child for child in visible if child.is_dir() and child.name.startswith("test_data_set_")]
    for suffixes in (_SUFFIXES[:2], _SUFFIXES[2:]):
        found = found or [child for child in visible if child.suffix.lower() in suffixes]
    if not found:
        raise InputError(f"{path}: no samples here; expected {_KINDS}")
    return sorted(found, key=lambda child: re.sub(r"\d+", lambda digits: digits[0].zfill(12), child.name))


def read_samples(path: Path, inputs: Sequence[ValueInfoProto]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each sample, with the name by which errors refer to it."""
    for source in sample_paths(path):
        try:
            samples = _read(source, inputs)
        except OSError as error:
            raise InputError(f"{source}: {error.strerror or one_line(error)}") from error
        except _CORRUPT as error:
            pickled = "pickle" in str(error)
            cause = "not plain arrays, and amp unpickles nothing" if pickled else one_line(error, 160)
            raise InputError(f"{source}: cannot be read as a sample: {cause}") from error
        for index, sample in enumerate(samples):
            yield (f"{source}[{index}]" if len(samples) > 1 else str(source)), sample


def _read(path: Path, inputs: Sequence[ValueInfoProto]) -> list[dict[str, Any]]:
    if path.is_dir():
        return [_test_data_set(path, inputs)]
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: not a kind of sample that amp reads; use {_KINDS}")
    if not path.stat().st_size:
        raise InputError(f"{path}: the file is empty")
    if path.suffix.lower() == ".json":
        return _polygraphy(path)
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        return [{UNNAMED: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)]


def _test_data_set(folder: Path, inputs: Sequence[ValueInfoProto]) -> dict[str, Any]:
    sample: dict[str, Any] = {}
    for index in range(len(list(folder.glob("input_*.pb")))):
        content = (folder / f"input_{index}.pb").read_bytes()
        declared = inputs[index] if index < len(inputs) else ValueInfoProto(name=f"input_{index}")
        if declared.type.HasField("sequence_type"):
            sample[declared.name] = numpy_helper.to_list(onnx.SequenceProto.FromString(content))
        elif declared.type.HasField("optional_type"):
            sample[declared.name] = numpy_helper.to_optional(onnx.OptionalProto.FromString(content))
        else:
            tensor = onnx.TensorProto.FromString(content)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                raise InputError(f"{folder}: input_{index}.pb keeps its values in another file")
            is_known = any(tensor.name == value.name for value in inputs)
            sample[tensor.name if is_known else declared.name] = numpy_helper.to_array(tensor)
    return sample


def _polygraphy(path: Path) -> list[dict[str, Any]]:
    """A list of feeds, in which an array is a base64 .npy, or plain nested lists."""
    stored = files.parse(path, json.loads)
    feeds = stored if isinstance(stored, list) else [stored]
    if not all(isinstance(feed, dict) for feed in feeds):
        raise InputError(f"{path}: expected a list of objects that map input names to arrays")

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return np.load(io.BytesIO(base64.b64decode(value["array"])), allow_pickle=False)

    return [{name: decode(value) for name, value in feed.items()} for feed in feeds]
