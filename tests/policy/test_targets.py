import numpy as np
import onnxruntime
import pytest
from graphs import W, converted, error, low_ops, mlp, model, ops, reasons, relative_error, run, samples

import amp

NPU = """
name = "npu"
[kernels.fp32]
Tanh = "13+"
[kernels.fp16]
MatMul = "9-12, 13-18"
com.microsoft.Gelu = "1+"
"""


@pytest.fixture
def target(tmp_path):
    def write(text):
        (tmp_path / "device.toml").write_text(text)
        return tmp_path / "device.toml"

    return write


@pytest.mark.parametrize("name", ["onnx", "cuda", "directml", "webgpu", "tensorrt"])
def test_shipped_targets_take_a_plain_network_whole(name):
    report = converted(mlp(), target=name).report
    assert (report.verdict, report.target, report.census.work_share, report.census.casts) == ("passed", name, 1, 2)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_the_cpu_target_stores_weights_where_it_has_no_kernel(dtype):
    result = converted(mlp(128), target="cpu", dtype=dtype)
    assert low_ops(result.model) == []
    assert result.report.census.size < 0.53 * result.report.original_size


def test_an_op_without_a_kernel_stays_fp32(target):
    graph = model("a = MatMul(x, w) b = Tanh(a) c = com.microsoft.Gelu(b) y = MatMul(c, w)")
    result = converted(graph, target=target(NPU))
    assert reasons(result)["b"] == "target: npu has no fp16 kernel for Tanh at opset 18"
    assert low_ops(result.model) == ["MatMul", "com.microsoft.Gelu", "MatMul"]
    assert low_ops(converted(model("y = MatMul(x, w)", opset=19), target=target(NPU)).model) == []
    other = amp.verify(graph, converted(graph).model, data=samples(graph), target=target(NPU))
    assert other.notes == ("npu has no fp16 kernel for Tanh",)


def test_a_target_without_bf16_says_so():
    with pytest.raises(amp.InputError, match="target webgpu has no bf16 kernels"):
        amp.convert(mlp(), dtype="bf16", target="webgpu")


def test_an_upgrade_does_not_cost_the_target_a_kernel(target):
    graph = model("c = Conv(x, k) y = Sin(c)", "(float[1,1,5,5] x) => (float[1,1,2,2] y)", 13, k=W.reshape(1, 1, 4, 4))
    result = converted(graph, dtype="bf16", target=target('[kernels.fp32]\nSin = "7-21"\n[kernels.bf16]\nConv = "22+"'))
    assert result.model.opset_import[0].version == 13
    assert "device has no fp32 kernel for Sin" in result.report.notes[0]


def test_norms_are_fused_only_where_the_target_has_the_op(target):
    from graphs import case

    assert "LayerNormalization" not in ops(converted(case("layernorm_spelled_out"), target=target(NPU)).model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[kernels.fp16]\nMatmul = "1+"', "did you mean 'MatMul'"),
        ('[kernels.fp16]\nMatMul = "13-9"', "no range of opsets"),
        ('[kernels.fp8]\nMatMul = "1+"', "unknown key 'fp8'"),
        ('[arithmetic]\naccumulate = "fp64"', "choose from fp32, 16-bit"),
        ('[arithmetic]\ntf32 = "yes"', "true or false"),
    ],
)
def test_mistakes_in_a_target_are_named(target, text, message):
    with pytest.raises(amp.InputError, match=message):
        amp.convert(mlp(), target=target(text))


def test_a_misspelt_target_is_named():
    with pytest.raises(amp.InputError, match="did you mean 'cuda'"):
        amp.convert(mlp(), target="cdua")


def test_flushed_subnormals(target):
    half = converted(model("y = Neg(x)"), force_low="y", verify=False).model
    x = {"x": np.tile(np.float32([3e-5, -(2**-14), 1, np.inf]), (2, 1))}
    flushed = run(amp.twin(half, target=target("[arithmetic]\nflush_subnormals = true")), x)[0][0]
    assert flushed.tolist() == [0, 2**-14, -1, -np.inf]
    assert run(amp.twin(half), x)[0][0, 0] < 0


