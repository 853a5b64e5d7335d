"""The bytes of large tensors, kept outside the protobuf and read a piece at a time."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from amp.errors import InputError
from amp.files import no_temporary_space
from amp.model.formats import FP16, Array, Format

_CHUNK_BYTES = 1 << 20
_VECTORISED_FROM = 1 << 17


@dataclass(frozen=True)
class FileSpan:
    path: Path
    offset: int
    length: int
    modified: int
    """The file's time stamp at loading: what is saved must be what was verified."""

    def __len__(self) -> int:
        return self.length

    def chunks(self) -> Iterator[bytes]:
        try:
            if self.path.stat().st_mtime_ns != self.modified:
                raise InputError(f"{self.path}: changed after the model was loaded")
            with self.path.open("rb") as file:
                file.seek(self.offset)
                for start in range(0, self.length, _CHUNK_BYTES):
                    yield file.read(min(_CHUNK_BYTES, self.length - start))
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}") from error


@dataclass(frozen=True)
class Computed:
    """Bytes that are worked out anew each time that they are read, so that they take no memory."""

    length: int
    chunks: Callable[[], Iterator[bytes]]

    def __len__(self) -> int:
        return self.length


class Scratch:
    """Keeps bytes in a file without a name, which nothing can leave behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()  # all threads share the file's one position
        weakref.finalize(self, self._file.close)

    def keep(self, content: bytes) -> Computed:
        try:
            with self._lock:
                offset, length = self._file.seek(0, os.SEEK_END), len(content)
                self._file.write(content)
                self._file.flush()
        except OSError as error:
            raise no_temporary_space(error) from error

        def chunks() -> Iterator[bytes]:
            for start in range(0, length, _CHUNK_BYTES):
                with self._lock:
                    self._file.seek(offset + start)
                    chunk = self._file.read(min(_CHUNK_BYTES, length - start))
                yield chunk

        return Computed(length, chunks)


@dataclass(frozen=True, eq=False)
class Blob:
    """Stored bytes. With `narrow_to`, they are fp32 values that are narrowed as they are read."""

    source: bytes | FileSpan | Computed
    narrow_to: Format | None = None
    shift: int = 0
    _narrowed: dict[tuple[Format, int], Blob] = field(default_factory=dict, repr=False)

    def narrowed(self, fmt: Format, shift: int) -> Blob:
        """Always the same blob, so that all the conversions of a model are known to share it."""
        return self._narrowed.setdefault((fmt, shift), Blob(self.source, fmt, shift))

    def __len__(self) -> int:
        return len(self.source) // (2 if self.narrow_to else 1)

    def chunks(self) -> Iterator[bytes | memoryview]:
        for chunk in self._stored_chunks():
            if self.narrow_to:
                yield narrow(np.frombuffer(chunk, np.float32), self.narrow_to, self.shift).tobytes()
            else:
                yield chunk

    def read(self) -> bytes:
        if isinstance(self.source, bytes) and not self.narrow_to:
            return self.source
        return b"".join(self.chunks())

    def _stored_chunks(self) -> Iterator[bytes | memoryview]:
        if not isinstance(self.source, bytes):
            return self.source.chunks()
        whole = memoryview(self.source)
        return (whole[start : start + _CHUNK_BYTES] for start in range(0, len(whole), _CHUNK_BYTES))


def narrow(values: Array, fmt: Format, shift: int = 0) -> Array:
    """`values * 2**-shift` in 16 bits. A finite value beyond the range saturates; it never becomes inf."""
    with np.errstate(under="ignore", invalid="ignore"):
        if shift:
            values = np.ldexp(values, -shift)
        if values.size and not (-fmt.largest <= values.min() and values.max() <= fmt.largest):
            values = np.where(np.isinf(values), values, np.clip(values, -fmt.largest, fmt.largest))
    if fmt is FP16 and values.ndim == 1 and values.size >= _VECTORISED_FROM:
        return np.asarray(_fp16_caster().run(None, {"x": values})[0])
    return fmt.round(np.asarray(values))


@cache
def _fp16_caster() -> Any:
    """onnxruntime's Cast rounds as numpy does, ten times faster."""
    import onnxruntime

    text = '<ir_version: 7, opset_import: ["": 13]> g (float[n] x) => (float16[n] y) {y = Cast<to = 10>(x)}'
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    content = onnx.parser.parse_model(text).SerializeToString()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
