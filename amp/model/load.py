"""Reading a model, and refusing one that cannot be used."""

from __future__ import annotations

import math
import os
import stat
import warnings
from dataclasses import replace
from pathlib import Path, PurePath

import onnx
from google.protobuf import json_format, message, text_format
from onnx import ModelProto, TensorProto, helper, numpy_helper

from amp.errors import InputError, one_line
from amp.files import PathLike
from amp.model import walk
from amp.model.blobs import Blob, FileSpan
from amp.model.formats import FLOAT
from amp.model.limits import check_limits
from amp.model.model import INLINE_BYTES, Model, embed
from amp.model.structure import MAX_NESTING, check_and_sort, make_names_unique

ModelSource = ModelProto | PathLike

_INLINE_INT64_BYTES = 1 << 16  # shape inference has to read sizes and axes

_LOOK_ALIKES = (
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model; run `git lfs pull`"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint; export it to ONNX first"),
    (0, b"\x80", "a pickle, such as a PyTorch checkpoint; export it to ONNX first"),
    (4, b"ORTM", "in onnxruntime's .ort format; convert the .onnx file that it was made from"),
    (4, b"TFL3", "a TensorFlow Lite model, not ONNX"),
    (0, b"GGUF", "a GGUF model, not ONNX"),
    (8, b'{"', "a safetensors file: weights without a graph; export the model to ONNX first"),
)
_PARSE_ERRORS = (
    message.DecodeError,
    text_format.ParseError,
    json_format.ParseError,
    onnx.parser.ParseError,
    UnicodeDecodeError,
)


def load(source: ModelSource) -> Model:
    """A sorted model whose value names are unique across subgraphs. `source` is left as it is."""
    if isinstance(source, ModelProto):
        path, model = None, Model(source, {}, f"<{source.graph.name or 'model'}>").copy()
    elif isinstance(source, str) or hasattr(source, "__fspath__"):
        path = Path(source)
        model = Model(parse(path), {}, str(path))
    else:
        raise InputError(f"a model is a path or an onnx.ModelProto, not {type(source).__name__}")
    if not model.proto.graph.output or not model.proto.opset_import:
        raise InputError(f"{model.label}: not a complete ONNX model (no outputs or no opset); is it cut short?")
    check_and_sort(model.proto.graph, model.label)
    data_files = _detach_weights(model, path)
    # Copying frees the weights: protobuf keeps the memory of a cleared field until the message goes.
    model = model.copy()
    model = replace(
        model,
        files=frozenset([path, *data_files] if path else []),
        external=bool(data_files),
        data_names=data_files,
        renamed=make_names_unique(model.proto.graph),
    )
    check_limits(model)
    return model


def data_names_in(path: Path) -> set[str]:
    """The data files that the model at `path` refers to; none if it cannot be read."""
    try:
        return data_names_of(parse(path))
    except InputError:
        return set()


def data_names_of(proto: ModelProto) -> set[str]:
    names: set[str] = set()
    for tensor in walk.tensors(proto):
        names.update(entry.value for entry in tensor.external_data if entry.key == "location")
    return names


def parse(path: Path) -> ModelProto:
    """The file as it is, without its external data."""
    try:
        with path.open("rb") as file:
            head = file.read(32)
        if not head:
            raise InputError(f"{path}: the file is empty")
        for offset, magic, what in _LOOK_ALIKES:
            if head.startswith(magic, offset) and not head.startswith(b"\x08"):
                raise InputError(f"{path}: this is {what}")
        with warnings.catch_warnings(action="ignore"):  # onnx calls its text format experimental
            return onnx.load(path, load_external_data=False)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except _PARSE_ERRORS as error:
        if "depth" in str(error).lower():
            raise InputError(f"{path}: subgraphs nest deeper than {MAX_NESTING} levels") from error
        raise InputError(f"{path}: not an ONNX model, or cut short ({one_line(error, 160)})") from error