def test_tf32_keeps_eleven_bits_of_an_fp32_products_operands():
    graph = model("y = MatMul(x, w)", w=np.eye(4))
    x = {"x": np.tile(np.float32([1 + 2**-10, 1 + 2**-12, 1 + 3 * 2**-12, 1e20]), (2, 1))}
    np.testing.assert_allclose(
        run(amp.twin(graph, target="cuda"), x)[0][0], [1 + 2**-10, 1, 1 + 2**-10, 1e20], rtol=0, atol=1e17
    )
    assert run(amp.twin(graph, target="cuda"), x)[0][0, :3].tolist() == [1 + 2**-10, 1, 1 + 2**-10]


def summed_in_fp16(left, right, terms_at_once):
    left, right = (operand.astype(np.float16).astype(np.float64) for operand in (left, right))
    total = np.zeros((len(left), right.shape[1]), np.float16)
    for k in range(0, len(right), terms_at_once):
        total = (total + left[:, k : k + terms_at_once] @ right[k : k + terms_at_once]).astype(np.float16)
    return total


@pytest.mark.parametrize(("target", "terms_at_once"), [("webgpu", 1), ("tensorrt", 8)])
@pytest.mark.parametrize("depth", [64, 512, 1500])
@pytest.mark.parametrize("kind", ["zero mean", "after Relu", "attention"])
def test_16_bit_accumulation_is_predicted_within_a_factor_of_two(kind, depth, target, terms_at_once):
    random = np.random.default_rng(0)
    x, w = random.standard_normal((32, depth), np.float32), random.standard_normal((depth, 64), np.float32)
    if kind == "after Relu":
        x = np.maximum(x, 0)
    if kind == "attention":
        x, w = np.exp(2 * x) / np.exp(2 * x).sum(1, keepdims=True), w + random.standard_normal(64, np.float32)
    graph = model("y = MatMul(x, w)", f"(float[32,{depth}] x) => (float[32,64] y)", w=w)
    predicted = run(amp.twin(converted(graph, verify=False).model, target=target), {"x": x})[0]
    assert 0.5 < relative_error(x @ w, predicted) / relative_error(x @ w, summed_in_fp16(x, w, terms_at_once)) < 2


def test_the_cpu_provider_is_no_proof(cli):
    ran = cli("convert", "model.onnx", "--data", "data", "--provider", "cpu")
    assert "warning: the CPU provider computes most 16-bit nodes in fp32" in ran.err
    assert ran.out.startswith("inconclusive")
    report = converted(mlp(), level="weights", provider="CPUExecutionProvider").report
    assert report.verdict == "passed"
    assert min(report.verification.provider.original_ms, report.verification.provider.converted_ms, error(report)) > 0


def test_a_provider_that_is_not_installed_is_an_error():
    with pytest.raises(amp.InputError, match="'rknpu' is not in the installed onnxruntime"):
        amp.convert(mlp(), provider="rknpu")


def test_a_silent_fall_back_to_the_cpu_is_an_error(monkeypatch):
    missing = next(
        name for name in onnxruntime.get_all_providers() if name not in onnxruntime.get_available_providers()
    )
    monkeypatch.setattr("amp.runtime.sessions.find_provider", lambda name: missing)
    with pytest.raises(amp.InputError, match=f"{missing}"):
        converted(mlp(), provider="any")


def test_no_release_is_named_for_an_op_whose_release_is_not_known():
    assert converted(model("y = MatMul(x, w)"), verify=False).report.oldest_onnxruntime == "1.18"
    graph = model("y = com.microsoft.FusedMatMul(x, w)")
    assert converted(graph, verify=False).report.oldest_onnxruntime is None


@pytest.mark.parametrize(("dtype", "sums"), [("fp16", "fp16"), ("bf16", "fp32")])
def test_the_report_names_the_sums_that_the_twin_had(dtype, sums, tmp_path):
    target = tmp_path / "card.toml"
    target.write_text('[arithmetic]\naccumulate = "16-bit"')
    found = converted(mlp(), target=target, dtype=dtype).report.verification
    assert found.arithmetic == f"emulated {dtype} storage, {sums} accumulation"
