"""Reading samples from files. Nothing is unpickled."""

from __future__ import annotations

import base64
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import ValueInfoProto, numpy_helper

from amp import files
from amp.errors import InputError, one_line
from amp.samples.archives import member_name, read_arrays, read_npy
from amp.samples.raw_files import medium_of

SOURCE_FILE = "source.json"
"""Beside recorded samples: which model they are for."""

_SUFFIXES = (".npz", ".npy", ".json")
_KINDS = ".npz or .npy files, test_data_set_* folders or Polygraphy's JSON"
_CORRUPT = (
    ValueError,
    TypeError,
    EOFError,
    LookupError,
    OverflowError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    DecodeError,
)


def samples_in(folder: Path) -> list[Path]:
    """The files, or folders of .pb files, that are the samples in a folder."""
    # Hidden files are passed over: macOS leaves a "._" twin beside each file on foreign disks.
    visible = [child for child in folder.iterdir() if not child.name.startswith(".")]
    found = [folder] if any(folder.glob("input_*.pb")) else []
    found += [child for child in visible if child.is_dir() and child.name.startswith("test_data_set_")]
    found += [child for child in visible if child.suffix.lower() in (".npz", ".npy") and child.is_file()]
    found = found or [child for child in visible if child.suffix.lower() == ".json" and child.is_file()]
    return sorted(found, key=lambda child: re.sub(r"\d+", lambda digits: digits[0].zfill(12), child.name))


def others_in(folder: Path, inputs: Sequence[ValueInfoProto]) -> tuple[list[Path], dict[str, list[str]]]:
    """Beside `samples_in`: the JSON files that name the model's inputs, and all the rest, by why it is not read."""
    known, samples, unread = {*samples_in(folder), folder / SOURCE_FILE}, [], dict[str, list[str]]()
    for child in sorted(set(folder.iterdir()) - known):
        if child.name.startswith(".") or (folder in known and re.fullmatch(r"(in|out)put_\d+\.pb", child.name)):
            continue
        if child.suffix.lower() == ".json" and {value.name for value in inputs}.intersection(_arrays_named_in(child)):
            samples.append(child)
        else:
            why = "a folder within is read only if it is given too" if child.is_dir() else f"samples are {_KINDS}"
            unread.setdefault(why, []).append(child.name)
    return samples, unread


def _arrays_named_in(path: Path) -> list[str]:
    """The names in a JSON file's first feed; none if it holds no arrays, as a report or a configuration does."""
    try:
        stored = files.parse(path, json.loads)
    except InputError:
        return []
    first = stored[0] if isinstance(stored, list) and stored else stored
    is_feed = isinstance(first, dict) and not any(isinstance(value, str) for value in first.values())
    return list(first) if is_feed else []


def sample_paths(path: Path) -> list[Path]:
    """The samples that `path` stands for."""
    try:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        found = samples_in(path) if path.is_dir() else [path]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if not found:
        raise InputError(f"{path}: no samples here; expected texts, pictures, sounds, {_KINDS}")
    return found


def files_of_samples(path: Path) -> list[Path]:
    """The files that may be read when `path` is given, so that none of them is overwritten."""
    if not files.is_folder(path):
        return [path]
    found = [child for child in path.rglob("*") if child.suffix.lower() in (".npz", ".npy", ".pb") or medium_of(child)]
    found += [*path.rglob(SOURCE_FILE), *filter(_arrays_named_in, path.glob("*.json"))]
    with suppress(InputError):
        found += sample_paths(path)
    return found


def read_samples(path: Path, inputs: Sequence[ValueInfoProto]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each sample, with the name by which errors refer to it."""
    for source in sample_paths(path):
        try:
            samples = _read(source, inputs)
        except OSError as error:
            raise InputError(f"{source}: {error.strerror or one_line(error)}") from error
        except MemoryError as error:
            raise InputError(f"{source}: there is not enough memory to read it") from error
        except _CORRUPT as error:
            raise InputError(f"{source}: cannot be read as a sample: {one_line(error, 160)}") from error
        for index, sample in enumerate(samples):
            yield (f"{source}[{index}]" if len(samples) > 1 else str(source)), sample


def _read(path: Path, inputs: Sequence[ValueInfoProto]) -> list[dict[str, Any]]:
    if path.is_dir():
        return [_test_data_set(path, inputs)]
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: not a kind of sample that amp reads; use .txt, pictures, sounds, {_KINDS}")
    if not path.stat().st_size:
        raise InputError(f"{path}: the file is empty")
    if path.suffix.lower() == ".json":
        return _polygraphy(path)
    with path.open("rb") as file:
        return [_with_sequences(read_arrays(file, path.stat().st_size), inputs)]


def _with_sequences(arrays: dict[str, Any], inputs: Sequence[ValueInfoProto]) -> dict[str, Any]:
    """Gather the tensors NAME[0], NAME[1] and so on of each input that is a sequence."""
    for value in inputs:
        members: list[Any] = []
        while not value.type.HasField("tensor_type") and member_name(value.name, len(members)) in arrays:
            members.append(arrays.pop(member_name(value.name, len(members))))
        if members:
            arrays[value.name] = members
    return arrays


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
        content = base64.b64decode(value["array"])
        return read_npy(io.BytesIO(content), len(content))

    return [{name: decode(value) for name, value in feed.items()} for feed in feeds]
