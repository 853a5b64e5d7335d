"""Turning onnxruntime's refusal of the original into an error that says what to do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from amp.errors import InputError
from amp.graph.view import View
from amp.runtime.sessions import RunError


class SampleError(InputError):
    """The original loads, but gives no usable result for a sample."""


@contextmanager
def explained(view: View, sample: str = "") -> Iterator[None]:
    """Turn onnxruntime's refusal of the original into an error that says what to do."""
    model = view.model
    try:
        yield
    except RunError as error:
        if sample:
            raise SampleError(f"{model.label}: the original fails on {sample}: {error}") from error
        custom = sorted({node.op for node in view.nodes if node.signature is None})
        if custom and "--custom-ops" not in str(error):
            cause = f"onnxruntime does not know the op {custom[0]}; name its library with --custom-ops LIB, or"
        elif "under development" in str(error) or "Unsupported model IR version" in str(error):
            versions = f"opset {model.opset} with IR version {model.proto.ir_version}"
            cause = f"{versions} is newer than the installed onnxruntime runs; upgrade that, or"
        else:
            cause = f"onnxruntime cannot load the original ({error}); you can"
        raise InputError(f"{model.label}: {cause} convert with --no-verify") from error
