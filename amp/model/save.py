"""Writing a model so that no interruption pairs it with the wrong weights."""

from __future__ import annotations

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto

from amp import files
from amp.model import walk
from amp.model.blobs import Blob
from amp.model.model import Model, point_at
from amp.model.structure import rename_everywhere

_PROTOBUF_LIMIT = 2**31 - 2**20
_THREADED_FROM = 1 << 16
_PAGE = 4096
_ALIGN_FROM = 1 << 20  # runtimes map large tensors into memory; padding small ones would waste space


def with_first_names(model: Model) -> Model:
    """The model as users get it, with the renaming of subgraph values undone."""
    if not model.renamed:
        return model
    model = model.copy()
    rename_everywhere(model.proto.graph, model.renamed)
    return model


def save(model: Model, path: Path) -> int:
    """Write the model, and return the bytes written.

    Two files cannot be replaced in one step. So the data file is named after its content and is
    complete before the model that points at it appears, and the earlier one is removed last.
    """
    files.check_writable(path, model.files)
    model = with_first_names(model)
    expendable = _data_files_of(path)
    try:
        if model.blobs and (model.external or model.size() > _PROTOBUF_LIMIT):
            _save_with_data(model, path, expendable)
        else:
            files.write(path, model.to_proto().SerializeToString(deterministic=True))
    finally:
        used = _data_files_of(path)  # by the new model, or after a failure by the earlier one
        for unused in expendable - used:
            if unused.resolve() not in model.files:
                with suppress(OSError):  # a leftover file does the model no harm
                    unused.unlink()
    return sum(file.stat().st_size for file in (path, *used))


def _save_with_data(model: Model, path: Path, expendable: set[Path]) -> None:
    proto = model.copy().proto
    with files.draft(path) as (data_draft, data_file):
        digest = hashlib.sha256()
        offsets = write_blobs(model, data_file, digest)
        data_path = path.with_name(f"{path.name}.{digest.hexdigest()[:12]}.data")
        if not data_path.exists():
            expendable.add(data_path)
        files.publish(data_draft, data_file, data_path)
    link_blobs(model, proto, {blob: (data_path.name, offset) for blob, offset in offsets.items()})
    files.write(path, proto.SerializeToString(deterministic=True))


def write_blobs(model: Model, file: BinaryIO, digest: hashlib._Hash | None = None) -> dict[Blob, int]:
    """Stream the weights into `file`. Returns where each one starts."""
    offsets: dict[Blob, int] = {}
    end = 0

    def write(chunk: bytes | memoryview) -> None:
        file.write(chunk)
        if digest:
            digest.update(chunk)

    # One chunk is written while the next is read and converted.
    with ThreadPoolExecutor(1) as writer:
        writing = writer.submit(write, b"")
        for blob in dict.fromkeys(blob for _, blob in model.detached()):
            padding = bytes(-end % (_PAGE if len(blob) >= _ALIGN_FROM else 64))
            offsets[blob] = end + len(padding)
            end = offsets[blob] + len(blob)
            for chunk in chain(filter(None, [padding]), blob.chunks()):
                writing.result()
                if len(chunk) < _THREADED_FROM:
                    write(chunk)
                else:
                    writing = writer.submit(write, chunk)
        writing.result()
    return offsets


def link_blobs(model: Model, proto: ModelProto, places: dict[Blob, tuple[str, int]]) -> None:
    """Point the tensors of `proto`, a copy of the model's, at a file name and an offset each."""
    for tensor, blob in model.detached(proto):
        location, offset = places[blob]
        point_at(tensor, location=location, offset=offset, length=len(blob))


def _data_files_of(path: Path) -> set[Path]:
    """The data file that amp wrote for the model now at `path`, if there is one."""
    ours = re.compile(re.escape(path.name) + r"\.[0-9a-f]{12}\.data")
    beside = {other.name for other in path.parent.iterdir() if ours.fullmatch(other.name)}
    if not beside or not path.exists():
        return set()
    try:
        earlier = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        return set()
    used = {entry.value for tensor in walk.tensors(earlier) for entry in tensor.external_data}
    return {path.with_name(name) for name in beside & used}
