"""What 16 bits would break. Each module here that defines `HAZARD` is one rule, and is found by itself."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from amp.plan.hazard import Hazard


@cache
def all_hazards() -> list[Hazard]:
    """The strongest first."""
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return sorted((module.HAZARD for module in modules), key=lambda hazard: hazard.precedence)
