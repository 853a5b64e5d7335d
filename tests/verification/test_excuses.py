"""Only the original's own small margin, or the user, excuses an error."""

import json

import numpy as np
import onnx
import pytest
from graphs import converted, mlp, model, samples
from onnx import numpy_helper

import amp


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def times(factors, shape, last="y = Identity(m)", outputs="float[] y", **stored):
    """Multiplies its input, so that a copy with other factors is off in just those places."""
    io = f"(float[{shape}] x) => ({outputs.replace('[]', f'[{shape}]')})"
    return model(f"m = Mul(x, k) {last}", io, k=np.float32(factors), **stored)


def verdict(original, copy, inputs, **options):
    return amp.verify(original, copy, data=[{"x": x} for x in inputs], **options).verdict


def test_outputs_that_look_like_a_detectors_are_judged_in_full():
    def graph(last):
        io = "(float[1,50,16] x) => (float[1,50,4] labels, float[1,50,1] gain)"
        body = f"a = MatMul(x, wa) labels = Sigmoid(a) m = MatMul(x, wb) {last}"
        return model(body, io, wa=normal(16, 4) / 4, wb=3 * normal(16, 1), low=-8.0)

    report = amp.verify(graph("gain = Identity(m)"), graph("gain = Max(m, low)"), data={"x": normal(1, 50, 16)})
    assert (report.verdict, report.verification.outputs[1].error > 0.3) == ("failed", True)


@pytest.mark.parametrize(("kind", "expected"), [(None, "failed"), ("tensor", "failed"), ("probabilities", "passed")])
def test_only_the_user_can_say_that_small_probabilities_matter_little(kind, expected):
    inputs = [normal(1, 32, seed=seed) - 10 for seed in range(3)]
    graph, other = (times(factor, "1,32", "y = Sigmoid(m)") for factor in (1, 1.004))
    assert verdict(graph, other, inputs, judge=kind) == expected


@pytest.mark.parametrize("tolerance", [0.02, 0.08])
@pytest.mark.parametrize(
    ("shape", "place"),
    [
        ((1, 700, 32), np.s_[:, 5]),
        ((1, 80, 300), np.s_[:, 79]),
        ((1, 300, 80), np.s_[..., 79]),
        ((1, 3, 200, 20), np.s_[:, :, 7]),
        ((1, 3, 20, 200), np.s_[..., 7]),
        ((2, 3, 200, 4, 4), np.s_[:, :, 7]),
        ((1, 400), np.s_[:, 7]),
    ],
)
@pytest.mark.parametrize("loudness", [1, 1e-3])
def test_a_part_that_is_lost_whole_fails_on_any_axis(shape, place, loudness, tolerance):
    kept, lost = np.ones(shape), np.ones(shape)
    kept[place], lost[place] = loudness, 0
    graph, other = (times(factors, ",".join(map(str, shape))) for factors in (kept, lost))
    assert verdict(graph, other, [normal(*shape, seed=seed) for seed in range(3)], tolerance=tolerance) == "failed"


def test_one_value_of_a_signal_that_comes_near_zero_is_not_lost():
    sound, shifted = [normal(1, 1, 4000, seed=seed) for seed in range(3)], np.ones((1, 1, 4000))
    for each in sound:
        each[..., 7] = 0.05
    shifted[..., 7] = 0.05
    graph, other = (times(factors, "1,1,4000") for factors in (np.ones_like(shifted), shifted))
    assert verdict(graph, other, sound) == "passed"


@pytest.mark.parametrize("last", ["Sigmoid", "Softmax"])
def test_a_rare_probability_that_is_lost_fails(last):
    x, gate = normal(4, 100), np.ones((4, 100))
    x[2, 3], gate[2, 3] = -6, 0
    graph, other = (times(1, "4,100", f"p = {last}(m) y = Mul(p, g)", g=g) for g in (np.ones((4, 100)), gate))
    assert verdict(graph, other, [x], tolerance=0.08) == "failed"
    plain = times(1, "4,100", f"y = {last}(m)")
    assert verdict(plain, other, [x], tolerance=0.08) == "failed"


@pytest.mark.parametrize("lengths", [(50, 200), (200, 50)])
def test_a_dead_channel_fails_whichever_sample_comes_first(lengths):
    quiet = np.where(np.arange(80) == 79, 0.02, 1)[:, None]
    graph, other = times(quiet, "1,80,T"), times(quiet * (quiet == 1), "1,80,T")
    assert verdict(graph, other, [normal(1, 80, length) for length in lengths]) == "failed"


@pytest.mark.parametrize("length", ["T", "4000"])
def test_the_time_axis_of_one_sample_has_no_channels(length):
    def vocoder(hum):
        io = f"(float[1,2,{length}] x) => (float[1,1,{length}] y)"
        return model("c = Conv(x, k) y = Tanh(c)", io, k=[[[1.0], [hum]]])

    speech = np.where(np.arange(4000) < 800, 0.3, 1e-4) * normal(1, 2, 4000)
    assert verdict(vocoder(0.0), vocoder(0.005), [speech]) == "passed"


