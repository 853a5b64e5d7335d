"""The runtimes that amp can run or build a model with. Each file here that defines `BACKEND` is one."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from amp.runtime.backends.base import Backend


@cache
def all_backends() -> dict[str, type[Backend]]:
    """By the name that `--provider` and a target's `builder` use."""
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return {module.BACKEND.name: module.BACKEND for module in modules if hasattr(module, "BACKEND")}
