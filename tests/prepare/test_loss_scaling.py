import numpy as np
import pytest
from graphs import converted, error, low_ops, model, run, samples, weights
from hypothesis import given, settings
from hypothesis import strategies as st

import amp

BODY = """h = MatMul(x, v) d, mask = Dropout(h, ratio, training) y = MatMul(d, w)
    dy = Mul(y, seed) dd = Gemm<transB = 1>(dy, w) dh = Where(mask, dd, zero) grad_v = Gemm<transA = 1>(x, dh)"""
OUTPUTS = "(float[8,4] y, float[4,4] grad_v)"
CONSTANTS = {"ratio": 0.25, "training": True, "zero": 0.0}
STEP = model(BODY, f"(float[8,4] x, float[4,4] v, float seed) => {OUTPUTS}", **CONSTANTS)
SCALING = {"loss_seed": "seed", "gradients": "grad_*"}


def data(seed):
    return [sample | {"seed": np.array(seed, np.float32)} for sample in samples(STEP)]


def state(scale, good=0, bad=0):
    return {"loss_scale": np.array(scale, np.float32), "good_steps": np.array(good), "bad_steps": np.array(bad)}


def test_scaling_keeps_gradients_that_plain_fp16_loses():
    assert amp.verify(STEP, converted(STEP, verify=False).model, data=data(1e-8)).verdict == "failed"
    result = converted(STEP, data=data(1e-8), **SCALING)
    assert (result.report.verdict, result.report.census.work_share, result.report.rescaled_nodes) == ("passed", 1, ())
    assert error(amp.verify(STEP, result.model, data=data(1e-8), trace=True)) < 3e-3


def test_the_interface_stays_fp32_with_master_weights_cast_once_and_dropout_in_16_bits():
    result = converted(STEP, data=data(1e-3), **SCALING).model
    assert [value.name for value in result.graph.input] == ["x", "v", "seed", "loss_scale", "good_steps", "bad_steps"]
    assert [value.name for value in result.graph.output][2:] == [
        "found_inf",
        "next_loss_scale",
        "next_good_steps",
        "next_bad_steps",
    ]
    assert [node.op_type for node in result.graph.node if "v" in node.input] == ["Cast"]
    assert "Dropout" in low_ops(result)
    assert {node.domain for node in result.graph.node} == {""}


def test_overflow_in_the_backward_pass_is_left_to_the_scaler():
    result = converted(STEP, data=data(1000), **SCALING)
    assert (result.report.verdict, result.report.census.work_share, result.report.rescaled_nodes) == ("passed", 1, ())
    _, gradient, found_inf, scale, *_ = run(amp.twin(result.model), data(1000)[0] | state(2**16))
    assert (gradient.tolist(), found_inf, scale) == (np.zeros((4, 4)).tolist(), True, 2**15)
    with pytest.raises(amp.VerificationError):
        converted(STEP, data=data(1000), fixed_scale=True, tune=False, **SCALING)


def test_a_constant_seed_and_a_replayed_plan(tmp_path):
    graph = model(BODY, f"(float[8,4] x, float[4,4] v) => {OUTPUTS}", seed=1e-8, **CONSTANTS)
    result = converted(graph, save_plan=tmp_path / "plan.json", **SCALING)
    assert (result.report.census.work_share, weights(result.model)["seed"].dtype) == (1, np.float32)
    assert converted(graph, plan=tmp_path / "plan.json").model == result.model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_seed": "sed"}, "did you mean 'seed'"),
        ({"gradients": "grad_w"}, "unknown output 'grad_w'"),
        ({"gradients": "*"}, "'y' is no fp32 tensor that depends on the seed"),
        ({"loss_seed": "x"}, "'y' depends on the seed 'x' and would come out scaled"),
        ({"gradients": None}, "needs both"),
        ({"loss_scale": 0}, "at least 1"),
        ({"scale_backoff": 2}, "between 0 and 1"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(amp.InputError, match=message):
        amp.convert(STEP, **SCALING | options)


def next_state(scale, good, bad, overflow, rule):
    """The rule in plain Python."""
    good, bad = (0, bad + 1) if overflow else (good + 1, 0)
    new = scale
    if good == rule["growth_interval"]:
        grown = scale * rule["scale_growth"]
        good, new = 0, grown if grown < 2.0**128 else scale
    if bad == rule["backoff_interval"]:
        bad, new = 0, max(scale * rule["scale_backoff"], 1)
    return scale if rule["fixed_scale"] else new, good, bad


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    rule=st.fixed_dictionaries(
        {
            "growth_interval": st.integers(1, 4),
            "backoff_interval": st.integers(1, 3),
            "scale_growth": st.sampled_from([2.0, 4.0]),
            "scale_backoff": st.sampled_from([0.5, 0.125]),
            "fixed_scale": st.sampled_from([False, False, True]),
        }
    ),
    start=st.sampled_from([1.0, 4.0, 2.0**16, 2.0**126]),
    steps=st.lists(st.sampled_from([0.5, 0.5, 0.5, np.inf, -np.inf, np.nan]), min_size=1, max_size=15),
)
def test_the_update_in_the_graph_follows_the_rule(rule, start, steps):
    graph = model("grad = Mul(x, seed)", "(float[2] x) => (float[2] grad)", seed=1.0)
    scaled = amp.convert(graph, verify=False, loss_seed="seed", gradients="grad", **rule).model
    current = (start, 0, 0)
    for value in steps:
        gradient, found_inf, *following = run(scaled, {"x": np.float32([0.25, value])} | state(*current))
        current = next_state(*current, not np.isfinite(value), rule)
        assert (found_inf, tuple(following)) == (not np.isfinite(value), current)
        assert gradient.tolist() == ([0, 0] if found_inf else [0.25, 0.5])
