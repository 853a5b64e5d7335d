"""The verdict: above all, no false "passed"."""

import math

import numpy as np
import onnx
import pytest
from graphs import W, case, converted, error, mlp, model, relative_error, run, samples
from onnx.reference import ReferenceEvaluator

import amp
from amp.verification.error import compare

SQUARE = model("a = Mul(x, x) y = Sqrt(a)")
LARGE = {"x": np.full((2, 4), 300, np.float32)}


def by_onnxruntime(graph):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(onnx.ModelProto.FromString(graph.SerializeToString()), keep_io_types=True)


def test_overflow_that_the_cpu_provider_hides_is_found_and_named():
    half = by_onnxruntime(SQUARE)
    report = amp.verify(SQUARE, half, data=LARGE)
    assert report.verdict == "failed"
    assert report.verification.outputs[0].new_nonfinite == 8
    assert report.verification.first_bad_tensor == "tensor 'a' (from Mul) overflows: it reaches 9e4, fp16 ends at 65504"


def test_onnxruntimes_conversion_of_a_spelled_out_norm_fails_and_of_a_sound_model_passes():
    norm = case("layernorm_spelled_out")
    report = amp.verify(norm, by_onnxruntime(norm), data=samples(norm))
    assert report.verdict == "failed"
    assert "'sq'" in report.verification.first_bad_tensor
    assert amp.verify(mlp(), by_onnxruntime(mlp()), data=samples(mlp())).verdict == "passed"


def test_divergence_without_overflow_is_named():
    graph = case("cancellation")
    report = amp.verify(graph, by_onnxruntime(graph), data=samples(graph))
    assert report.verification.first_bad_tensor.startswith("tensor 'down' (from Sub) is the first to diverge")


@pytest.mark.parametrize("scale", [1, 100, 1e-3])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_the_twin_matches_onnx_reference_in_real_16_bit_types(dtype, scale):
    graph = model("a = Mul(x, x) b = Add(a, x) c = Sub(b, k) d = Div(c, k) e = Abs(d) f = Sqrt(e) y = Mul(f, a)", k=0.3)
    half = converted(graph, dtype=dtype, force_low="*", verify=False).model
    for sample in samples(graph, 20, scale=scale):
        with np.errstate(all="ignore"):
            real = ReferenceEvaluator(half).run(None, sample)[0]
        np.testing.assert_array_equal(run(amp.twin(half), sample)[0], real)


def test_the_twins_products_match_onnx_reference_in_real_float16():
    graph = mlp()
    half, sample = converted(graph, verify=False).model, samples(graph, 1)[0]
    real, exact = ReferenceEvaluator(half).run(None, sample)[0], run(graph, sample)[0]
    assert relative_error(real, run(amp.twin(half), sample)[0]) < 0.2 * relative_error(real, exact)


def test_16_bit_inputs_are_rounded_by_the_twin():
    half = converted(model("y = Neg(x)"), io="low", verify=False).model
    assert run(amp.twin(half), {"x": np.full((2, 4), 2049, np.float32)})[0][0, 0] == -2048


def test_failing_raises_with_the_result_attached_and_writes_nothing(tmp_path):
    options = {"data": LARGE, "force_low": "*", "output": tmp_path / "out.onnx"}
    with pytest.raises(amp.VerificationError, match="tensor 'a'") as caught:
        amp.convert(SQUARE, **options)
    assert caught.value.result.report.verdict == "failed"
    assert not list(tmp_path.iterdir())
    with pytest.raises(amp.AmpError):
        amp.convert(SQUARE, keep_failed=True, **options)
    assert onnx.load(tmp_path / "out.onnx") == caught.value.result.model


