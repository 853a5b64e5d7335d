"""Norms and attention as Keras and Flax export them."""

import numpy as np
import pytest
from graphs import model, ops
from transformers_in_text import assert_same_results, run_passes

RANDOM = np.random.default_rng(0)
STORED = {
    **{
        "gamma": RANDOM.standard_normal(8),
        "beta": RANDOM.standard_normal(8),
        "wide": RANDOM.standard_normal((1, 1, 8)),
    },
    **{"last": [-1], "second": [1], "eps": 1e-3, "zero": 0.0, "count": 8.0, "seven": 7.0, "half": 0.5},
}
FAST_VARIANCE = "q = Mul(x, x) mq = ReduceMean(q, last) m = ReduceMean(x, last) mm = Mul(m, m) d = Sub(mq, mm) "
ROOT = "e = Add(v, eps) r = Sqrt(e) inverse = Reciprocal(r) factor = Mul(inverse, gamma) "
CENTRED = "c = Sub(x, m) s = Mul(c, factor) y = Add(s, beta)"
NORMS = {
    "Keras, with pools": "m = GlobalAveragePool(x) c = Sub(x, m) q = Mul(c, c) mq = GlobalAveragePool(q) "
    f"rest = GlobalAveragePool(c) mm = Mul(rest, rest) d = Sub(mq, mm) v = Max(d, zero) {ROOT} "
    "s = Mul(c, factor) y = Add(s, beta)",
    "Keras, as a batch norm": f"m = ReduceMean(x, last) c = Sub(x, m) q = Mul(c, c) v = ReduceMean(q, last) {ROOT} "
    "s = Mul(x, factor) shift = Mul(m, factor) offset = Sub(beta, shift) y = Add(s, offset)",
    "Flax": f"{FAST_VARIANCE} v = Max(zero, d) {ROOT} {CENTRED}",
    "Flax, with sums": "q = Mul(x, x) sq = ReduceSum<keepdims = 0>(q, last) mq = Div(sq, count) "
    "sum = ReduceSum<keepdims = 0>(x, last) mean = Div(sum, count) mm = Mul(mean, mean) d = Sub(mq, mm) "
    f"kept = Relu(d) v = Unsqueeze(kept, last) m = Unsqueeze(mean, last) {ROOT.replace('gamma', 'wide')} {CENTRED}",
    "Flax, RMS": f"q = Mul(x, x) v = ReduceMean(q, last) {ROOT} y = Mul(x, factor)",
}
OTHERS = {
    "a floor under the variance": f"{FAST_VARIANCE} v = Max(half, d) {ROOT} {CENTRED}",
    "the unbiased variance": NORMS["Flax, with sums"].replace("Div(sq, count)", "Div(sq, seven)"),
    "another axis": NORMS["Flax"].replace("last", "second"),
    "statistics along the wrong axis": NORMS["Flax, with sums"].replace("(kept, last)", "(kept, second)"),
}


def prepared_norm(body):
    graph = model(body, "(float[N,8,8] x) => (float[N,8,8] y)", 23, **{k: v for k, v in STORED.items() if k in body})
    prepared = run_passes(graph)
    for scale in (1e-3, 1, 100):
        assert_same_results(graph, prepared, {"x": scale * RANDOM.standard_normal((3, 8, 8), np.float32)}, 1e-4)
    return [op for op in ops(prepared.view.model.proto) if op != "Reshape"]


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_found_by_what_it_computes(name):
    assert prepared_norm(NORMS[name]) == ["RMSNormalization" if "RMS" in name else "LayerNormalization"]


@pytest.mark.parametrize("name", OTHERS)
def test_what_only_looks_like_a_norm_stays(name):
    assert "Sqrt" in prepared_norm(OTHERS[name])


def einsum(left, right, result):
    """As tf2onnx writes a batched product of [B, H, rows, 1, n] and [B, H, 1, columns, n], with sizes that it reads."""
    text = """@ls = Shape(LEFT) @rs = Shape(RIGHT) @lb = Gather(@ls, batch) @rb = Gather(@rs, batch) @b = Max(@lb, @rb)
        @rows = Gather(@ls, two) @columns = Gather(@rs, three) @n = Gather(@ls, four) @count = ReduceProd(@lb)
        @flat = Concat<axis = 0>(@count, rest, @n) @l = Reshape(LEFT, @flat) @r = Reshape(RIGHT, @flat)
        @t = Transpose<perm = [0, 2, 1]>(@r) @p = MatMul(@l, @t) @shape = Concat<axis = 0>(@b, @rows, @columns, one)
        @wide = Reshape(@p, @shape) @ = Squeeze(@wide, four) """
    return text.replace("LEFT", left).replace("RIGHT", right).replace("@", result)


def test_attention_is_found_through_a_decomposed_einsum():
    body = """heads = Reshape(x, split) q5 = Unsqueeze(heads, three) q = Transpose<perm = [0, 2, 1, 3, 4]>(q5)
        k5 = Unsqueeze(heads, one) k = Transpose<perm = [0, 3, 1, 2, 4]>(k5)
        v5 = Unsqueeze(heads, two) v = Transpose<perm = [0, 3, 2, 4, 1]>(v5) """
    body += einsum("q", "k", "scores") + "s = Mul(scores, scale) p = Softmax(s) p5 = Unsqueeze(p, three) "
    body += einsum("p5", "v", "mixed") + "back = Transpose<perm = [0, 2, 1, 3]>(mixed) y = Reshape(back, joined)"
    sizes = {"one": [1], "two": [2], "three": [3], "four": [4], "rest": [-1], "batch": [0, 1]}
    graph = model(
        body, "(float[B,S,32] x) => (float[B,S,32] y)", split=[0, 0, 4, 8], joined=[0, 0, 32], scale=0.3, **sizes
    )
    prepared = run_passes(graph, target="cuda")
    assert not {"Softmax", "MatMul", "Transpose"} & set(ops(prepared.view.model.proto))
    assert_same_results(graph, prepared, {"x": RANDOM.standard_normal((3, 5, 32), np.float32)})
