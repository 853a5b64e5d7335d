"""Norms, activations, folded constants and residual streams, and the check that every fusion must pass."""

import re

import numpy as np
import pytest
from graphs import converted, low_ops, model, ops, run, samples, weights
from transformers_in_text import assert_same_results, attention, feeds, run_passes

from amp.prepare import fusing
from amp.prepare.match import Kind, Lowering, Match
from amp.prepare.record import LoweringId

IO = "(float[N,T,8] x) => (float[N,T,8] y)"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


VALUES = {
    **{"v": normal(8, 8) / 3, "bias": normal(8, seed=1), "beta": normal(8, seed=2)},
    **{"gamma": np.linspace(1, 2, 8), "last": [-1], "eps": 1e-5, "one": 1.0, "two": 2.0, "three": 3.0, "half": 0.5},
    **{"root2": 2**0.5, "cubic": 0.044715, "scale": (2 / np.pi) ** 0.5, "slope": 1.702},
}
LAYER_NORM = (
    "m = ReduceMean(s, last) d = Sub(s, m) q = Pow(d, two) va = ReduceMean(q, last) e = Add(va, eps) r = Sqrt(e) "
    "n = Div(d, r) g = Mul(n, gamma) y = Add(g, beta)"
)
RMS_NORM = (
    "q = Mul(s, s) va = ReduceMean(q, last) e = Add(va, eps) r = Sqrt(e) i = Reciprocal(r) n = Mul(s, i) "
    "y = Mul(gamma, n)"
)
TANH = "u = Mul(c, cubic) a = Add(h, u) z = Mul(a, scale) t = Tanh(z) o = Add(t, one) k = Mul(h, half) y = Mul(k, o)"


def graph_of(body, io=IO, opset=18, **more):
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    return model(body, io, opset, **{name: value for name, value in (VALUES | more).items() if name in words})


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (f"s = Add(h, x) {LAYER_NORM}", "SkipLayerNormalization"),
        (f"s = Add(x, h) {RMS_NORM}", "SkipSimplifiedLayerNormalization"),
        ("s = Add(h, x) y = LayerNormalization(s, gamma, beta)", "SkipLayerNormalization"),
        ("d = Div(h, root2) e = Erf(d) o = Add(e, one) k = Mul(h, o) y = Mul(k, half)", "BiasGelu"),
        ("d = Div(h, root2) e = Erf(d) o = Add(one, e) k = Mul(half, o) y = Mul(h, k)", "BiasGelu"),
        ("y = Gelu(h)", "BiasGelu"),
        ('y = Gelu<approximate = "tanh">(h)', "FastGelu"),
        (f"c = Pow(h, three) {TANH}", "FastGelu"),
        (f"q = Mul(h, h) c = Mul(q, h) {TANH}", "FastGelu"),
    ],
)
def test_a_pattern_becomes_one_op_with_its_bias(body, op):
    graph = graph_of(f"p = MatMul(x, v) h = Add(p, bias) {body}", opset=20)
    prepared = run_passes(graph, target="cuda")
    assert ops(prepared.view.model.proto) == ["MatMul", op]
    assert_same_results(graph, prepared, samples(graph, scale=3)[0])


@pytest.mark.parametrize("body", ["s = Sigmoid(x) y = Mul(x, s)", "k = Mul(x, slope) s = Sigmoid(k) y = Mul(s, x)"])
def test_silu_and_its_kin(body):
    graph = graph_of(body)
    prepared = run_passes(graph, target="cuda")
    assert ops(prepared.view.model.proto) == ["QuickGelu"]
    assert_same_results(graph, prepared, samples(graph, scale=3)[0])


def test_a_curve_that_only_looks_like_gelu_is_left():
    graph = graph_of("d = Div(x, two) e = Erf(d) o = Add(e, one) k = Mul(x, o) y = Mul(k, half)")
    assert "Erf" in ops(run_passes(graph, target="cuda").view.model.proto)


def test_a_sum_that_is_read_again_is_still_given():
    graph = graph_of("h = MatMul(x, v) s = Add(h, x) n = LayerNormalization(s, gamma, beta) y = Mul(n, s)")
    prepared = run_passes(graph, target="cuda")
    assert ops(prepared.view.model.proto) == ["MatMul", "SkipLayerNormalization", "Mul"]
    assert_same_results(graph, prepared, samples(graph)[0])