def test_verdicts_and_what_they_name():
    graph = mlp()
    made_up = amp.convert(graph, shape={"x": (5, 64)}).report
    assert (made_up.verdict, made_up.verification.input_shapes) == ("inconclusive", ({"x": (5, 64)},))
    assert amp.convert(graph, verify=False).report.verdict == "unverified"
    with pytest.raises(amp.VerificationError, match="made up"):
        amp.convert(graph, strict=True)
    report = converted(graph, dtype="bf16").report
    assert (report.verdict, report.target) == ("passed", "onnx")
    assert report.verification.arithmetic == "emulated bf16 storage, fp32 accumulation"
    assert any("never loaded" in spot for spot in report.verification.blind_spots)
    normed = model("h = MatMul(x, w) n = LayerNormalization(h, g) y = MatMul(n, w)", g=np.ones(4))
    assert "LayerNormalization" in converted(normed).report.verification.blind_spots[0]


def test_an_untaken_branch_with_16_bit_nodes_is_inconclusive():
    report = converted(case("if_captures"), data={"x": np.ones((2, 4))}).report
    assert report.verdict == "inconclusive"
    assert "MatMul 'f_out'" in report.verification.doubts[0]


def test_a_tensor_of_unknown_type_is_inconclusive():
    graph = model("h = MatMul(x, w) r = com.microsoft.Range(a, b, c) y = Neg(h)", a=0, b=3, c=1)
    assert converted(graph).report.verdict == "passed"
    unknown = model("y = MatMul(x, w) u = com.microsoft.MurmurHash3(a) v = Neg(u)", a=np.int32([1]))
    unknown.graph.node[-1].op_type = "Identity"
    report = amp.convert(unknown, data=samples(unknown)).report
    assert report.verdict == "inconclusive"
    assert "could not learn the type" in report.verification.doubts[0]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (model("z = MatMul(x, w)", "(float[2,4] x) => (float[2,4] z)"), "lacks the output 'y'"),
        (model("y = MatMul(a, w)", "(float[2,4] a) => (float[2,4] y)"), "lacks the input 'x'"),
        (model("h = Cast<to = 10>(x) y = MatMul(h, w)"), "checker rejects"),
        (model("h = Cast<to = 16>(x) y = MatMul(h, w)"), "checker rejects"),
        (model("h = Cast<to = 16>(x) y = com.microsoft.FusedMatMul(h, w)"), "mixes tensor(bfloat16) and tensor(float)"),
        (model("h = MatMul(x, w) y = Transpose(h)", "(float[2,4] x) => (float[4,2] y)"), "has shape [4, 2]"),
        (model("h = MatMul(x, w) y = Cast<to = 7>(h)", "(float[2,4] x) => (int64[2,4] y)"), "changed type"),
    ],
)
def test_a_broken_conversion_fails(other, message):
    graph = model("y = MatMul(x, w)")
    report = amp.verify(graph, other, data=samples(graph))
    assert report.verdict == "failed"
    assert message in " ".join(report.problems)


def test_a_file_that_only_fails_with_default_optimisation_fails():
    graph = case("layernorm_affine_opset17")
    other = converted(graph, fuse_norms=False).model
    guard = next(node for node in other.graph.node if node.op_type == "Reshape")
    guard.op_type = "Identity"
    del guard.input[1]
    other.graph.node.remove(next(node for node in other.graph.node if node.op_type == "Shape"))
    assert "with default optimisation" in amp.verify(graph, other, data=samples(graph)).problems[0]


def test_tolerances_per_output_and_elementwise():
    graph = model("y = MatMul(x, w) z = MatMul(y, w)", "(float[2,4] x) => (float[2,4] y, float[2,4] z)")
    half, data = converted(graph).model, samples(graph)

    def passed(**options):
        return [check.passed for check in amp.verify(graph, half, data=data, **options).verification.outputs]

    assert passed(tolerance={"z": 1e-6}) == [True, False]
    assert passed(tolerance=["1e-6", "z=0.1"]) == [False, True]
    assert passed(atol=1e-2, rtol=1e-2) == [True, True]
    assert passed(atol=1e-7) == [False, False]


def test_integer_outputs_must_match_unless_given_a_tolerance():
    io, data = "(float[2,4] x) => (float[2,4] h, int64[2,4] y)", {"x": [[0.9999, 0.9999, 0, 0], [0, 0, 2, 0]]}
    graph = model("h = MatMul(x, w) y = Cast<to = 7>(h)", io, w=np.eye(4))
    half = converted(graph, verify=False, force_low="h").model
    assert "differs in 25.00% of its elements" in amp.verify(graph, half, data=data, tolerance=0.9).problems[0]
    assert amp.verify(graph, half, data=data, tolerance={"y": 0.5}).verdict == "passed"


