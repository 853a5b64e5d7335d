"""The step between fp16 and fp32, and what the tuner keeps whole for a runtime that fuses by itself."""

import pytest
from graphs import converted, error, reasons, samples
from sums_in_text import long_sums, self_attention

import amp
from amp.runtime.backends.tensorrt import TensorRt


@pytest.fixture(autouse=True)
def without_builders(monkeypatch):
    monkeypatch.setattr(TensorRt, "is_installed", lambda: False)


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