def _detach_weights(model: Model, path: Path | None) -> dict[Path, str]:
    data_files: dict[str, Path] = {}
    for tensor in walk.tensors(model.proto):
        limit = _INLINE_INT64_BYTES if tensor.data_type == TensorProto.INT64 else INLINE_BYTES
        source: bytes | FileSpan
        if tensor.data_location == TensorProto.EXTERNAL:
            if path is None:
                raise InputError(f"{model.label}: its external data is not loaded; pass the model's path")
            source = _external_span(tensor, path, data_files)
        elif tensor.HasField("raw_data"):
            source = tensor.raw_data
        else:
            _check_listed_values(tensor, model.label)
            if tensor.data_type != FLOAT:
                continue
            source = numpy_helper.to_array(tensor).tobytes()
        needed = _byte_count(tensor)
        if needed is not None and len(source) != needed:
            raise InputError(
                f"{model.label}: tensor {tensor.name!r} holds {len(source)} bytes; its shape needs {needed}"
            )
        if len(source) >= limit:
            model.detach(tensor, Blob(source))
        elif isinstance(source, FileSpan):
            embed(tensor, Blob(source).read())
    return {file: location for location, file in data_files.items()}


def _check_listed_values(tensor: TensorProto, label: str) -> None:
    """For a tensor that lists its values one by one, in the field for its type."""
    if _byte_count(tensor) is None:
        return
    is_complex = tensor.data_type in (TensorProto.COMPLEX64, TensorProto.COMPLEX128)
    held = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
    needed = math.prod(tensor.dims) * (2 if is_complex else 1)
    if held != needed:
        raise InputError(f"{label}: tensor {tensor.name!r} holds {held} values; its shape needs {needed}")


def _byte_count(tensor: TensorProto) -> int | None:
    """None for types that pack several values into a byte, or that this onnx does not know."""
    if not TensorProto.FLOAT <= tensor.data_type <= TensorProto.FLOAT8E5M2FNUZ:
        return None
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _external_span(tensor: TensorProto, model_path: Path, known: dict[str, Path]) -> FileSpan:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    where = f"{model_path}: external data {location!r}"
    try:
        if location not in known:
            known[location] = _data_file(model_path, location)
        status = known[location].stat()
        offset = int(entries.get("offset") or 0)
        length = int(entries.get("length") or _byte_count(tensor) or max(status.st_size - offset, 0))
    except FileNotFoundError as error:
        raise InputError(f"{where} is missing; it belongs beside the model") from error
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{where} cannot be read: {one_line(error)}") from error
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{where} is not a file")
    if offset < 0 or length < 0 or offset + length > status.st_size:
        raise InputError(
            f"{where} is too short: it has {status.st_size} bytes, "
            f"and tensor {tensor.name!r} lies at {offset} to {offset + length}"
        )
    return FileSpan(known[location], offset, length, status.st_mtime_ns)


def _data_file(model_path: Path, location: str) -> Path:
    is_plain = not PurePath(location).is_absolute() and ".." not in PurePath(location).parts
    if not (is_plain and belongs_to(model_path, model_path.parent / location)):
        raise InputError(f"{model_path}: external data {location!r} lies outside the model's folder")
    return (model_path.parent / location).resolve()


def belongs_to(model_path: Path, file: Path, folder: Path | None = None) -> bool:
    """Whether `file` lies in the model's folder once links are followed, or with the model in the Hub's cache."""
    real = Path(os.path.realpath(file))
    if real.is_relative_to((folder or model_path.parent).resolve()):
        return True
    if not model_path.is_symlink():
        return False
    # A snapshot's files are links to REPO/blobs/ETAG. That is the file, or a link to the store that all
    # repositories share, CACHE/blobs/<2 hex digits>/HASH.
    if real.parent == model_path.resolve().parent:
        return True
    blobs = _link_target(model_path).parent
    if blobs.name != "blobs" or not file.is_symlink() or _link_target(file).parent != blobs:
        return False
    store = (blobs.parent.parent / "blobs").resolve()
    return real.parent in (blobs, store / real.name[:2])


def _link_target(link: Path) -> Path:
    """Where a link points, which may be another link."""
    target = link.parent / link.readlink()
    return Path(os.path.realpath(target.parent)) / target.name