@pytest.mark.parametrize(
    "noise",
    [
        "n = RandomNormalLike<scale = 2.0>(h)",
        "n = RandomNormal<shape = [2, 4], seed = 3.0>()",
        "n = RandomUniformLike<low = -3.0>(h)",
        "p = Abs(x) q = Tanh(p) n = Bernoulli(q)",
        "n, kept = Dropout(h, ratio, training)",
    ],
)
@pytest.mark.parametrize("level", ["balanced", "aggressive"])
def test_both_graphs_see_the_same_random_draws(noise, level):
    graph = model(f"h = MatMul(x, w) {noise} a = Add(h, n) y = MatMul(a, w)", ratio=0.5, training=True)
    assert 0 < error(converted(graph, level=level, tune=False).report) < 3e-3
    without = model("h = MatMul(x, w) y = MatMul(h, w)")
    assert amp.verify(graph, without, data=samples(graph)).verdict == "failed"


def test_fixed_draws_have_the_ops_own_distribution():
    from amp.graph.view import View
    from amp.model.load import load
    from amp.runtime.noise import with_fixed_draws

    io = "(float[100,100] x) => (float[100,100] a, float[100,100] b, float[100,100] c)"
    graph = model(
        "a = RandomNormalLike<mean = 3.0, scale = 2.0>(x) b = RandomNormalLike(x) c = Dropout(x, r, t)",
        io,
        r=0.25,
        t=True,
    )
    a, b, c = run(with_fixed_draws(View(load(graph))).proto, {"x": np.ones((100, 100), np.float32)})
    np.testing.assert_allclose([a.mean(), a.std(), np.corrcoef(a.ravel(), b.ravel())[0, 1]], [3, 2, 0], atol=0.06)
    np.testing.assert_allclose([(c == 0).mean(), c.max()], [0.25, 4 / 3], atol=0.02)


def test_sequence_and_map_outputs_are_compared():
    graph = model("h = MatMul(x, w) y = SplitToSequence(h)", "(float[2,4] x) => (seq(float[1,4]) y)")
    assert 0 < error(converted(graph).report) < 2e-3
    zipped = model(
        "h = MatMul(x, w) y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2, 3]>(h)",
        "(float[2,4] x) => (seq(map(int64, float)) y)",
    )
    zipped.opset_import.add(domain="ai.onnx.ml", version=1)
    assert 0 < error(amp.convert(zipped, data=samples(zipped)).report) < 2e-3


@pytest.mark.parametrize(
    ("reference", "actual", "expected"),
    [
        ([3.0, 4], [3, 4.5], 0.1),
        (np.full(32, 2.0), np.full(32, 2.5), 0.25),
        ([0.0, 0], [0.25, 0.25], 0.25),
        ([-np.inf, 3, 4], [-np.inf, 3, 4.5], 0.1),
        ([-3.4e38, 3, 4], [-65504, 3, 4.5], 0.1),
        ([-3.4e38, 3, 4], [-3.39e38, 3, 4.5], 0.1),
        ([-1e9, 3, 4], [-1e9, 3, 4.5], 0.1),
        ([-1e4, 3, 4], [-1e4, 0, 0], 1),
        ([-1e4, 3, 4], [-9950.0, 3, 4], 0.005),
        ([-3e8, -4e8], [-65504.0, -65504], 0.9998166),
        ([-3.4e38, 3, 4], [0.0, 3, 4], 1),
        ([-3.4e38, 3, 4], [-np.inf, 3, 4], math.inf),
        ([-np.inf, 1], [np.inf, 1], math.inf),
        ([np.inf, 1], [1e9, 1], math.inf),
        ([1.0, 1], [1, np.nan], math.inf),
        ([1.0, 1], [[1.0, 1]], math.inf),
        ([1, 2, 3, 4], [1, 2, 3, 5], 0.25),
    ],
)
def test_the_error_measure(reference, actual, expected):
    (found,) = compare(np.array(reference), np.array(actual))
    of_masks = [figure.value for figure in found.figures if figure.rule == "masks"]
    assert max([found.error, *of_masks]) == pytest.approx(expected)


