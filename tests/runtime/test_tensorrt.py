"""TensorRT-RTX's real builder, which needs no GPU. CI has it."""

import importlib.util

import numpy as np
import onnx
import pytest
from graphs import converted, error, mlp, model, reasons, samples
from quantised_graphs import tied, token_samples
from sums_in_text import self_attention

import amp
from amp.pipeline.stages import builds
from amp.runtime.backends.base import Description, Engine
from amp.runtime.backends.tensorrt import TensorRt


@pytest.fixture
def builder():
    if not importlib.util.find_spec("tensorrt_rtx"):
        pytest.skip("needs the extra 'tensorrt'")


def test_attention_stays_fused_with_fp32_sums(builder):
    graph = self_attention(tokens=512)
    plain = converted(graph, target="tensorrt", data=samples(graph, 1), tune=False, tolerance=1).report
    report = converted(graph, target="tensorrt", data=samples(graph, 1), tolerance=error(plain)).report
    assert report.tuning.fp32_sums
    assert (report.engine.fused_attentions, report.engine.fp32_products) == (1, 0)
    assert report.engine.layers <= plain.engine.layers
    assert "TensorRT-RTX" in report.engine.describe()
    assert "nothing ran" in report.engine.describe()


def test_convolutions_that_share_an_input_and_have_biases_stay_16_bit_between_their_casts(builder):
    random = np.random.default_rng(0)
    weights = {f"k{n}": random.standard_normal((32, 256, 3, 3)) / 48 for n in range(3)}
    body = "a = Conv(x, k0, b0) b = Conv(x, k1, b0) c = Conv<dilations = [2, 2], pads = [1, 1, 1, 1]>(x, k2, b0)"
    io = "(float[N,256,8,8] x) => (float[N,32,6,6] a, float[N,32,6,6] b, float[N,32,6,6] c)"
    graph = model(body, io, b0=random.standard_normal(32), **weights)
    plain = converted(graph, target="tensorrt", tune=False).report
    report = converted(graph, target="tensorrt", tolerance=1.8 * error(plain)).report
    assert (report.tuning.fp32_sums, report.census.work_share) == (3, 1)
    assert error(report) > 0.8 * error(plain)  # the engine does not record their fp32 sums, so the twin gives no credit
    assert report.engine.products
    assert report.engine.fp32_products == 0


def test_verify_counts_fp32_products_and_says_when_all_are(builder):
    report = amp.verify(mlp(), mlp(), data=samples(mlp()), target="tensorrt")
    assert (report.engine.products, report.engine.fp32_products) == (3, 3)
    assert "computes every matmul in fp32" in report.no_gain


def test_an_input_that_gives_a_shape_builds(builder):
    graph = model("a = MatMul(x, w) y = Reshape(a, shape)", "(float[2,4] x, int64[2] shape) => (float[A,B] y)")
    data = [{"x": np.float32([[1, 2, 3, 4], [4, -1, 0, n]]), "shape": np.array([4, 2])} for n in (1, 2)]
    assert converted(graph, target="tensorrt", data=data).report.engine.layers


def test_logical_and_dequantising_ops_build(builder):
    body = """d = DequantizeLinear(q, s) a = MatMul(x, d) b = MatMul(a, w)
        low = Less(x, s) high = Not(low) both = And(high, high) y = Where(both, a, b)"""
    graph = model(body, opset=21, q=np.arange(16, dtype=np.int8).reshape(4, 4), s=0.1)
    assert converted(graph, target="tensorrt").report.verdict == "passed"


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_weights_build_with_no_matmul_in_fp32(builder, bits):
    report = amp.convert(tied(), bits=bits, data=token_samples(), target="tensorrt", tolerance=1).report
    assert (report.verdict, report.engine.products, report.engine.fp32_products) == ("passed", 2, 0)


def test_another_tools_file_that_does_not_build_fails(builder):
    io = "(float[1,2,8,16] x) => (float[1,2,8,16] y)"
    original = model("y = Attention(x, x, x)", io, opset=23)
    other = model(
        "h = Cast<to = 10>(x) a = Attention<softmax_precision = 1>(h, h, h) y = Cast<to = 1>(a)", io, opset=23
    )
    report = amp.verify(original, other, data=samples(original), target="tensorrt")
    assert report.verdict == "failed"
    assert "TensorRT-RTX does not build it" in report.problems[0]
    assert "softmax precision" in report.problems[0]


def test_a_model_that_does_not_build_in_any_precision_fails_and_says_so(builder):
    graph = model("a = MatMul(x, w) y = Det(a)", "(float[3,4,4] x) => (float[3] y)")
    with pytest.raises(amp.VerificationError, match="nor does it build the original"):
        converted(graph, target="tensorrt")


def test_a_node_that_does_not_build_in_16_bits_is_repaired(monkeypatch):
    def build(self, view):
        is_low = view.elem("m1") == onnx.TensorProto.FLOAT16
        return "no tactic" if is_low else Description(Engine("a builder", "a card", 3, 0, 3, 1))

    monkeypatch.setattr(builds.Build, "__call__", build)
    monkeypatch.setattr(TensorRt, "is_installed", lambda: True)
    result = converted(mlp(), target="tensorrt")
    assert result.report.verdict == "passed"
    assert reasons(result)["m1"] == "repair: in fp16, TensorRT-RTX does not build it: no tactic"


def test_without_the_extra_the_report_says_what_was_not_checked(monkeypatch):
    monkeypatch.setattr(TensorRt, "is_installed", lambda: False)
    report = converted(mlp(), target="tensorrt").report
    assert (report.verdict, report.engine) == ("passed", None)
    assert any("whether it builds for tensorrt was not checked" in note for note in report.notes)
