"""onnxruntime: on any of its providers as a user runs it, on the CPU for the twin, and as an optimiser."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from amp.runtime.backends.base import Backend, Description, Load
from amp.runtime.providers import CPU, create_session


class Provider(Backend):
    """The file itself, with onnxruntime's default options."""

    name = title = package = "onnxruntime"

    def __init__(self, load: Load) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        if folder := load.weights_folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        for library in load.custom_ops:
            try:
                options.register_custom_ops_library(library)
            except Exception as error:
                raise RuntimeError(f"--custom-ops {library}: {error}") from error
        self._configure(options, load)
        self._session = create_session(load.content, options, load.provider, load.options)
        self._outputs = [output.name for output in self._session.get_outputs()]

    def _configure(self, options: Any, load: Load) -> None:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, amp needs the cores
        # It changes no result, and holds a second copy of the activations. Other providers are timed, so they keep it.
        options.enable_mem_pattern = load.provider != CPU
        if load.extended:
            options.graph_optimization_level = options.graph_optimization_level.ORT_ENABLE_EXTENDED

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self._outputs, self._session.run(None, feeds), strict=True))

    def describe(self) -> Description:
        if self._session.get_providers()[0] == CPU:
            return Description()
        groups = (group for group in self._session.get_provider_graph_assignment_info() if group.ep_name == CPU)
        nodes = (node for group in groups for node in group.get_nodes())
        return Description(cpu_nodes=tuple(f"{node.name} ({node.op_type})".strip() for node in nodes))


class Twin(Provider):
    """Runs a graph exactly as it is written, in little memory. `runtime/twin.py` writes the graphs for it."""

    def _configure(self, options: Any, load: Load) -> None:
        # The optimiser would fuse the roundings away.
        options.graph_optimization_level = options.graph_optimization_level.ORT_DISABLE_ALL
        # File order: the default order puts observers last, and so keeps every activation alive.
        options.execution_order = options.execution_order.PRIORITY_BASED
        options.enable_mem_pattern = False
        # Buffers are shared by the names of axes, which may lie, and a probe gives those axes different sizes.
        options.enable_mem_reuse = False
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")


class Optimiser(Provider):
    """Shows the CPU provider's graph with its fusions, but without its changes of layout."""

    def __init__(self, load: Load) -> None:
        import onnx

        from amp.model import walk

        with tempfile.TemporaryDirectory(prefix="amp-") as folder:
            self._path = Path(folder) / "optimised.onnx"
            super().__init__(replace(load, extended=True))
            self._ops = Counter(map(walk.op_name, walk.nodes(onnx.load(self._path, load_external_data=False).graph)))

    def _configure(self, options: Any, load: Load) -> None:
        super()._configure(options, load)
        options.optimized_model_filepath = str(self._path)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")

    def describe(self) -> Description:
        return Description(ops=self._ops)
