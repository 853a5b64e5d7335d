"""Running a model in onnxruntime."""

from __future__ import annotations

import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from amp.errors import InputError, one_line, unknown
from amp.model.blobs import FileSpan
from amp.model.model import Model
from amp.model.save import link_blobs, write_blobs
from amp.samples.spool import Values

CPU = "CPUExecutionProvider"
# Status codes, and places in onnxruntime's own source with their C++ signatures
_PREAMBLE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|\S+\.(?:cc|h|cpp):\d+ (?:[^()]*::[^()]*\(.*?\)(?: const)? (?:\[with .*?\] )?)?"
)


class RunError(InputError):
    """onnxruntime refused to load or to run a model."""


@dataclass(frozen=True)
class Runtime:
    provider: str = CPU
    provider_options: Mapping[str, str] = field(default_factory=dict)
    custom_ops: tuple[Path, ...] = ()


def find_provider(name: str) -> str:
    """The full name of an installed provider, from "cuda" or "CUDAExecutionProvider"."""
    import onnxruntime

    def short(provider: str) -> str:
        return provider.lower().removesuffix("executionprovider").replace("directml", "dml")

    installed = {short(provider): provider for provider in onnxruntime.get_available_providers()}
    if short(name) in installed:
        return str(installed[short(name)])
    if short(name) in map(short, onnxruntime.get_all_providers()):
        raise InputError(
            f"provider {name!r} is not in the installed onnxruntime, which has {', '.join(installed)}; "
            "see docs/verification.md for installing another build"
        )
    raise unknown("provider", name, map(short, onnxruntime.get_all_providers()))


class Session:
    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._outputs = [output.name for output in inner.get_outputs()]

    def run(self, feeds: Values) -> Values:
        with _translated():
            return dict(zip(self._outputs, self._inner.run(None, feeds), strict=True))

    def cpu_nodes(self) -> tuple[str, ...]:
        groups = (group for group in self._inner.get_provider_graph_assignment_info() if group.ep_name == CPU)
        return tuple(f"{node.name} ({node.op_type})".strip() for group in groups for node in group.get_nodes())

    def close(self) -> None:
        self._inner = None


@contextmanager
def open_session(model: Model, runtime: Runtime, *, as_deployed: bool = False) -> Iterator[Session]:
    """`as_deployed` takes onnxruntime's defaults. Otherwise the graph runs as written, in little memory."""
    import onnxruntime

    options = _options(runtime, as_deployed)
    with ExitStack() as stack:
        content = _staged(model, options, stack)
        with _translated(), warnings.catch_warnings(action="ignore"):
            providers = [(runtime.provider, dict(runtime.provider_options))]
            inner = onnxruntime.InferenceSession(content, options, providers=providers, enable_fallback=False)
        if inner.get_providers()[0] != runtime.provider:
            raise RunError(f"{runtime.provider} did not start, and onnxruntime would have used the CPU instead")
        session = Session(inner)
        del inner, content
        stack.callback(session.close)  # before its files go
        yield session


def _options(runtime: Runtime, as_deployed: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if as_deployed:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    else:
        # The optimiser would fuse the roundings away.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # File order: the default order puts probes last, and so keeps every activation alive.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "1" if as_deployed else "0")
    if runtime.provider == "WebGpuExecutionProvider":  # it reads its options from here alone
        for key, value in runtime.provider_options.items():
            options.add_session_config_entry(f"ep.{runtime.provider.lower()}.{key}", value)
    for library in runtime.custom_ops:
        with _translated(f"--custom-ops {library}: "):
            options.register_custom_ops_library(str(library.absolute()))
    return options


def _staged(model: Model, options: Any, stack: ExitStack) -> bytes:
    """The model's bytes, with its weights in files that onnxruntime maps into memory."""
    blobs = [blob for _, blob in model.detached()]
    if not blobs:
        return model.proto.SerializeToString()
    spans = {blob: blob.source for blob in blobs if isinstance(blob.source, FileSpan) and not blob.narrow_to}
    folders = {span.path.parent for span in spans.values()}
    if len(spans) == len(set(blobs)) and len(folders) == 1:
        folder, places = folders.pop(), {blob: (span.path.name, span.offset) for blob, span in spans.items()}
    else:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="amp-", ignore_cleanup_errors=True)))
            with (folder / "weights").open("wb") as file:
                places = {blob: ("weights", offset) for blob, offset in write_blobs(model, file).items()}
        except OSError as error:
            raise InputError(f"{tempfile.gettempdir()}: cannot write: {error.strerror}; set TMPDIR") from error
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    proto = model.copy().proto
    link_blobs(model, proto, places)
    return proto.SerializeToString()


@contextmanager
def _translated(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no base class of their own
        raise RunError(prefix + one_line(_PREAMBLE.sub("", str(error)))) from error
