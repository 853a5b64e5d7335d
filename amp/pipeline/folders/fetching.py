"""Fetching a model from the Hugging Face Hub by its name, into the Hub's usual cache."""

from __future__ import annotations

import os
import re
from pathlib import Path

from amp.errors import InputError, missing_extra, one_line
from amp.model.load import data_names_in

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.onnx)")
_WANTED = ["*.onnx", "*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja", "README.md", "LICENSE*"]
_VARIANTS = ("fp16", "bf16", "int[48]", "[qu]int8*", "quint8*", "q[1-8]", "q[1-8]f16", "bnb4", "quantized", "O[1-4]")
_UNWANTED = [*(f"*[._-]{variant}.onnx" for variant in _VARIANTS), "*.index.json", "*.mlpackage/*", "openvino/*"]


def fetched(model: Path) -> Path:
    """The folder of the repository that `model` names, if it is OWNER/NAME and no local path. Otherwise `model`."""
    name = model.as_posix()
    if os.path.lexists(model) or not _NAME.fullmatch(name):
        return model
    folder = _download(name, _WANTED, _UNWANTED)
    models = sorted(folder.rglob("*.onnx"))
    if not models:
        export = f"optimum-cli export onnx --model {name} {model.name}"
        raise InputError(
            f"{name}: this repository has no fp32 ONNX file. Export one with `pip install optimum-onnx` and "
            f"`{export}`, and then name the folder {model.name}"
        )
    data = [Path(os.path.relpath(path.parent / each, folder)) for path in models for each in data_names_in(path)]
    return _download(name, [path.as_posix() for path in data], []) if data else folder


def _download(name: str, wanted: list[str], unwanted: list[str]) -> Path:
    """huggingface_hub shows the progress, and heeds HF_TOKEN, HF_HOME and HF_HUB_OFFLINE."""
    try:
        from huggingface_hub import snapshot_download
    except ModuleNotFoundError as error:
        raise missing_extra("hub", f"{name}: no such file or folder; fetching it from Hugging Face", error) from error
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=unwanted))
    except Exception as error:  # its HTTP library, and so the kinds of its errors, differ between releases
        raise InputError(
            f"{name}: no such file or folder, and Hugging Face does not give a model of that name "
            f"(a private or gated one needs HF_TOKEN): {one_line(error, 240)}"
        ) from error
