"""Automatic mixed precision for ONNX: convert to fp16 or bf16, and verify without a GPU."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from amp.errors import AmpError, InputError
from amp.version import __version__

if TYPE_CHECKING:
    from amp.api import convert, inspect, twin, verify
    from amp.pipeline.result import Result, VerificationError
    from amp.report.json_format import load_reports
    from amp.report.report import Report
    from amp.samples.listening import record
    from amp.scripts.block import emulate

__all__ = [
    "AmpError",
    "InputError",
    "Report",
    "Result",
    "VerificationError",
    "__version__",
    "convert",
    "emulate",
    "inspect",
    "load_reports",
    "record",
    "twin",
    "verify",
]

# Imported on first use, so that `amp --help` does not wait for onnx.
_HOMES = {
    "load_reports": "amp.report.json_format",
    "record": "amp.samples.listening",
    "emulate": "amp.scripts.block",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'amp' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "amp.api")), name)


def __dir__() -> list[str]:
    return list(__all__)
