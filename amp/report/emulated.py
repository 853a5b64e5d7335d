"""What `amp emulate` says at its end. It imports nothing, so that the script starts without waiting for onnx."""

from __future__ import annotations

from collections.abc import Iterable


def closing_lines(told: Iterable[str]) -> list[str]:
    """Each line once, however many sessions a model had."""
    nothing = "warning: nothing was emulated, as the application loaded no 16-bit model"
    return list(dict.fromkeys(told)) or [nothing]