def test_the_embedding_sum_with_its_norm():
    body = "a = Gather(words, ids) b = Gather(places, at) s = Add(a, b) y = LayerNormalization(s, gamma, beta)"
    tables = {"words": normal(20, 8), "places": normal(9, 8, seed=1)}
    graph = graph_of(body, "(int64[N,T] ids, int64[N,T] at) => (float[N,T,8] y)", **tables)
    prepared = run_passes(graph, target="cuda")
    assert ops(prepared.view.model.proto) == ["Cast", "Cast", "EmbedLayerNormalization"]
    assert_same_results(graph, prepared, {"ids": np.array([[3, 19, 0]]), "at": np.array([[8, 1, 2]])})


@pytest.mark.parametrize(("opset", "fused"), [(0, False), (23, True)])
def test_the_default_target_fuses_an_rms_norm_only_with_a_higher_opset(opset, fused):
    prepared = run_passes(graph_of(f"s = MatMul(x, v) {RMS_NORM}"), **({"opset": opset} if opset else {}))
    assert ("RMSNormalization" in ops(prepared.view.model.proto), prepared.view.model.opset) == (fused, opset or 18)
    assert ["--opset 23" in unfused.reason for unfused in prepared.unfused] == ([] if fused else [True])


def test_a_weight_norm_keeps_its_weight_once():
    body = "length = ReduceL2(big, first) unit = Div(big, length) made = Mul(unit, gain) y = MatMul(x, made)"
    stored = {"big": normal(64, 64), "gain": np.linspace(0.1, 1, 64)[None], "first": [0]}
    result = converted(graph_of(body, "(float[N,64] x) => (float[N,64] y)", **stored))
    assert [(value.dtype, value.shape) for value in weights(result.model).values()] == [(np.float16, (64, 64))]


def stream(norm, *, tied=False, shown=False):
    """Three pre-norm blocks, of which the first drives the residual stream far beyond fp16."""
    body, stored = "s0 = Gather(table, ids) ", {"table": normal(9000, 8) * 30}
    for block, gain in enumerate((2e5, 1e4, 1e4)):
        stored[f"v{block}"] = normal(8, 8, seed=block + 1) * gain / 8
        body += norm.replace("#", str(block)) + f" p{block} = MatMul(n{block}, v{block}) "
        body += f"s{block + 1} = Add(s{block}, p{block}) "
    body += norm.replace("#", "3")
    body += " y = Gemm<transB = 1>(n3, table)" if tied else " y = MatMul(n3, v)"
    outputs = "float[T,K] y, float[T,8] s3" if shown else "float[T,K] y"
    return graph_of(body, f"(int64[T] ids) => ({outputs})", eps=100.0, **stored)


ONE_OP = "n# = LayerNormalization<epsilon = 100.0>(s#, gamma, beta)"
SPELLED_OUT = "q# = Mul(s#, s#) m# = ReduceMean(q#, last) e# = Add(m#, eps) r# = Sqrt(e#) n# = Div(s#, r#)"
IDS = [{"ids": np.arange(first, first + 6)} for first in (0, 50, 700)]


@pytest.mark.parametrize("target", ["onnx", "cuda"])
@pytest.mark.parametrize("norm", [ONE_OP, SPELLED_OUT], ids=["one op", "spelled out"])
@pytest.mark.parametrize("extra", [{}, {"tied": True}, {"shown": True}], ids=str)
def test_a_residual_stream_is_scaled_whole(norm, target, extra, tmp_path):
    graph = stream(norm, **extra)
    result = converted(graph, target=target, data=IDS, tune=False, save_plan=tmp_path / "plan.json")
    assert (result.report.verdict, result.report.census.work_share) == ("passed", 1)
    assert any("residual stream that 4 norms read" in note for note in result.report.notes)
    assert not result.report.rescaled_nodes
    assert sum(value.size > 9000 for value in weights(result.model).values()) == 1
    if (norm == ONE_OP or target == "cuda") and "shown" not in extra:
        assert ops(result.model).count("Cast") == 1
    assert converted(graph, plan=tmp_path / "plan.json", verify=False).model == result.model


