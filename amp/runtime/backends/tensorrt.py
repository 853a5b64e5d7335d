"""TensorRT-RTX's builder, which needs no GPU."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from amp.runtime.backends.base import Backend, Description, Engine, Load, Profile

_CAPABILITY = 89  # the layers are listed only in an engine for a single kind of card
_BOOKKEEPING = {"signal", "wait", "shape_call"}
_MATMULS = {"gemm", "correlation", "deconv", "runtime_fusion"}
_ATTENTION = "_gemm_mha"
_NARROW_TYPE = re.compile(r"Datatype: (?:Half|BFloat16|Int8|Int4|FP8|FP4)", re.IGNORECASE)


class TensorRt(Backend):
    name, title, package, runs = "tensorrt", "TensorRT-RTX", "tensorrt_rtx", False

    def __init__(self, load: Load) -> None:
        self._engine = build(load.content, load.weights_folder, load.profile)

    def describe(self) -> Description:
        return Description(self._engine)


BACKEND = TensorRt


def build(content: bytes, weights_folder: str | None, profile: Profile) -> Engine:
    import tensorrt_rtx as trt

    errors: list[str] = []
    listings: list[str] = []

    class Log(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                errors.append(message)
            elif message.startswith("Layers:"):  # the engine's own inspector would need a GPU
                listings.append(message)

    log = Log()
    builder = trt.Builder(log)
    try:
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, log)
        if not parser.parse(content, str(Path(weights_folder or ".") / "model.onnx")):
            raise RuntimeError(str(parser.get_error(0)))
        config = builder.create_builder_config()
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{_CAPABILITY}"), 0)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        config.add_optimization_profile(_filled(builder.create_optimization_profile(), network, profile))
        if builder.build_serialized_network(network, config) is None:
            raise RuntimeError(errors[0] if errors else "the builder gives no reason")
    finally:
        network = parser = config = builder = None  # all must go before their log does
    return read_listing(f"TensorRT-RTX {trt.__version__}", listings[-1].splitlines() if listings else [])


def _filled(ranges: Any, network: Any, profile: Profile) -> Any:
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            values = [np.ravel(value) for value in profile.integers[tensor.name]]
            ranges.set_shape_input(tensor.name, *_least_usual_most(values))
        elif -1 in tuple(tensor.shape):
            ranges.set_shape(tensor.name, *_least_usual_most(profile.shapes[tensor.name]))
    return ranges


def _least_usual_most(seen: Sequence[Any]) -> tuple[list[int], list[int], list[int]]:
    most = np.max(seen, axis=0).tolist()
    return np.min(seen, axis=0).tolist(), most, most


def read_listing(builder: str, lines: Sequence[str]) -> Engine:
    """From lines like "Name: N, LayerType: T, Inputs: [...], Constants: [...], Outputs: [...]"."""
    layers = attentions = products = fp32_products = 0
    for line in lines:
        layer = re.match(r"Name: (.*?), LayerType: (\w+), (.*?)Outputs:", line)
        if not layer or layer[2] in _BOOKKEEPING:
            continue
        name, kind, operands = layer.groups()
        layers += 1
        attentions += name.startswith(_ATTENTION)
        if kind in _MATMULS or name.startswith(_ATTENTION):
            products += 1
            fp32_products += len(_NARROW_TYPE.findall(operands)) < 2
    return Engine(builder, f"SM {_CAPABILITY}", layers, attentions, products, fp32_products)
