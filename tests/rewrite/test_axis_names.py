"""A name that two inputs share does not make onnxruntime give their tensors one buffer."""

import numpy as np
import onnxruntime
import pytest
from graphs import converted, model, relative_error, run

# `p` is free by the time that `r` is made, and by the names they have one shape.
BODY = "p = MatMul(a, w) g = Gemm<transA = 1>(p, p) r = MatMul(b, g) y = MatMul(r, w)"


def two_lists(first, second):
    return model(BODY, f"(float[{first},4] a, float[{second},4] b) => (float[?,?] y)")


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_sizes_of_one_name_may_differ_in_the_result(level):
    graph, options = two_lists("n", "n"), onnxruntime.SessionOptions()
    result = converted(graph, verify=False)
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    feeds = {"a": np.full((2, 4), 0.5, np.float32), "b": np.ones((7, 4), np.float32)}
    (actual,) = onnxruntime.InferenceSession(result.model.SerializeToString(), options).run(None, feeds)
    assert relative_error(run(two_lists("n", "m"), feeds)[0], actual) < 0.01
    assert result.model.graph.input == graph.graph.input


def test_names_that_are_true_add_nothing():
    assert not converted(two_lists("n", "m"), verify=False).model.graph.value_info