def test_the_branches_of_an_if_share_a_scaled_weight():
    def branch(tag):
        body = f"s0 = Gather(table, ids) {ONE_OP.replace('#', '0')} p0 = MatMul(n0, big) s1 = Add(s0, p0) "
        body += f"{ONE_OP.replace('#', '1')} p1 = MatMul(n1, other) s2 = Add(s1, p1) {ONE_OP.replace('#', '2')}"
        return re.sub(r"\b([snp]\d)\b", rf"\1{tag}", f"{tag}_branch = g () => (float[T,32] n2) {{ {body} }}")

    stored = {"table": normal(100, 32), "big": normal(32, 32, seed=1) * 2e4, "other": normal(32, 32, seed=2) * 1e3}
    body = f"y = If(use) <{branch('then')}, {branch('else')}>"
    graph = graph_of(body, "(int64[T] ids, bool use) => (float[T,32] y)", gamma=np.ones(32), beta=np.ones(32), **stored)
    result = converted(graph, data={"ids": np.arange(6), "use": True}, tune=False)  # one branch is never run
    assert sum("residual stream" in note for note in result.report.notes) == 2
    matrices = sorted((value.shape, value.dtype) for value in weights(result.model).values() if value.ndim == 2)
    assert matrices == [((32, 32), np.float16), ((32, 32), np.float16), ((100, 32), np.float16)]


def test_a_stream_that_fits_is_left_alone():
    result = converted(stream(ONE_OP), dtype="bf16", data=IDS, tune=False)
    assert not any("residual stream" in note for note in result.report.notes)


def with_a_bad_fusion(monkeypatch, build):
    """A fusion that takes each Relu, and is wrong about the one that makes `b`."""

    def find(view):
        for node in view.nodes:
            if node.op == "Relu":
                made = (
                    build if node.outputs[0] == "b" else lambda out, node: out.define("Relu", node.inputs, node.outputs)
                )
                form = Lowering(LoweringId("test"), lambda out, node=node, made=made: made(out, node))
                yield Match(Kind.ACTIVATION, node.outputs[0], [node], [form])

    monkeypatch.setattr(fusing, "_FINDERS", (find,))
    return model("p = MatMul(x, w) a = Relu(p) q = MatMul(a, w) b = Relu(q) r = MatMul(b, w) y = Relu(r)")


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(("op", "fault"), [("Abs", "the results differ"), ("my.ops.Relu", "does not load")])
def test_a_fusion_that_differs_or_does_not_load_is_dropped_with_a_note(op, fault, verify, monkeypatch):
    graph = with_a_bad_fusion(monkeypatch, lambda out, node: out.define(op, node.inputs, node.outputs))
    result = converted(graph, data=samples(graph), verify=verify)
    assert [(fused.form, fused.count) for fused in result.report.fused] == [("test", 2)]
    assert any(note.startswith("test was dropped for 'b'") and fault in note for note in result.report.notes)
    sample = samples(graph, seed=1)[0]
    assert np.allclose(run(result.model, sample)[0], run(graph, sample)[0], atol=0.01)


def test_without_samples_fusions_are_made_and_said_to_be_unchecked():
    result = converted(attention("causal"), target="cuda", verify=False)
    assert "Attention" in low_ops(result.model)[0]
    assert "the fusions were not checked against the original, since there are no samples" in result.report.notes


def test_a_report_gives_kernels_bytes_and_the_oldest_runtime():
    graph = attention("causal")
    report = converted(graph, target="cuda", data=feeds(graph, 2, 5)).report
    assert report.traffic.kernels < report.original_traffic.kernels / 2
    assert report.traffic.bytes_moved < report.original_traffic.bytes_moved / 2
    assert report.oldest_onnxruntime


@pytest.mark.parametrize(
    ("idle", "stays"),
    [
        ("e = Slice(x, eight, eight, last) s = Concat<axis = -1>(x, e)", []),
        ("s = Dropout(x, half)", []),
        ("s = Dropout(x, zero, training)", ["Dropout"]),
    ],
)
def test_a_node_that_changes_nothing_is_bypassed(idle, stays):
    graph = graph_of(f"{idle} y = Softmax(s)", eight=[8], zero=0.0, training=True)
    prepared = run_passes(graph)
    assert ops(prepared.view.model.proto) == [*stays, "Softmax"]
    assert_same_results(graph, prepared, samples(graph)[0])
