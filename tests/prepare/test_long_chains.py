"""No analysis recurses as deep as the graph is long."""

from itertools import pairwise

import numpy as np
import pytest
from graphs import model, ops
from transformers_in_text import run_passes

ATTENTION = "t = Transpose<perm = [0, 1, 3, 2]>(q) s = MatMul(q, t) m = Add(s, bias) p = Softmax(m) y = MatMul(p, q)"


def chain(op, source, result):
    names = [source, *(f"{result}{index}" for index in range(1199)), result]
    return " ".join(f"{after} = {op.replace('@', before)}" for before, after in pairwise(names))


def prepared_ops(body):
    stored = {"one": [1], "two": [2], "end": [10**6], "stored": np.ones((1, 1, 1, 1))}
    graph = model(body, "(float[B,2,S,8] x, float[B,1,1,S] mask) => (float[?,?,?,?] y)", **stored)
    return ops(run_passes(graph, target="cuda").view.model.proto)


@pytest.mark.parametrize("op", ["Transpose<perm = [0, 1, 3, 2]>(@)", "Slice(@, one, end, two)"])
def test_a_long_way_to_the_queries(op):
    made = prepared_ops(f"{chain(op, 'x', 'q')} bias = Neg(mask) {ATTENTION}")
    assert "Softmax" not in made


def test_a_long_way_to_the_mask():
    assert "Softmax" not in prepared_ops(f"q = Relu(x) {chain('Neg(@)', 'mask', 'bias')} {ATTENTION}")


def test_a_long_constant_is_folded():
    assert prepared_ops(f"{chain('Sqrt(@)', 'stored', 'c')} y = Add(x, c)") == ["Add"]


def test_a_long_curve_is_no_activation():
    assert prepared_ops(f"{chain('Tanh(@)', 'x', 'c')} y = Mul(x, c)").count("Tanh") == 1200
