"""OpenVINO's CPU kernels."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

from amp.runtime.backends.base import Backend, Description, Engine, Load

PRECISION_HINT = "INFERENCE_PRECISION_HINT"
_BOOKKEEPING = {"Input", "Output", "Const"}
_MATMULS = {"FullyConnected", "MatMul", "Convolution", "Deconvolution", "RNNSeq", "RNNCell"}
_CAPABILITIES = {"bf16": "BF16", "f16": "FP16"}


def import_openvino() -> Any:
    """Importing it would report to Intel. Where its telemetry package cannot be imported, it uses a silent stub."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


class OpenVino(Backend):
    name, title, package = "openvino", "OpenVINO", "openvino"

    def __init__(self, load: Load) -> None:
        self._openvino = import_openvino()
        core = self._openvino.Core()
        with contextlib.chdir(load.weights_folder or "."):  # where a model that has no file looks for its weights
            model = core.read_model(load.content)
        nodes = model.get_ops()
        self._softmaxes = {node.get_friendly_name() for node in nodes if node.get_type_name() == "Softmax"}
        types = {port.get_element_type().get_type_name() for node in nodes for port in node.outputs()}
        low = next((name for name in _CAPABILITIES if name in types), None)
        self._is_native = not low or _CAPABILITIES[low] in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        # Only with the hint f32 does each node keep its type. An fp32 model is the yardstick, so it gets no other.
        settings = {PRECISION_HINT: "f32", **load.options} if low else {**load.options, PRECISION_HINT: "f32"}
        self._hint = settings[PRECISION_HINT]
        self._model = core.compile_model(model, "CPU", settings)
        self._request = self._model.create_infer_request()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """OpenVINO drops the inputs that nothing reads, and gives one tensor all the names that it had."""
        read = {name for port in self._model.inputs for name in port.get_names()}
        results = self._request.infer({name: value for name, value in feeds.items() if name in read})
        return {name: results[port] for port in self._model.outputs for name in port.get_names()}

    def describe(self) -> Description:
        engine = self._engine()
        if self._hint == "f32":
            return Description(engine)
        # The user's own hint narrows the fp32 nodes too, which only real 16-bit kernels can show.
        caveat = f"OpenVINO ran the matmuls in fp32, which hides what this {PRECISION_HINT} does"
        advice = f"with this {PRECISION_HINT}, OpenVINO narrows the fp32 nodes too; leave the option out"
        return Description(engine, caveat=caveat if engine.fp32_products == engine.products else "", advice=advice)

    def _engine(self) -> Engine:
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
            if is_attention or kind in _MATMULS:
                products += 1
                # A layer's precision is that of its first input, which for attention may be the mask.
                fp32_products += facts["outputPrecisions" if is_attention else "runtimePrecision"] == "f32"
        builder = f"OpenVINO {self._openvino.__version__.partition('-')[0]}"
        device = f"this processor with {PRECISION_HINT}={self._hint}"
        return Engine(builder, device, layers, attentions, products, fp32_products, is_native=self._is_native)


BACKEND = OpenVino
