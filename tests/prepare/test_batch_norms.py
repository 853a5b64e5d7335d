"""What follows a convolution channel by channel goes into its weights."""

import numpy as np
import pytest
from graphs import converted, model, ops, samples
from transformers_in_text import assert_same_results, run_passes

IO = "(float[N,4,H,W] x) => (float[N,6,P,Q] y)"
NORM = "y = BatchNormalization(c, gamma, beta, mean, variance)"
CONVOLUTIONS = {
    "plain": ("c = Conv(x, k)", (6, 4, 5, 5)),
    "with a bias": ("c = Conv(x, k, bias)", (6, 4, 3, 3)),
    "grouped": ("c = Conv<group = 2>(x, k, bias)", (6, 2, 3, 3)),
    "transposed": ("c = ConvTranspose(x, k, bias)", (4, 6, 5, 5)),
    "transposed and grouped": ("c = ConvTranspose<group = 2>(x, k)", (4, 3, 3, 3)),
}


def graph_of(after, convolution="plain", io=IO):
    random, (first, kernel) = np.random.default_rng(0), CONVOLUTIONS[convolution]
    values = {name: random.standard_normal(6) for name in ("bias", "gamma", "beta", "mean")}
    values |= {"k": random.standard_normal(kernel), "variance": random.random(6) + 0.1, "half": 0.5}
    values |= {"scale": random.random((1, 6, 1, 1)) + 0.5, "shift": random.random((6, 1, 1)), "row": random.random(6)}
    words = f"{first} {after}".replace("(", " ").replace(")", " ").replace(",", " ").split()
    return model(f"{first} {after}", io, **{name: value for name, value in values.items() if name in words})


def picture():
    return {"x": np.random.default_rng(1).standard_normal((2, 4, 7, 10), np.float32)}


@pytest.mark.parametrize("convolution", CONVOLUTIONS)
@pytest.mark.parametrize(
    "after",
    [NORM, "m = Mul(c, scale) y = Add(shift, m)", "s = Sub(c, shift) d = Div(s, scale) y = Mul(d, half)"],
    ids=["one op", "frozen", "spelled out"],
)
def test_a_batch_norm_is_folded(after, convolution):
    graph = graph_of(after, convolution)
    prepared = run_passes(graph)
    assert ops(prepared.view.model.proto) == ops(graph)[:1]
    assert_same_results(graph, prepared, picture())


@pytest.mark.parametrize(
    "after",
    [
        "y = Mul(c, row)",
        "y = Sub(shift, c)",
        "n = Mul(c, scale) y = Add(n, c)",
        "d = Conv(x, k) n = Mul(c, scale) y = Add(n, d)",
    ],
    ids=["along the width", "subtracted from", "read twice", "a shared weight"],
)
def test_what_cannot_go_into_the_weights_stays(after):
    graph = graph_of(after)
    assert ops(run_passes(graph).view.model.proto) == ops(graph)


@pytest.mark.parametrize("target", ["onnx", "cuda", "webgpu"])
def test_it_is_folded_for_every_target_and_replayed(target, tmp_path):
    graph = graph_of(NORM, "grouped")
    result = converted(graph, data=picture(), target=target, save_plan=tmp_path / "plan.json")
    assert (result.report.verdict, ops(result.model)) == ("passed", ["Cast", "Conv", "Cast"])
    assert any("prefer_nhwc" in advice for advice in result.report.advice) == (target == "cuda")
    assert converted(graph, plan=tmp_path / "plan.json", verify=False).model == result.model


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            "g = Reshape(x, groups) n = InstanceNormalization(g, ones, zeros) s = Shape(x) y = Reshape(n, s)",
            "it is a group norm",
        ),
        (
            "m = ReduceMean(x, last) q = Mul(x, x) mq = ReduceMean(q, last) v = Sub(mq, m) "
            "e = Max(v, eps) r = Sqrt(e) d = Sub(x, m) y = Div(d, r)",
            "it is not x / sqrt",
        ),
        ("q = Mul(x, x) m = ReduceMean(q, inner) e = Add(m, eps) r = Sqrt(e) y = Div(x, r)", "the last axis alone"),
    ],
)
def test_a_norm_that_stays_spelled_out_is_listed_with_its_reason(body, reason):
    values = {
        "groups": [0, 2, -1],
        "ones": np.ones(2),
        "zeros": np.zeros(2),
        "last": [-1],
        "inner": [1, 2],
        "eps": 1e-5,
    }
    graph = model(body, "(float[N,4,8] x) => (float[N,4,8] y)", **{k: v for k, v in values.items() if f" {k}" in body})
    [unfused] = converted(graph, data=samples(graph), target="cuda").report.unfused
    assert (unfused.kind, reason in unfused.reason) == ("norm", True)
