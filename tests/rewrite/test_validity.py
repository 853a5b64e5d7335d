"""amp's own results are valid as they come, with no repair."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import LOW, converted, low_ops, model, reasons
from onnx import helper, numpy_helper
from random_graphs import wide_case

import amp

LEVELS = ["conservative", "balanced", "aggressive", "weights"]
GRAPHS = int(os.environ.get("AMP_RANDOM_GRAPHS", 36))


def is_valid(proto):
    """Sparse weights count as dense ones, as they do for a runtime."""
    proto = onnx.ModelProto.FromString(proto.SerializeToString())
    for weight in proto.graph.sparse_initializer:
        values = numpy_helper.to_array(weight.values)
        proto.graph.initializer.append(numpy_helper.from_array(np.zeros(weight.dims, values.dtype), weight.values.name))
    proto.graph.ClearField("sparse_initializer")
    try:
        onnx.checker.check_model(proto, full_check=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True


def load_error(proto):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        onnxruntime.InferenceSession(proto.SerializeToString(), options)
    except Exception as error:
        return str(error)
    return None


@pytest.mark.parametrize("level", LEVELS)
def test_random_graphs_convert_to_valid_models(level):
    faults = {}
    for seed in range(GRAPHS):
        graph, options = wide_case(seed)
        assert is_valid(graph), seed
        try:
            result = amp.convert(graph, verify=False, level=level, **options)
        except amp.VerificationError as error:
            result = error.result
            if not all("tensorrt cannot run" in problem for problem in result.report.problems):  # as for sequences
                faults[seed] = str(error)
                continue
        repairs = [node.reason for node in result.report.fp32_nodes if node.rule == "repair"]
        if repairs or not is_valid(result.model):
            faults[seed] = repairs[:1]
        elif load_error(amp.twin(result.model)) and not load_error(amp.twin(graph)):
            faults[seed] = load_error(amp.twin(result.model))
    assert not faults


def with_sparse_weight(body, values):
    graph = model(body)
    stored, places = numpy_helper.from_array(np.array(values, np.float32), "s"), np.array([0, 5, 10, 15])
    graph.graph.sparse_initializer.append(helper.make_sparse_tensor(stored, numpy_helper.from_array(places), [4, 4]))
    return graph


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_sparse_weight_is_stored_in_16_bits_and_stays_sparse(dtype):
    graph = with_sparse_weight("y = MatMul(x, s)", [1, 2, 3, 4])
    result = amp.convert(graph, data={"x": np.eye(2, 4, dtype=np.float32) / 3}, dtype=dtype)
    assert (result.report.verdict, low_ops(result.model)) == ("passed", ["MatMul"])
    assert [weight.values.data_type for weight in result.model.graph.sparse_initializer] == [LOW[dtype]]


def test_a_sparse_weight_beyond_the_range_stays_fp32():
    result = amp.convert(with_sparse_weight("y = MatMul(x, s)", [1, 2, 3, 1e6]), verify=False)
    assert reasons(result)["y"].startswith("constant too large")


def test_an_op_whose_definition_holds_fp32_constants_stays_fp32():
    graph = model(
        "a = MatMul(x, w) y = MeanVarianceNormalization<axes = [2, 3]>(a)", "(float[1,2,4,4] x) => (float[1,2,4,4] y)"
    )
    result = converted(graph, level="aggressive")
    assert (result.report.verdict, low_ops(result.model)) == ("passed", ["MatMul"])
    assert reasons(result)["y"].startswith("schema")