CHOICES = {
    "class": ("y = ArgMax<axis = 1, keepdims = 0>(m)", "int64[2000] y"),
    "class as a float": ("i = ArgMax<axis = 1>(m) y = Cast<to = 1>(i)", "float[2000,1] y"),
    "label": ("p = Softmax(m) i = ArgMax<axis = 1, keepdims = 0>(p) y = Gather(labels, i)", "int64[2000] y"),
    "best three": ("v, y = TopK(m, three)", "int64[2000,3] y"),
    "threshold": ("p = Sigmoid(m) y = Greater(p, level)", "bool[2000,6] y"),
}


@pytest.mark.parametrize(("last", "outputs"), CHOICES.values(), ids=CHOICES)
def test_a_choice_may_change_at_near_ties_and_nowhere_else(last, outputs):
    def graph(factors):
        return times(factors, "2000,6", last, outputs, labels=[7, 3, 9, 1, 0, 5], three=[3], level=0.7)

    x, one_row = normal(2000, 6), np.ones((2000, 6))
    x[0], one_row[0, 0] = [3, 0, -1, -2, -2.5, -3], -2
    rounded = graph(1 + 0.003 * normal(2000, 6, seed=1))
    check = amp.verify(graph(1), rounded, data={"x": x}).verification.outputs[0]
    assert (check.passed, check.error > 0) == (True, True)
    assert verdict(graph(1), graph(one_row), [x]) == "failed"
    assert verdict(graph(1), rounded, [x], tolerance={"y": 0}) == "failed"


@pytest.mark.parametrize("shape", [(64,), (64, 1), (1, 64), (1, 64, 1)])
def test_scores_that_were_rounded_into_a_tie_fail(shape):
    axes, x = ",".join(map(str, shape)), 3 * normal(*shape)
    x.flat[:2] = 9, 12
    rounded = times(1, axes, "p = Sigmoid(m) h = Cast<to = 10>(p) y = Cast<to = 1>(h)")
    assert verdict(times(1, axes, "y = Sigmoid(m)"), rounded, [x]) == "failed"


def test_a_quiet_frame_is_held_against_its_stream():
    def enhancer(leak):
        body = "j = Concat<axis = 1>(old, x) new = Slice(j, start, end, one) h = Add(x, old) y = Add(h, leak)"
        io = "(float[1,32] x, float[1,32] old) => (float[1,32] y, float[1,32] new)"
        return model(body, io, start=[32], end=[64], one=[1], leak=leak)

    frames = [{"x": size * normal(1, 32), "old": np.zeros((1, 32))} for size in (1, 1e-3, 1e-3, 2e-3)]
    assert amp.verify(enhancer(0.0), enhancer(1e-3), data=frames, steps=20).verdict == "passed"
    assert amp.verify(enhancer(0.0), enhancer(0.05), data=frames, steps=20).verdict == "failed"


@pytest.mark.parametrize("axis", [0, 1])
def test_verify_probes_other_sizes(axis):
    io = "(float[B,T,4] x) => (float[B,T,4] y)"
    mixed = model("h = MatMul(x, w) m = ReduceMean(h, axes) s = Shape(h) y = Expand(m, s)", io, axes=[axis])
    report = amp.verify(model("y = MatMul(x, w)", io), mixed, data=[{"x": normal(1, 1, 4, seed=n)} for n in range(3)])
    assert "on a probe" in report.problems[0]


def test_verify_and_the_twin_take_the_target_from_the_file():
    graph = model("y = MatMul(x, w)", "(float[2,4096] x) => (float[2,4] y)", w=abs(normal(4096, 4)) / 60)
    half, data = converted(graph, target="webgpu", verify=False).model, {"x": abs(normal(2, 4096))}
    assert (amp.verify(graph, half, data=data).target, verdict(graph, half, [data["x"]])) == ("webgpu", "failed")
    assert amp.verify(graph, half, data=data, target="onnx").verdict == "passed"
    assert amp.twin(half) == amp.twin(half, target="webgpu") != amp.twin(half, target="onnx")


def test_each_file_under_data_is_read_or_named(tmp_path):
    graph = mlp()
    first, second, third, fourth = samples(graph)
    for folder in ("test_data_set_0", "more"):
        (tmp_path / folder).mkdir()
    onnx.save_tensor(numpy_helper.from_array(first["x"]), tmp_path / "test_data_set_0" / "input_0.pb")
    np.savez(tmp_path / "a.npz", **second)
    np.save(tmp_path / "b.npy", third["x"])
    (tmp_path / "c.json").write_text(json.dumps([{"x": fourth["x"].tolist()}]))
    (tmp_path / "labels.json").write_text('{"labels": [1, 2]}')
    (tmp_path / "d.pkl").write_bytes(b"")
    result = converted(graph, data=tmp_path)
    for report in (result.report, amp.verify(graph, result.model, data=tmp_path)):
        assert report.verification.samples == 4
        assert [note.rpartition(": ")[2] for note in report.notes[:2]] == ["d.pkl, labels.json", "more"]