def test_each_output_reports_its_worst_sample():
    graph, other = model("y = MatMul(x, w)", w=np.eye(4)), model("y = MatMul(x, w)", w=np.diag([1, 1, 1, 0.5]))
    data = [{"x": [[1.0, 0, 0, 0]] * 2}, {"x": [[3.0, 0, 0, 4]] * 2}]
    check = amp.verify(graph, other, data=data).verification.outputs[0]
    assert (check.error, check.max_abs_error, check.top1_agreement, check.worst_sample) == (
        pytest.approx(0.4),
        2,
        0.5,
        1,
    )
    assert check.cosine == pytest.approx(17 / (5 * 13**0.5))


def test_gates():
    graph = mlp()
    assert converted(graph, min_top1=0.9, min_work="99.5%", max_size=0.6).report.verdict == "passed"
    for gate in ({"min_work": 0.9, "keep_fp32": "m0"}, {"max_size": "1kB"}, {"max_size": 0.4, "verify": False}):
        with pytest.raises(amp.VerificationError, match=r"(min-work|max-size) missed"):
            converted(graph, **gate)
    flipped = amp.verify(
        model("y = MatMul(x, w)"), model("y = MatMul(x, w)", w=-W), data=LARGE, tolerance=9, min_top1=0.5
    )
    assert flipped.problems == ("min-top1 missed: 0%, limit 50%",)


def test_an_output_that_is_empty_on_every_sample_is_inconclusive():
    report = amp.convert(mlp(), data={"x": np.zeros((0, 64))}).report
    assert report.verification.doubts == ("output 'y' is empty on every sample",)


def test_a_16_bit_sequence_input_is_rounded():
    graph = model("y = SequenceAt(s, zero)", "(seq(float[2]) s) => (float[2] y)", zero=0)
    half = model("y = SequenceAt(s, zero)", "(seq(float16[2]) s) => (float16[2] y)", zero=0)
    assert amp.verify(graph, half, data={"s": [[1e6, 1.0]]}).verdict == "failed"


@pytest.mark.parametrize(
    ("io", "message"),
    [
        ("(float[N,4] x) => (float[N,4] z, float[N,4] y)", "the order of the outputs changed"),
        ("(float[4,4] x) => (float[4,4] y, float[4,4] z)", "a dynamic axis of the input 'x' became fixed"),
    ],
)
def test_a_changed_interface_fails(io, message):
    graph = model("y = Neg(x) z = Abs(x)", "(float[N,4] x) => (float[N,4] y, float[N,4] z)")
    report = amp.verify(graph, model("y = Neg(x) z = Abs(x)", io), data=samples(graph))
    assert report.problems == (message,)
    assert "holds no 16-bit tensor" in report.notes[0]


def test_a_harmless_infinite_mask_is_not_blamed():
    body = "m = Add(x, mask) p = Softmax(m) up = Add(p, k) y = Sub(up, k)"
    graph = model(body, mask=[0, 0, 0, -3.4e38], k=4096.0)
    half = converted(graph, force_low="*", verify=False).model
    report = amp.verify(graph, half, data={"x": [[0, 1, 2, -100.0]] * 2})
    assert "'m'" not in report.verification.first_bad_tensor


def test_a_stream_that_amp_scaled_is_not_blamed():
    body = """s0 = MatMul(x, big) n0 = LayerNormalization(s0, g) p = MatMul(n0, big) s1 = Add(s0, p)
        n1 = LayerNormalization(s1, g) up = Add(n1, k) y = Sub(up, k)"""
    graph = model(body, big=4e4 * W, g=np.ones(4), k=4096.0)
    with pytest.raises(amp.VerificationError) as caught:
        converted(graph, tune=False, force_low=["up", "y"])
    report = caught.value.result.report
    assert any("residual stream" in note for note in report.notes)
    assert report.verification.first_bad_tensor.startswith("tensor 'y'")
