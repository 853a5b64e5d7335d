"""The step between fp16 and fp32, and what the tuner keeps whole for a runtime that fuses by itself."""

import numpy as np
import pytest
from graphs import converted, error, model, reasons, relative_error, run, samples
from sums_in_text import long_sums, self_attention

import amp
from amp.pipeline.stages import builds


@pytest.fixture(autouse=True)
def without_builders(monkeypatch):
    monkeypatch.setattr(builds, "is_installed", lambda name: False)


def summed_in_groups(left, right, size):
    left, right = (operand.astype(np.float16).astype(np.float64) for operand in (left, right))
    total = np.zeros((len(left), right.shape[1]), np.float16)
    for k in range(0, len(right), size):
        total = (total + left[:, k : k + size] @ right[k : k + size]).astype(np.float16)
    return total


@pytest.mark.parametrize("depth", [64, 2304])
@pytest.mark.parametrize("kind", ["zero mean", "after Relu", "attention"])
def test_the_twin_sums_as_tensor_cores_do(kind, depth):
    random = np.random.default_rng(0)
    x, w = random.standard_normal((32, depth), np.float32), random.standard_normal((depth, 64), np.float32)
    if kind == "after Relu":
        x = np.maximum(x, 0)
    if kind == "attention":
        x, w = np.exp(2 * x) / np.exp(2 * x).sum(1, keepdims=True), w + random.standard_normal(64, np.float32)
    graph = model("y = MatMul(x, w)", f"(float[32,{depth}] x) => (float[32,64] y)", w=w)
    predicted = run(amp.twin(converted(graph, verify=False).model, target="tensorrt"), {"x": x})[0]
    ratio = relative_error(x @ w, predicted) / relative_error(x @ w, summed_in_groups(x, w, 8))
    assert 0.7 < ratio < 2


def test_only_the_long_sums_become_fp32_and_the_plan_replays(tmp_path):
    graph, plan = long_sums(), tmp_path / "plan.json"
    result = converted(graph, target="tensorrt", tolerance=5e-3, save_plan=plan)
    report = result.report
    assert (report.verdict, report.tuning.fp32_sums, report.fp32_nodes) == ("passed", 1, ())
    assert (report.census.work_share, report.census.casts) == (1, 2)
    assert converted(graph, plan=plan).model.graph == result.model.graph
    assert amp.verify(graph, result.model, data=samples(graph), target="tensorrt").census.work_share == 1
    assert amp.verify(graph, result.model, data=samples(graph), target="cuda").census.work_share < 0.01


def test_a_target_without_that_step_gives_the_product_up():
    result = converted(long_sums(), target="directml", tolerance=5e-3)
    assert result.report.tuning.fp32_sums == 0
    assert reasons(result)["a"].startswith("tuner")


@pytest.mark.parametrize(("gain", "moves"), [(1, False), (4, True)])
def test_attention_moves_whole_and_only_if_nothing_else_will_do(gain, moves):
    graph = self_attention(tokens=32, gain=gain)
    options = {"target": "openvino", "dtype": "bf16", "data": samples(graph, 1)}
    untuned = error(converted(graph, tune=False, tolerance=1, **options).report)
    moved = reasons(converted(graph, tolerance=untuned, **options))
    assert moved
    assert {name in moved for name in ("scores", "scaled", "weights", "heads")} == {moves}
