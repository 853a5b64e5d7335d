"""Writing a model so that no interruption pairs it with the wrong weights."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto

from amp import files
from amp.errors import InputError
from amp.model.blobs import Blob, FileSpan
from amp.model.load import data_names_in
from amp.model.model import Model, point_at
from amp.model.replacing import NotOurs, check_outputs, needed_by_others, replacing
from amp.model.structure import rename_everywhere
from amp.options import INLINE

_PROTOBUF_LIMIT = 2**31 - 2**20
_THREADED_FROM = 1 << 16
_PAGE = 4096
_ENTRY = 128  # bytes for a data file's name, an offset and a length
_ALIGN_FROM = 1 << 20  # runtimes map large tensors into memory; padding small ones would waste space


def with_first_names(model: Model) -> Model:
    """The model as users get it, with the renaming of subgraph values undone."""
    if not model.renamed:
        return model
    model = model.copy()
    rename_everywhere(model.proto.graph, model.renamed)
    return model


def save(
    model: Model,
    path: Path,
    data_file: str | None = None,
    *,
    keep_data_names: bool = False,
    protected: Collection[Path] = (),
) -> int:
    """Write the model, and return the bytes written.

    Two files cannot be replaced in one step. So by default the data file is named after its content and is
    complete before the model that points at it appears, and the earlier one is removed last. Where its name
    is fixed, the earlier model has to go first.
    """
    protected = {*protected, *model.files}
    files.check_writable(path, protected)
    model = with_first_names(model)
    fixed = _by_fixed_name(model, path, data_file, keep_data_names)
    for name in fixed:
        check_data_file(path, name, protected)
    is_hashed = not fixed and data_file != INLINE and model.blobs and (model.external or _is_too_large(model))

    with ExitStack() as drafts:
        moves, places = [], {}
        for name, blobs in ({"": _blobs_of(model)} if is_hashed else fixed).items():
            temporary, file = drafts.enter_context(files.draft(path))
            digest = hashlib.sha256() if is_hashed else None
            offsets = write_blobs(model, file, digest, blobs)
            files.complete(file)
            location = f"{path.name}.{digest.hexdigest()[:12]}.data" if digest else name
            places.update({blob: (location, offset) for blob, offset in offsets.items()})
            moves.append((temporary, path.parent / location))
        temporary, file = drafts.enter_context(files.draft(path))
        file.write(_serialised(model, places))
        files.complete(file)
        moves.append((temporary, path))
        size = sum(temporary.stat().st_size for temporary, _ in moves)
        data_files = [path.parent / name for name in fixed]
        with replacing([*data_files, path], protected, data_files):
            _put_in_place(moves, protected, names_are_fixed=bool(fixed))
    return size


def most_bytes(model: Model) -> int:
    """What its files take at most, with the padding between its weights and the entries that point at them."""
    return model.size() + sum(_ENTRY + (_PAGE if len(blob) >= _ALIGN_FROM else 64) for _, blob in model.detached())


def check_data_file(path: Path, name: str, protected: Collection[Path]) -> None:
    """Refuse a data file for the model at `path` that would replace anything but that model's earlier weights."""
    data_path = path.parent / name
    if name == path.name:
        raise InputError(f"{path}: the model and its data file need a name each")
    files.check_writable(data_path, protected)
    with files.writing(path), files.locked(path.parent):  # another run may be half way through replacing both
        check_outputs([data_path, path], protected, [data_path])
        if data_path.exists() and not is_data_of(path, data_path):
            raise NotOurs(data_path, f"not the data file of {path.name}")


def is_data_of(model: Path, path: Path) -> bool:
    """By its name, a file also counts whose model has been removed."""
    if path.parent == model.parent and path.name in (f"{model.name}_data", f"{model.name}.data"):
        return True
    return files.is_among(path, [model.parent / name for name in data_names_in(model) if "\0" not in name])


def _is_too_large(model: Model) -> bool:
    return model.size() > _PROTOBUF_LIMIT


def _blobs_of(model: Model) -> list[Blob]:
    return list(dict.fromkeys(blob for _, blob in model.detached()))


def _by_fixed_name(model: Model, path: Path, data_file: str | None, keep_names: bool) -> dict[str, list[Blob]]:
    """The weights that go into each data file whose name is given."""
    if data_file == INLINE:
        if _is_too_large(model):
            raise InputError(
                f"{path}: --data-file inline: the model takes {model.size() / 1e9:.2f} GB, and one file holds 2 GB"
            )
        return {}
    if data_file:
        return {data_file: _blobs_of(model)} if model.blobs else {}
    if not keep_names:
        return {}
    if not model.data_names:
        return {f"{path.name}_data": _blobs_of(model)} if _is_too_large(model) else {}
    # A weight stays in the file that it came from. One that amp has computed goes into the first.
    first = next(iter(model.data_names.values()))
    by_name: dict[str, list[Blob]] = {first: []}
    for blob in _blobs_of(model):
        name = model.data_names.get(blob.source.path, first) if isinstance(blob.source, FileSpan) else first
        by_name.setdefault(name, []).append(blob)
    return by_name


def _serialised(model: Model, places: dict[Blob, tuple[str, int]]) -> bytes:
    if not places:
        return model.to_proto().SerializeToString(deterministic=True)
    proto = model.copy().proto
    link_blobs(model, proto, places)
    return proto.SerializeToString(deterministic=True)


def _put_in_place(moves: list[tuple[Path, Path]], protected: Collection[Path], *, names_are_fixed: bool) -> None:
    """The model is the last of `moves`. The folder is locked, or another run could remove its data file."""
    *data_paths, path = [destination for _, destination in moves]
    expendable = _hashed_files_of(path)
    try:
        if names_are_fixed:
            files.replace_together(moves)
        else:
            expendable.update(data_path for data_path in data_paths if not data_path.exists())
            for temporary, destination in moves:
                temporary.replace(destination)
    finally:
        unused = expendable - _hashed_files_of(path)  # of the earlier model, or after a failure of the new one
        for data_path in unused.difference(needed_by_others(unused, [path])):
            if not files.is_among(data_path, protected):
                with suppress(OSError):  # a leftover file does the model no harm
                    data_path.unlink()


def write_blobs(
    model: Model, file: BinaryIO, digest: hashlib._Hash | None = None, only: list[Blob] | None = None
) -> dict[Blob, int]:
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
        for blob in _blobs_of(model) if only is None else only:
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


def _hashed_files_of(path: Path) -> set[Path]:
    """The data file that amp named for the model now at `path`, if there is one."""
    ours = re.compile(re.escape(path.name) + r"\.[0-9a-f]{12}\.data")
    beside = {other.name for other in path.parent.iterdir() if ours.fullmatch(other.name)}
    if not beside:
        return set()
    return {path.with_name(name) for name in beside & data_names_in(path)}
