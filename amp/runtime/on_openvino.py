"""Running a model on OpenVINO's CPU kernels. It loads native code, so only workers call it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

from amp.runtime.engine import Engine

PACKAGE = "openvino"
PRECISION_HINT = "INFERENCE_PRECISION_HINT"
_BOOKKEEPING = {"Input", "Output", "Const"}
_PRODUCTS = {"FullyConnected", "MatMul", "Convolution", "Deconvolution", "RNNSeq", "RNNCell"}
_CAPABILITIES = {"bf16": "BF16", "f16": "FP16"}


def import_openvino() -> Any:
    """Importing it would report to Intel. Where its telemetry package cannot be imported, it uses a silent stub."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


class Compiled:
    def __init__(self, content: bytes, weights_folder: str | None, options: Mapping[str, str]) -> None:
        self._openvino = import_openvino()
        core = self._openvino.Core()
        with contextlib.chdir(weights_folder or "."):  # where a model that has no file looks for its weights
            model = core.read_model(content)
        nodes = model.get_ops()
        self._softmaxes = {node.get_friendly_name() for node in nodes if node.get_type_name() == "Softmax"}
        types = {port.get_element_type().get_type_name() for node in nodes for port in node.outputs()}
        low = next((name for name in _CAPABILITIES if name in types), None)
        self._is_native = not low or _CAPABILITIES[low] in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        # Only with the hint f32 does each node keep its type. An fp32 model is the yardstick, so it gets no other.
        settings = {PRECISION_HINT: "f32", **options} if low else {**options, PRECISION_HINT: "f32"}
        self._hint = settings[PRECISION_HINT]
        self._model = core.compile_model(model, "CPU", settings)
        self._request = self._model.create_infer_request()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """OpenVINO drops the inputs that nothing reads, and gives one tensor all the names that it had."""
        read = {name for port in self._model.inputs for name in port.get_names()}
        results = self._request.infer({name: value for name, value in feeds.items() if name in read})
        return {name: results[port] for port in self._model.outputs for name in port.get_names()}

    def engine(self) -> Engine:
        layers = attentions = products = fp32_products = 0
        for node in self._model.get_runtime_model().get_ops():
            facts = {key: value.astype(str) for key, value in node.get_rt_info().items()}
            kind, made_from = facts["layerType"], facts["originalLayersNames"]
            if kind in _BOOKKEEPING:
                continue
            is_attention = kind == "ScaledDotProductAttention" or (
                kind == "Subgraph" and not self._softmaxes.isdisjoint(made_from.split(","))
            )
            layers += 1
            attentions += is_attention
            if is_attention or kind in _PRODUCTS:
                products += 1
                # A layer's precision is that of its first input, which for attention may be the mask.
                fp32_products += facts["outputPrecisions" if is_attention else "runtimePrecision"] == "f32"
        builder = f"OpenVINO {self._openvino.__version__.partition('-')[0]}"
        device = f"this processor with {PRECISION_HINT}={self._hint}"
        return Engine(builder, device, layers, attentions, products, fp32_products, is_native=self._is_native)
