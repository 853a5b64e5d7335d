"""Kernels written out: they compute what the op does, and show what it rounds or overflows inside."""

import numpy as np
import pytest
from graphs import model, run
from onnx import TensorProto, helper

from amp.graph.view import View
from amp.model.builder import Builder, Names
from amp.model.load import load
from amp.policy.targets import load_target
from amp.runtime.insides.opening import open_fp32_kernels
from amp.runtime.insides.recurrence import write_steps

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def graph_of(node, feeds, opset=24):
    """One node, whose inputs are the feeds and whose outputs are the names before its `=`."""
    declared = []
    for name, value in feeds.items():
        kind = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(value.dtype)).lower()
        declared.append(f"{kind}{list(value.shape)} {name}")
    made = model(node, f"({', '.join(declared)}) => ()", opset)
    for name in filter(None, made.graph.node[0].output):
        elem = TensorProto.INT32 if name == "lengths" else TensorProto.FLOAT
        made.graph.output.append(helper.make_tensor_value_info(name, elem, None))
    return made


def assert_same_results(original, written_out, feeds):
    for expected, actual in zip(run(original, feeds), run(written_out, feeds), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-4)


FLAT = {"q": normal(2, 3, 8), "k": normal(2, 5, 8), "v": normal(2, 5, 8)}
SQUARE = {"q": normal(2, 3, 8), "k": normal(2, 3, 8), "v": normal(2, 3, 8)}
SPLIT = {"q": normal(2, 4, 3, 4), "k": normal(2, 2, 5, 4), "v": normal(2, 2, 5, 6)}
PAST = {"pk": normal(2, 2, 4, 4), "pv": normal(2, 2, 4, 4)}
JOINED = {"x": normal(2, 3, 8), "p": normal(8, 24) / 3, "b": normal(24)}
SUMMED = {"x": normal(2, 3, 8), "s": normal(2, 3, 8), "g": normal(8), "b": normal(8)}
KEPT = np.array([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0]], np.int32)
HEADS = "q_num_heads = 2, kv_num_heads = 2"
MULTI = "com.microsoft.MultiHeadAttention<num_heads = 2"
OPENED = {
    "grouped keys": ("y = Attention<scale = 0.3, softcap = 2.0>(q, k, v)", SPLIT),
    "flags": (f"y = Attention<{HEADS}>(q, k, v, m)", FLAT | {"m": np.tile(KEPT[:, None, None], (1, 1, 3, 1)) > 0}),
    "a bias": (f"y = Attention<{HEADS}>(q, k, v, m)", FLAT | {"m": normal(3, 5)}),
    "a cache": (f'y, nk, nv = Attention<{HEADS}, is_causal = 1>(q, k, v, "", pk, pv)', SQUARE | PAST),
    "a key mask": (f"y = {MULTI}, mask_filter_value = -1e30>(q, k, v, b, m)", FLAT | {"b": normal(24), "m": KEPT}),
    "a row mask": (f'y = {MULTI}>(q, k, v, "", m)', FLAT | {"m": np.tile(KEPT[:1, None], (2, 3, 1))}),
    "split keys": (f'y = {MULTI}>(q, pk, pv, "", "", m)', {"q": FLAT["q"], "m": normal(1, 2, 3, 4)} | PAST),
    "causal with a cache": (f'y, nk, nv = {MULTI}, unidirectional = 1>(q, k, v, "", "", "", pk, pv)', SQUARE | PAST),
    "projections": (
        'y = com.microsoft.Attention<num_heads = 2>(x, p, b, m, "", a)',
        JOINED | {"m": np.array([3, 1], np.int32), "a": normal(2, 2, 3, 3)},
    ),
    "narrow values": (
        "y = com.microsoft.Attention<num_heads = 2, unidirectional = 1, qkv_hidden_sizes = [10, 10, 4]>(x, p, b)",
        JOINED,
    ),
    "layer norm": ('y, "", "", t = com.microsoft.SkipLayerNormalization(x, s, g, b, g)', SUMMED),
    "rms norm": ('y, "", "", t = com.microsoft.SkipSimplifiedLayerNormalization(x, s, g, b)', SUMMED),
    "gelu": ("y = com.microsoft.BiasGelu(x, b)", SUMMED),
    "fast gelu": ("y = com.microsoft.FastGelu(x, b)", SUMMED),
    "embeddings": (
        "y, lengths = com.microsoft.EmbedLayerNormalization(ids, ids, words, places, words, g, b)",
        {"ids": KEPT, "words": normal(2, 8), "places": normal(6, 8), "g": normal(8), "b": normal(8)},
    ),
}


@pytest.mark.parametrize(("node", "feeds"), OPENED.values(), ids=OPENED)
def test_an_opened_kernel_computes_what_the_op_does(node, feeds):
    original = graph_of(node, feeds)
    view = View(load(original))
    opened = view.model.copy()
    open_fp32_kernels(opened, view, load_target("onnx").arithmetic.inside)
    assert len(opened.proto.graph.node) > 1
    assert_same_results(original, opened.to_proto(), feeds)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_a_recurrent_op_in_steps_computes_what_the_op_does(op, gates, direction):
    sides = 1 + (direction == "bidirectional")
    feeds = {"x": normal(5, 2, 3), "u": normal(sides, 4 * gates, 3), "r": normal(sides, 4 * gates, 4) / 2}
    feeds |= {"b": normal(sides, 8 * gates), "n": np.array([5, 3], np.int32), "first": normal(sides, 2, 4)}
    outputs = "y, h, c" if op == "LSTM" else "y, h"
    original = graph_of(f'{outputs} = {op}<hidden_size = 4, direction = "{direction}">(x, u, r, b, n, first)', feeds)
    stepped = load(original).copy()
    out = Builder(stepped.proto, stepped.proto.graph, Names(stepped.proto.graph))
    write_steps(out, out.take_nodes()[0], lambda body, state: state)
    assert_same_results(original, stepped.to_proto(), feeds)
