"""A runtime's own fusions of quantised nodes survive."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import converted, model, reasons, samples

import amp
from amp.plan import planner
from amp.plan.reasons import Rule


def weight_only():
    """Products of 4-bit weights, beside one of plain weights."""
    random = np.random.default_rng(0)
    body = """a = MatMul(x, plain) d = DequantizeLinear<axis = 0, block_size = 32>(q, scales)
        b = MatMul(a, d) y = Relu(b)"""
    weights = {"plain": random.standard_normal((64, 64)) / 8, "scales": np.full((2, 64), 0.03)}
    graph = model(body, "(float[N,64] x) => (float[N,64] y)", opset=21, **weights)
    graph.graph.initializer.append(
        onnx.helper.make_tensor("q", onnx.TensorProto.INT4, (64, 64), random.integers(-8, 8, 4096))
    )
    return graph


def both_operands():
    random = np.random.default_rng(0)
    body = """xq = QuantizeLinear(x, s, z) xd = DequantizeLinear(xq, s, z) d = DequantizeLinear(q, t, zero)
        b = MatMul(xd, d) bq = QuantizeLinear(b, s, z) bd = DequantizeLinear(bq, s, z) y = MatMul(bd, plain)"""
    weights = {"plain": random.standard_normal((64, 64)) / 8, "q": random.integers(-60, 60, (64, 64), np.int8)}
    io = "(float[N,64] x) => (float[N,64] y)"
    return model(body, io, s=0.03, t=0.003, z=np.uint8(128), zero=np.int8(0), **weights)


def optimised_ops(proto, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


@pytest.mark.parametrize(("make", "kernel"), [(weight_only, "MatMulNBits"), (both_operands, "QLinearMatMul")])
def test_quantised_products_stay_fused(make, kernel, tmp_path):
    result = converted(make(), verify=False)
    assert reasons(result)["b"].startswith("quantised")
    assert optimised_ops(result.model, tmp_path)[kernel] == optimised_ops(make(), tmp_path)[kernel] == 1
    assert result.report.census.work_share == 0.5


def test_a_fusion_that_no_hazard_foresaw_is_repaired(monkeypatch):
    others = [hazard for hazard in planner.all_hazards() if hazard.rule is not Rule.QUANTISED]
    monkeypatch.setattr(planner, "all_hazards", lambda: others)
    assert "repair: in fp16, onnxruntime fuses only 0 quantised" in reasons(converted(weight_only()))["b"]


def test_another_tools_file_that_loses_the_fusion_gains_nothing():
    graph = weight_only()
    other = converted(graph, verify=False, force_low="b").model
    assert "fuses only 0 quantised kernels" in amp.verify(graph, other, data=samples(graph)).no_gain
