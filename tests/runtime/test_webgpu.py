"""The twin against real fp16 kernels. docs/running.md says how to get them without a GPU."""

import os

import numpy as np
import onnxruntime
import pytest
from graphs import CASES, case, converted, error, mlp, model, samples
from quantised_graphs import tied, token_samples

import amp

pytestmark = pytest.mark.own_environment


@pytest.fixture(autouse=True, scope="module")
def needs_webgpu():
    if "WebGpuExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-webgpu in place of onnxruntime, and a Vulkan driver")


def convolutions():
    random = np.random.default_rng(0)
    kernels = {name: random.standard_normal((32, 32, 3, 3)) / 12 for name in ("k1", "k2")}
    return model(
        "a = Conv(x, k1) b = Relu(a) y = Conv(b, k2)", "(float[1,32,12,12] x) => (float[1,32,8,8] y)", **kernels
    )


def attention():
    random = np.random.default_rng(0)
    return model(
        "s = MatMul(x, keys) p = Softmax(s) y = MatMul(p, values)",
        "(float[32,64] x) => (float[32,64] y)",
        keys=random.standard_normal((64, 1500)) / 4,
        values=random.standard_normal((1500, 64)) + random.standard_normal(64),
    )


@pytest.mark.parametrize("graph", [mlp(512), convolutions(), attention()], ids=["mlp", "convolutions", "attention"])
def test_the_target_predicts_the_real_error_within_a_factor_of_two(graph):
    result = converted(graph, target="webgpu", tolerance=1)
    real = amp.verify(graph, result.model, data=samples(graph), provider="webgpu", tolerance=1)
    assert real.verdict == "passed"
    assert 0.5 < error(result.report) / error(real) < 2


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_weights_run_there_with_the_twins_error(bits):
    options = {"data": token_samples(), "target": "webgpu", "tolerance": 1}
    low = amp.convert(tied(), bits=bits, **options).model
    twin, real = amp.verify(tied(), low, **options), amp.verify(tied(), low, provider="webgpu", **options)
    assert (real.verdict, real.verification.provider.cpu_nodes) == ("passed", ())
    assert error(real) == pytest.approx(error(twin), rel=0.1)


def test_overflow_is_real_there():
    graph, data = model("a = Mul(x, x) y = Sqrt(a)"), {"x": np.full((2, 4), 300.0)}
    half = converted(graph, force_low="*", verify=False).model
    assert amp.verify(graph, half, data=data, provider="webgpu").verdict == "failed"


@pytest.mark.parametrize("name", [path.stem for path in CASES])
def test_every_case_passes_on_real_kernels(name):
    graph = case(name)
    report = converted(graph, target="webgpu", provider="webgpu", data=samples(graph, 8)).report
    assert report.verdict == "passed"
    assert report.verification.provider.converted_ms > 0


def test_tuning_is_confirmed_on_the_provider():
    graph = mlp(512, 4)
    real = error(converted(graph, provider="webgpu").report)
    assert error(converted(graph).report) < 0.5 * real  # so the default twin alone would see nothing to tune
    report = converted(graph, provider="webgpu", tolerance=0.9 * real).report
    assert error(report) <= 0.9 * real
    assert 0 < report.census.work_share < 1


def test_nodes_on_the_cpu_are_reported():
    graph = model("a = MatMul(x, w) [odd] b = Softsign(a) c = Det(b) y = Mul(b, c)", "(float[4,4] x) => (float[4,4] y)")
    assert "(Det)" in converted(graph, provider="webgpu").report.verification.provider.cpu_nodes


def test_a_provider_that_cannot_start_is_an_error(folder):
    import subprocess
    import sys

    command = [sys.executable, "-m", "amp", "convert", "model.onnx", "--provider", "webgpu"]
    ran = subprocess.run(command, env=os.environ | {"VK_DRIVER_FILES": "none.json"}, capture_output=True, text=True)
    assert ran.returncode == 2
    assert "WebGpuExecutionProvider" in ran.stderr


@pytest.mark.parametrize(
    ("op", "offset", "scale"),
    [("GlobalAveragePool", 300, 1), ("ReduceMean", 300, 1), ("Elu", 0, 2e-3), ("Tanh", 0, 1e-3), ("Erf", 0, 2e-3)],
)
def test_what_a_kernel_loses_inside_is_foreseen(op, offset, scale):
    shape = "[1,1,1,1]" if offset else "[1,1,32,32]"
    body = f"c = Conv(x, k) i = {op}(c) y = Conv(i, k)"
    graph = model(body, f"(float[1,1,32,32] x) => (float{shape} y)", k=np.ones((1, 1, 1, 1)))
    # Means that barely differ would send the node to fp32 for every target, by the rule of the spread.
    data = [{"x": sample["x"] + offset * count} for count, sample in enumerate(samples(graph, scale=scale), 1)]
    for target, verdict in (("onnx", "failed"), ("webgpu", "passed")):
        result = converted(graph, target=target, level="aggressive", data=data)
        assert amp.verify(graph, result.model, data=data, provider="webgpu").verdict == verdict
