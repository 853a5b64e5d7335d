"""Samples: inputs for a model, checked against what it declares."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, ValueInfoProto, helper

from amp.choices import Origin
from amp.errors import InputError, one_line
from amp.files import PathLike, is_folder
from amp.model.formats import FLOAT_TYPES, Array
from amp.model.model import Model
from amp.samples.archives import MAX_BYTES, UNNAMED
from amp.samples.files import others_in, read_samples
from amp.samples.recordings import Source, recordings_in, samples_for
from amp.samples.spool import Spool, Values

Data = PathLike | Mapping[str, Any] | Iterable[Mapping[str, Any]]
_SHAPES_REPORTED = 16


class Samples:
    """Read once, so a generator serves, and kept on disk."""

    def __init__(self, model: Model, origin: Origin = Origin.GIVEN) -> None:
        self.origin = origin
        self.labels: list[str] = []
        self.shapes: list[dict[str, tuple[int, ...]]] = []
        self.unread: list[str] = []
        """A sentence for the files among them that are no samples."""
        self._model, self._spool = model, Spool()
        self._marks: list[list[int]] = []

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: int) -> Values:
        return self._spool[index]

    @property
    def order(self) -> list[int]:
        """The samples by their contents, so that nothing depends on how the user has ordered or named them."""
        return sorted(range(len(self)), key=self._marks.__getitem__)

    def add(self, label: str, sample: Mapping[str, Any]) -> None:
        feeds = fit_sample(self._model, label, sample)
        self._spool.append(feeds)
        self.labels.append(label)
        arrays = (value for value in feeds.values() if isinstance(value, np.ndarray) and value.dtype != object)
        self._marks.append(sorted(zlib.crc32(array.tobytes()) for array in arrays))
        shapes = {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray)}
        if shapes not in self.shapes and len(self.shapes) < _SHAPES_REPORTED:
            self.shapes.append(shapes)


def load_samples(model: Model, sources: Iterable[Data], origin: Origin = Origin.GIVEN) -> Samples:
    samples = Samples(model, origin)
    sources = list(_with_own_recordings(model, sources))
    for folder in [source for source in sources if isinstance(source, Path) and is_folder(source)]:
        more, unread = others_in(folder, required_inputs(model)) if os.access(folder, os.R_OK) else ([], {})
        sources += more
        samples.unread += [f"not read in {folder}, as {why}: {', '.join(names)}" for why, names in unread.items()]
    for source in sources:
        before = len(samples)
        for label, sample in _labelled(model, source):
            samples.add(label, sample)
        if len(samples) == before:
            raise InputError(f"{source if isinstance(source, Path) else 'data'}: there are no samples")
    return samples


def required_inputs(model: Model) -> list[ValueInfoProto]:
    graph = model.proto.graph
    defaults = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in defaults]


def fit_sample(model: Model, label: str, sample: Mapping[str, Any]) -> Values:
    """The sample in the model's own types, where that loses nothing but float width."""
    if not isinstance(sample, Mapping):
        raise InputError(f"{label}: a sample is a dict of input names to arrays, not {type(sample).__name__}")
    required = required_inputs(model)
    declared = {value.name: value for value in model.proto.graph.input}
    if list(sample) == [UNNAMED] and len(required) == 1:
        sample = {required[0].name: sample[UNNAMED]}
    try:
        if strangers := [name for name in sample if name not in declared]:
            raise ValueError(
                "holds an array without a name" if UNNAMED in strangers else f"no input is called {strangers[0]!r}"
            )
        if missing := [v.name for v in required if v.name not in sample and not v.type.HasField("optional_type")]:
            raise ValueError(f"input {missing[0]!r} is missing")
        return {name: _fit(name, value, declared[name].type) for name, value in sample.items()}
    except (ValueError, TypeError, OverflowError) as error:
        expected = ", ".join(map(describe, required)) or "no inputs"
        raise InputError(f"{label}: {one_line(error)}; the model expects {expected}") from error


