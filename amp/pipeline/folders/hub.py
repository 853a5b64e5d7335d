"""The names under which transformers.js loads a model, and what it has to be told in `config.json`.

It fetches `onnx/NAME_fp16.onnx`; `NAME_quantized.onnx` for 8-bit weights, which it calls q8; and for 4-bit weights
`NAME_q4.onnx`, or `NAME_q4f16.onnx` if the arithmetic is fp16. It fetches the data file beside
it only if `use_external_data_format` says that there is one. Before version 4.2 it takes the cache's type from
`kv_cache_dtype`, and not from the model.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnx import TensorProto

from amp import files
from amp.choices import Dtype, Level
from amp.errors import InputError
from amp.model.load import data_names_of, parse
from amp.model.outline import Outline
from amp.options import INLINE
from amp.pipeline.request import Request
from amp.settings import Settings

CONFIG = "config.json"
_SECTION = "transformers.js_config"
_DTYPES = ("fp32", "fp16", "q8", "int8", "uint8", "q4", "q4f16", "bnb4")
SUFFIXES = {"fp16": "_fp16", "q8": "_quantized", "q4": "_q4", "q4f16": "_q4f16"}
"""By what transformers.js calls the dtype."""


def dtype_of(settings: Settings) -> str:
    request = Request(settings)
    if request.bits == 4:
        return "q4" if request.level is Level.WEIGHTS else "q4f16"
    return "q8" if request.bits else "fp16"


def hub_path(model: Path, dtype: str = "fp16") -> Path:
    """The converted model's place in the repository that holds `model`."""
    folder = model.parent if model.parent.name == "onnx" else model.parent / "onnx"
    return folder / f"{model.stem}{'f16' if model.stem.endswith('_q4') else SUFFIXES[dtype]}.onnx"


def is_q4(model: Outline) -> bool:
    """The one quantised variant for which transformers.js has a 16-bit name."""
    return model.path.stem.endswith("_q4") and not (model.problem or model.is_16_bit)


def with_hub_names(settings: Settings, output: Path) -> Settings:
    if Request(settings).dtype != Dtype.FP16:
        raise InputError("--layout hub: transformers.js has no name for bf16; use fp16, or --layout same")
    data_file = settings.writing.data_file or f"{output.name}_data"
    if data_file not in (INLINE, f"{output.name}_data"):
        raise InputError(f"--layout hub names the data file {output.name}_data; --data-file can only be inline")
    return settings.but(output=output, data_file=data_file)


def read_config(path: Path) -> dict[str, Any]:
    config = files.parse(path, json.loads)
    if not isinstance(config, dict) or not isinstance(config.get(_SECTION) or {}, dict):
        raise InputError(f"{path}: expected an object, with an object or nothing under {_SECTION!r}")
    return config


def updated_config(path: Path, converted: Sequence[Path]) -> bytes:
    """The configuration at `path`, with what transformers.js has to know of the `converted` models."""
    chunks, cache_types = {}, dict[str, str]()
    for model in converted:
        proto, dtype = parse(model), model.stem.rpartition("_")[2].replace("quantized", "q8")
        chunks[model.name] = len(data_names_of(proto))
        for value in (value for value in proto.graph.input if value.name.startswith("past_key_values")):
            name = "float16" if value.type.tensor_type.elem_type == TensorProto.FLOAT16 else "float32"
            if cache_types.setdefault(dtype, name) != name:
                raise InputError(
                    "--layout hub: transformers.js takes one type for the whole cache; name all of it in --io"
                )
    config = read_config(path)
    section = config[_SECTION] = config.get(_SECTION) or {}
    devices = section.get("device_config")
    overrides = [table for table in devices.values() if isinstance(table, dict)] if isinstance(devices, dict) else []
    for table in (section, *overrides):
        if table is section or "use_external_data_format" in table:
            _set_chunks(table, chunks)
        if cache_types and (table is section or "kv_cache_dtype" in table):
            _set_cache_type(table, cache_types)
    return f"{json.dumps(config, indent=2)}\n".encode()


def _set_chunks(table: dict[str, Any], chunks: dict[str, int]) -> None:
    """What held for all files goes on holding for the other variants, which a model's bare name stands for."""
    earlier = table.get("use_external_data_format") or {}
    if not isinstance(earlier, dict):
        earlier = dict.fromkeys((name.rpartition("_")[0] for name in chunks), earlier)
    table["use_external_data_format"] = earlier | chunks


def _set_cache_type(table: dict[str, Any], by_dtype: dict[str, str]) -> None:
    earlier = table.get("kv_cache_dtype")
    if earlier is False:  # the model is to be run without a cache
        return
    if not isinstance(earlier, dict):
        earlier = dict.fromkeys(_DTYPES, earlier) if earlier else {}
    table["kv_cache_dtype"] = earlier | by_dtype


def advice_without_config(output: Path) -> str:
    return (
        f'transformers.js fetches {output.name}_data only if {CONFIG} has "{_SECTION}": '
        f'{{"use_external_data_format": {{"{output.name}": 1}}}}; amp sets that when it converts their folder'
    )
