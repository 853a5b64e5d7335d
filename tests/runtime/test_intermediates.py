"""Kernels written out: they compute what the op does, and show what it rounds or overflows inside."""

import numpy as np
import pytest
from graphs import converted, error, low_ops, mlp, model, reasons, run, samples
from onnx import TensorProto, helper

import amp
from amp.graph.view import View
from amp.model.builder import Builder, Names
from amp.model.load import load
from amp.policy.targets import load_target
from amp.runtime.intermediates.opening import open_fp32_kernels
from amp.runtime.intermediates.recurrence import write_steps


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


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


FLAT = {"q": normal(2, 3, 8), "k": normal(2, 5, 8), "v": normal(2, 5, 8, seed=1)}
SQUARE = {"q": normal(2, 3, 8), "k": normal(2, 3, 8, seed=1), "v": normal(2, 3, 8, seed=2)}
SPLIT = {"q": normal(2, 4, 3, 4), "k": normal(2, 2, 5, 4), "v": normal(2, 2, 5, 6)}
PAST = {"pk": normal(2, 2, 4, 4), "pv": normal(2, 2, 4, 4, seed=1)}
JOINED = {"x": normal(2, 3, 8), "p": normal(8, 24) / 3, "b": normal(24)}
SUMMED = {"x": normal(2, 3, 8), "s": normal(2, 3, 8, seed=1), "g": normal(8), "b": normal(8, seed=1)}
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
        {"ids": KEPT, "words": normal(2, 8), "places": normal(6, 8), "g": normal(8), "b": normal(8, seed=1)},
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
@pytest.mark.parametrize("opset", [7, 10, 22])
def test_a_recurrent_op_in_steps_computes_what_the_op_does(op, gates, direction, opset):
    sides = 1 + (direction == "bidirectional")
    feeds = {"x": normal(5, 2, 3), "u": normal(sides, 4 * gates, 3), "r": normal(sides, 4 * gates, 4) / 2}
    feeds |= {"b": normal(sides, 8 * gates), "n": np.array([5, 3], np.int32), "first": normal(sides, 2, 4)}
    outputs = "y, h, c" if op == "LSTM" else "y, h"
    original = graph_of(
        f'{outputs} = {op}<hidden_size = 4, direction = "{direction}">(x, u, r, b, n, first)', feeds, opset
    )
    stepped = load(original).copy()
    out = Builder(stepped.proto, stepped.proto.graph, Names(stepped.proto.graph))
    write_steps(out, out.take_nodes()[0], lambda body, state: state)
    assert_same_results(original, stepped.to_proto(), feeds)


def test_scores_are_rounded_inside_attention():
    """A large part that all keys share leaves the scores few digits for what tells the keys apart."""
    graph = model(
        "a = MatMul(x, w) q = Add(a, shared) v = MatMul(x, w) y = Attention(q, q, v)",
        "(float[1,1,16,4] x) => (float[1,1,16,4] y)",
        23,
        w=np.diag([0, 1.0, 1, 1]),
        shared=[128.0, 0, 0, 0],
    )
    assert reasons(converted(graph))["y"].startswith("tuner")


def test_a_state_that_is_rounded_at_each_step_stops_counting():
    open_gates = np.array([[12.0, 12, 12, 1, 0, 0, 0, 0]])
    zeros = np.zeros((1, 4, 1))
    graph = model(
        "y, h, c = LSTM<hidden_size = 1>(x, u, u, b)", "(float[T,1,1] x) => (float[1,1,1] c)", 22, u=zeros, b=open_gates
    )
    with pytest.raises(amp.VerificationError) as failure:
        converted(graph, dtype="bf16", data={"x": normal(1000, 1, 1)})
    assert error(failure.value.result.report) == pytest.approx(1 - 256 / 762, abs=0.02)


@pytest.mark.parametrize("op", ["Elu(h)", "LSTM<hidden_size = 4>(h, u, u)"])
def test_what_is_coarse_near_zero_on_cuda_stays_fp32_for_tiny_inputs(op):
    body = f"h = MatMul(x, w) e = {op} y = MatMul(e, w)"
    result_shape = "[32,1,4]" if "Elu" in op else "[32,1,1,4]"
    graph = model(body, f"(float[32,1,4] x) => (float{result_shape} y)", u=normal(1, 16, 4) / 3)
    assert "e" in reasons(converted(graph, target="cuda", data=samples(graph, scale=2e-3)))
    assert "e" not in reasons(converted(graph, target="cuda"))


def test_a_pool_whose_sum_overflows_on_webgpu_stays_fp32():
    graph = model(
        "c = Conv(x, k) p = GlobalAveragePool(c) y = Conv(p, k)",
        "(float[1,1,8,8] x) => (float[1,1,1,1] y)",
        k=np.ones((1, 1, 1, 1)),
    )
    data = {"x": 2000 + normal(1, 1, 8, 8)}
    assert "a sum inside it reaches" in reasons(converted(graph, target="webgpu", data=data))["p"]
    for_others = converted(graph, data=data)
    assert "GlobalAveragePool" in low_ops(for_others.model)
    assert amp.verify(graph, for_others.model, data=data, target="webgpu").verdict == "failed"


def test_einsum_sums_as_matmul_does_on_webgpu():
    errors, weight = [], np.random.default_rng(0).random((4096, 16))
    for product in ("MatMul", 'Einsum<equation = "ik,kj->ij">'):
        graph = model(f"y = {product}(x, k)", "(float[2,4096] x) => (float[2,16] y)", k=weight)
        errors.append(error(converted(graph, target="webgpu", tolerance=9, data={"x": abs(normal(2, 4096))}).report))
    assert errors[0] > 0.02
    assert errors[1] == pytest.approx(errors[0], rel=0.3)


def test_a_target_may_say_that_its_norms_square_in_16_bits(tmp_path):
    (tmp_path / "old.toml").write_text('format = 2\n[inside]\nrounds_totals = ["com.microsoft.SkipLayerNormalization"]')
    graph = model(
        "h = MatMul(x, w) n = com.microsoft.SkipLayerNormalization(h, x, g) y = MatMul(n, w)",
        "(float[1,2,4] x) => (float[1,2,4] y)",
        g=np.ones(4),
    )
    data = samples(graph, scale=300)
    assert "n" in reasons(converted(graph, target=tmp_path / "old.toml", data=data))
    assert "n" not in reasons(converted(graph, data=data))


@pytest.mark.parametrize(
    ("entry", "message"),
    [('rounds_state = ["Relu"]', "op for rounds_state"), ("near_zero_error = { Elu = 2.0 }", "between 1e-9 and 1")],
)
def test_what_the_twin_cannot_model_is_refused(tmp_path, entry, message):
    (tmp_path / "device.toml").write_text(f"format = 2\n[inside]\n{entry}")
    with pytest.raises(amp.InputError, match=message):
        load_target(tmp_path / "device.toml")


def test_the_tuner_leaves_more_margin_where_the_error_is_drawn():
    graph = mlp(256, 4)
    for target, is_tuned in (("webgpu", True), ("cuda", False)):
        untuned = error(converted(graph, target=target, tune=False).report)
        report = converted(graph, target=target, tolerance=untuned / 0.6).report
        assert (report.census.work_share < 1) == is_tuned
        assert error(report) <= (0.75 if is_tuned else 1) * untuned
