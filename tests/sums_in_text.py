"""Small models whose long sums suffer when they are held in fp16."""

import numpy as np
from graphs import model


def long_sums():
    """A product of 8,192 terms, and then one of 16."""
    random = np.random.default_rng(0)
    weights = {"long": random.standard_normal((8192, 16)) / 90, "short": random.standard_normal((16, 16)) / 4}
    body = "a = Gemm(x, long, bias) y = MatMul(a, short)"
    return model(body, "(float[32,8192] x) => (float[32,16] y)", bias=random.standard_normal(16) / 4, **weights)


def self_attention(tokens, gain=1.0):
    """Two heads of 32, spelled out. `gain` sharpens the scores."""
    random = np.random.default_rng(0)
    lines = [
        f"{n}0 = MatMul(x, w{n}) {n}1 = Reshape({n}0, split) {n} = Transpose<perm = {order}>({n}1)"
        for n, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    ]
    lines += [
        "scores = MatMul(q, k) scaled = Mul(scores, scale) weights = Softmax(scaled) heads = MatMul(weights, v)",
        "rows = Transpose<perm = [0, 2, 1, 3]>(heads) joined = Reshape(rows, flat) y = MatMul(joined, wo)",
    ]
    weights = {f"w{n}": random.standard_normal((64, 64)) / 8 for n in "qkvo"}
    io = f"(float[1,{tokens},64] x) => (float[1,{tokens},64] y)"
    return model(" ".join(lines), io, split=[0, 0, 2, 32], flat=[0, 0, 64], scale=gain / 32**0.5, **weights)
