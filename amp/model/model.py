"""A model as amp holds it: a light protobuf, and its weights beside it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from amp.model import walk
from amp.model.blobs import Blob, Computed, narrow
from amp.model.formats import Array, Format

INLINE_BYTES = 1024
"""Smaller tensors stay inside the protobuf."""


@dataclass(frozen=True, eq=False)
class Model:
    """Large tensors are marked external, at a location such as `#7` that is a key of `blobs`.

    onnx's checker, inference and converters accept such locations, so all of them work on the light
    protobuf alone, whatever the weights' size.
    """

    proto: ModelProto
    blobs: dict[str, Blob]
    label: str
    files: frozenset[Path] = frozenset()
    """The files that it was read from."""
    external: bool = False
    """Whether it came with external data."""
    data_names: dict[Path, str] = field(default_factory=dict)
    """The name by which it refers to each of its data files."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The first names of subgraph values that were renamed to be unique."""
    refuted: frozenset[Hashable] = frozenset()
    """The assumptions about its inputs that a sample contradicts, which no analysis may make."""
    granted: tuple[Hashable, ...] = ()
    """Those that were made of the model that it is edited from, whose signs an edit may have removed."""

    @property
    def opset(self) -> int:
        return walk.opsets(self.proto).get("", 0)

    def copy(self) -> Model:
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return replace(self, proto=proto, blobs=dict(self.blobs))

    def blob(self, tensor: TensorProto) -> Blob | None:
        if tensor.data_location != TensorProto.EXTERNAL:
            return None
        return self.blobs[tensor.external_data[0].value]

    def detached(self, proto: ModelProto | None = None) -> list[tuple[TensorProto, Blob]]:
        """The tensors of this model, or of a copy of its protobuf, whose bytes are in `blobs`."""
        if not self.blobs:
            return []
        pairs = ((tensor, self.blob(tensor)) for tensor in walk.tensors(proto or self.proto))
        return [(tensor, blob) for tensor, blob in pairs if blob is not None]

    def detach(self, tensor: TensorProto, blob: Blob) -> None:
        key = f"#{len(self.blobs)}"
        self.blobs[key] = blob
        point_at(tensor, location=key)

    def fill(self, tensor: TensorProto, content: Computed) -> None:
        """Give a new tensor its bytes."""
        if len(content) < INLINE_BYTES:
            embed(tensor, Blob(content).read())
        else:
            self.detach(tensor, Blob(content))

    def array(self, tensor: TensorProto) -> Array:
        blob = self.blob(tensor)
        if blob is not None:
            tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=blob.read())
        return numpy_helper.to_array(tensor)

    def float_chunks(self, tensor: TensorProto) -> Iterator[Array]:
        """The values of an fp32 tensor, flat, in pieces of bounded size."""
        blob = self.blob(tensor)
        if blob is None:
            yield numpy_helper.to_array(tensor).ravel()
        else:
            yield from (np.frombuffer(chunk, np.float32) for chunk in blob.chunks())

    def narrow(self, tensor: TensorProto, fmt: Format, shift: int = 0) -> None:
        """Turn an fp32 tensor into a 16-bit one in place. A large one is converted when it is read."""
        blob = self.blob(tensor)
        if blob is None:
            tensor.raw_data = narrow(numpy_helper.to_array(tensor), fmt, shift).tobytes()
            tensor.ClearField("float_data")
        else:
            self.detach(tensor, blob.narrowed(fmt, shift))
        tensor.data_type = fmt.elem_type

    def size(self) -> int:
        """About the bytes that it takes on disk."""
        return self.proto.ByteSize() + sum(len(blob) for _, blob in self.detached())

    def to_proto(self) -> ModelProto:
        """A complete protobuf, weights inside."""
        proto = self.copy().proto
        for tensor, blob in self.detached(proto):
            embed(tensor, blob.read())
        return proto


def point_at(tensor: TensorProto, **entries: str | int) -> None:
    for stale in ("raw_data", "float_data", "external_data"):
        tensor.ClearField(stale)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def embed(tensor: TensorProto, content: bytes) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    tensor.raw_data = content