def describe(value: ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return f"{value.name}: {str(value.type.WhichOneof('value')).removesuffix('_type')}"
    axes = (str(dim.dim_value) if dim.HasField("dim_value") else dim.dim_param or "?" for dim in tensor.shape.dim)
    shape = f"[{', '.join(axes)}]" if tensor.HasField("shape") else ""
    return f"{value.name}: {helper.tensor_dtype_to_np_dtype(tensor.elem_type).name}{shape}"


def _with_own_recordings(model: Model, sources: Iterable[Data]) -> Iterator[Data]:
    """A folder that `amp.record` wrote stands for the samples of this model in it."""
    for source in sources:
        own = samples_for(source, Path(model.label))
        if not own:
            names = ", ".join(map(_described, recordings_in(source)[:8]))
            raise InputError(f"{source}: no samples here for {model.label}, only for {names}; name one such folder")
        yield from own


def _described(recording: Path) -> str:
    source = Source.read(recording)
    return f"{recording.name} (recorded from {source.path})" if source and source.path else recording.name


def _labelled(model: Model, data: Data) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if isinstance(data, str | os.PathLike):
        return read_samples(Path(data), required_inputs(model))
    if not isinstance(data, Iterable):
        raise InputError(f"data is a path, a dict or an iterable of dicts, not {type(data).__name__}")
    given = [data] if isinstance(data, Mapping | np.ndarray) else data
    named = ({UNNAMED: sample} if isinstance(sample, np.ndarray) else sample for sample in given)
    return ((f"sample {index}", sample) for index, sample in enumerate(named))


def _fit(name: str, value: Any, declared: TypeProto) -> Any:
    if declared.HasField("optional_type"):
        return None if value is None else _fit(name, value, declared.optional_type.elem_type)
    if declared.HasField("sequence_type"):
        return [_fit(name, member, declared.sequence_type.elem_type) for member in value]
    if not declared.HasField("tensor_type"):
        return value
    array, tensor = np.asarray(value), declared.tensor_type
    fixed = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
    fits = len(fixed) == array.ndim and all(
        size < 0 or size == given for size, given in zip(fixed, array.shape, strict=True)
    )
    if tensor.HasField("shape") and not fits:
        raise ValueError(f"{name!r} has shape {list(array.shape)}")
    return _as_type(name, array, tensor.elem_type)


def _as_type(name: str, array: Array, elem_type: int) -> Array:
    wanted = helper.tensor_dtype_to_np_dtype(elem_type)
    if array.dtype == wanted:
        return array
    if array.dtype.kind == "V" and not issubclass(array.dtype.type, np.void):  # bfloat16 in memory
        array = array.astype(np.float32)
    elif array.dtype.kind == "V":
        return _from_bits(name, array, elem_type)
    if array.size * wanted.itemsize > max(MAX_BYTES, 2 * array.nbytes):
        raise ValueError(f"{name!r} is {array.dtype.name}, and would pass {MAX_BYTES >> 30} GiB as {wanted.name}")
    if (elem_type == TensorProto.STRING) != (array.dtype.kind in "USO") or array.dtype.kind == "c":
        raise ValueError(f"{name!r} is {array.dtype.name}")
    if elem_type == TensorProto.STRING:
        return array.astype(str).astype(object)
    with np.errstate(all="ignore"):
        cast = array.astype(wanted)
        narrowed = elem_type in FLOAT_TYPES and array.dtype.kind == "f"
        kept = (
            np.isfinite(cast) == np.isfinite(array)
            if narrowed
            else (cast == array) & (cast.astype(array.dtype) == array)
        )
    if not np.all(kept):
        raise ValueError(f"{name!r} is {array.dtype.name}, with values that {wanted.name} cannot hold")
    return cast


def _from_bits(name: str, array: Array, elem_type: int) -> Array:
    """numpy saves bfloat16 and the 8-bit floats as bytes without a type, so the input's type says what they are."""
    wanted = helper.tensor_dtype_to_np_dtype(elem_type)
    if array.dtype.names is None and wanted.kind == "V" and wanted.itemsize == array.itemsize:
        return array.view(wanted)
    raise ValueError(
        f"{name!r} holds values of {array.itemsize} bytes with no number type, as numpy saves bfloat16, "
        f"and the input is {wanted.name}; save it as {wanted.name}"
    )
