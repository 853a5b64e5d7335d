"""Joining stored tensors into one, whose bytes are put together a band at a time whenever it is read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto, helper

from amp.model.blobs import Computed
from amp.model.model import Model
from amp.prepare.editing import Emitter

_BAND_BYTES = 1 << 20


def side_by_side(out: Emitter, names: Sequence[str], widths: Sequence[int], rows: tuple[int, ...]) -> str:
    """fp32 vectors or matrices joined along their last axis. An empty name stands for a vector of zeros."""
    model, dims = out.view.model, (*rows, sum(widths))
    tensors = [out.view.constants.get(name) for name in names]
    band_rows = max(1, _BAND_BYTES // (4 * sum(widths)))

    def content() -> Iterator[bytes]:
        sources = [
            _pieces(model, tensor, 4 * width * band_rows) if tensor else [bytes(4 * width)]
            for tensor, width in zip(tensors, widths, strict=True)
        ]
        for bands in zip(*sources, strict=True):
            pairs = zip(bands, widths, strict=True)
            yield np.hstack([np.frombuffer(band, np.float32).reshape(-1, width) for band, width in pairs]).tobytes()

    stem = f"{next(filter(None, names), 'amp_bias')}_qkv"
    return out.weight_once(("joined", *names, *widths), stem, dims, Computed(4 * math.prod(dims), content))


def stacked(out: Emitter, names: Sequence[str]) -> str:
    """Tensors of any one type joined along their first axis."""
    model, tensors = out.view.model, [out.view.constants[name] for name in names]
    dims, elem_type = (sum(tensor.dims[0] for tensor in tensors), *tensors[0].dims[1:]), tensors[0].data_type

    def content() -> Iterator[bytes]:
        for tensor in tensors:
            yield from _pieces(model, tensor, _BAND_BYTES)

    length = math.prod(dims) * helper.tensor_dtype_to_np_dtype(elem_type).itemsize
    return out.weight_once(("stacked", *names), f"{names[0]}_qkv", dims, Computed(length, content), elem_type)


def _pieces(model: Model, tensor: TensorProto, size: int) -> Iterator[bytes]:
    """The tensor's bytes, so many at a time."""
    blob, waiting = model.blob(tensor), bytearray()
    for chunk in blob.chunks() if blob else [model.array(tensor).tobytes()]:
        waiting += chunk
        while len(waiting) >= size:
            yield bytes(waiting[:size])
            del waiting[:size]
    if waiting:
        yield bytes(waiting)
