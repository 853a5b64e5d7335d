"""The file as its users run it, on its target, and charged only with its own error."""

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import converted, low_ops, mlp, model, relative_error, samples

import amp


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def test_what_tf32_costs_is_a_note():
    graph = model("a = Add(x, k) h = MatMul(a, v) y = MatMul(h, w)", k=300.0, v=np.eye(4) - 0.25)
    itself = amp.verify(graph, graph, data=samples(graph), target="cuda")
    result = converted(graph, target="cuda").report
    for report in (itself, result):
        assert report.verdict == "passed"
        assert "TF32" in report.verification.notes[0]
        assert report.verification.notes[0] in report.notes
    assert converted(mlp(), target="cuda", keep_fp32="m0").report.verification.notes == ()


def test_a_16_bit_original_passes_against_itself_on_a_target_that_sums_in_16_bits():
    io = "(float[2,4096] x) => (float[2,16] y)"
    graph = model("y = MatMul(x, k)", io, k=abs(normal(4096, 16)))
    half, data = converted(graph, verify=False).model, {"x": abs(normal(2, 4096, seed=1))}
    assert amp.verify(graph, half, data=data, target="webgpu").verdict == "failed"
    report = amp.verify(half, half, data=data, target="webgpu")
    assert report.verdict == "passed"
    assert "changes the original's results too" in report.verification.notes[0]


def unsteady():
    """The optimiser folds two factors, which changes the last bit, and the sine makes that a large error."""
    body = "c = Conv(x, k) m = Mul(c, f) a = Mul(m, big) noise = Sin(a) h = MatMul(x, w) y = ReduceLogSumExp(h, last)"
    io = "(float[1,1,4,4] x) => (float[1,1,4,4] noise, float[1,1,4,1] y)"
    return model(body, io, k=[[[[0.3]]]], f=[[[1.7]]], big=1e7, w=np.eye(4), last=[3])


def test_the_original_passes_against_itself_on_a_provider_that_changes_its_results():
    report = amp.verify(unsteady(), unsteady(), data=samples(unsteady()), provider="cpu")
    assert report.verdict == "passed"
    assert "changes the original's results too" in report.verification.notes[0]


def test_an_unsteady_output_of_the_original_excuses_no_other_output():
    """The CPU's fp16 ReduceLogSumExp gives inf for values near 800."""
    graph, data = unsteady(), [{"x": 800 + 50 * normal(1, 1, 4, 4)}]
    half = converted(graph, verify=False, keep_fp32=["c", "m", "a", "noise"], force_low=["h", "y"]).model
    report = amp.verify(graph, half, data=data)
    assert [check.passed for check in report.verification.outputs] == [True, False]


def quantised():
    """A 4-bit product that quantises its input to 8 bits too, once its weights are packed."""
    body = """a = MatMul(x, v)
        y = com.microsoft.MatMulNBits<K = 64, N = 64, bits = 4, block_size = 32, accuracy_level = 4>(a, q, s)"""
    packed = np.random.default_rng(0).integers(0, 256, (64, 2, 16), np.uint8)
    stored = {"v": normal(64, 64) / 8, "q": packed, "s": (1 + abs(normal(128))) / 50}
    return model(body, "(float[8,64] x) => (float[8,64] y)", **stored)


@pytest.mark.parametrize("level", ["ORT_ENABLE_ALL", "ORT_ENABLE_EXTENDED"])
def test_a_quantised_product_that_passes_is_right_at_both_levels(level):
    graph, options = quantised(), onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    result, sample = converted(graph), samples(graph, 1, seed=3)[0]
    sessions = (onnxruntime.InferenceSession(each.SerializeToString(), options) for each in (graph, result.model))
    assert relative_error(*(session.run(None, sample)[0] for session in sessions)) < 0.02
    assert "MatMul" in low_ops(result.model)


def test_a_quantised_product_is_emulated_with_its_own_scales():
    graph = quantised()
    half, sample = converted(graph, verify=False).model, samples(graph, 1, seed=3)[0]
    with amp.emulate():
        sessions = [onnxruntime.InferenceSession(each.SerializeToString()) for each in (graph, half)]
    assert relative_error(*(session.run(None, sample)[0] for session in sessions)) < 0.02


def test_the_file_takes_steps_too():
    """Its state grows to where the CPU's fp16 ReduceLogSumExp gives inf, which the twin does not."""
    io = "(float[2,4] x, float[2,4] s_in) => (float[2,1] y, float[2,4] s_out)"
    graph = model("h = MatMul(x, w) s_out = Add(s_in, h) y = ReduceLogSumExp(s_out, last)", io, w=np.eye(4), last=[1])
    data = [{"x": 150 + 30 * normal(2, 4, seed=seed), "s_in": np.zeros((2, 4))} for seed in range(2)]
    half = converted(graph, verify=False, force_low="*").model
    assert amp.verify(graph, half, data=data, steps=1).verdict == "passed"
    problems = amp.verify(graph, half, data=data, steps=8).problems
    assert "but the file itself" in problems[0]
    assert problems[1].startswith("with the state fed back")


def test_a_file_that_the_target_cannot_run_fails(tmp_path):
    io = "(float[1,2,4] x) => (float[1,2,4] y)"
    graph = model("h = MatMul(x, w) a = Add(h, x) y = LayerNormalization(a, g, g)", io, g=np.ones(4))
    for_cuda = converted(graph, target="cuda", save_plan=tmp_path / "plan.json").model
    problem = "tensorrt cannot run com.microsoft.SkipLayerNormalization"
    assert problem in amp.verify(graph, for_cuda, data=samples(graph), target="tensorrt").problems
    replayed = converted(graph, plan=tmp_path / "plan.json", target="tensorrt")  # which chooses its fusions anew
    assert (replayed.report.verdict, any(node.domain for node in replayed.model.graph.node)) == ("passed", False)
    assert amp.verify(graph, for_cuda, data=samples(graph), target="directml").verdict == "passed"


def test_bf16_fails_where_the_target_has_no_kernel_for_it():
    report = amp.verify(mlp(), converted(mlp(), dtype="bf16").model, data=samples(mlp()), target="webgpu")
    assert report.problems == ("webgpu cannot run Add in bf16, MatMul in bf16, Relu in bf16",)


def test_a_cache_between_two_casts_gets_a_buffer_of_its_own():
    body = """y, new_k, new_v = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
        x, x, x, old_k, old_v, last, total)"""
    io = """(float[1,S,16] x, float[1,1,P,16] old_k, float[1,1,P,16] old_v, int32[1] last, int32 total)
        => (float[1,S,16] y, float[1,1,T,16] new_k, float[1,1,T,16] new_v)"""
    graph, empty = model(body, io), np.zeros((1, 1, 0, 16))
    data = {"x": normal(1, 3, 16), "old_k": empty, "old_v": empty, "last": [2], "total": 3}
    result = amp.convert(graph, data=data, target="webgpu")
    assert (result.report.verdict, low_ops(result.model)) == ("passed", ["com.microsoft.GroupQueryAttention"])
    undeclared = onnx.ModelProto.FromString(result.model.SerializeToString())
    undeclared.graph.ClearField("value_info")
    assert "over the shorter one" in amp.verify(graph, undeclared, data=data, target="webgpu").problems[0]
    assert amp.verify(graph, undeclared, data=data, target="cpu").verdict == "passed"
