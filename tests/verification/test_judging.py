"""Outputs are judged as their users read them."""

import numpy as np
import onnx
import pytest
from graphs import converted, mlp, model, run, samples, weights
from onnx import numpy_helper

import amp


def normal(*shape, scale=1.0):
    return scale * np.random.default_rng(shape).standard_normal(shape)


def edited(graph, **new_weights):
    copy = onnx.ModelProto.FromString(graph.SerializeToString())
    for tensor in copy.graph.initializer:
        if tensor.name in new_weights:
            tensor.CopyFrom(numpy_helper.from_array(np.float32(new_weights[tensor.name]), tensor.name))
    return copy


def judged(graph, other, data=None, **options):
    return amp.verify(graph, other, data=data or samples(graph), **options)


def only_check(report):
    (check,) = report.verification.outputs
    return check


BOXES = "b0 = MatMul(x, wb) b1 = Sigmoid(b0) b = Mul(b1, side)"


def test_scores_beside_pixel_boxes_come_out_right():
    to_scores = normal(16, 3, scale=2)
    body = f"{BOXES} f = Add(x, k) s0 = MatMul(f, ws) s = Sigmoid(s0) y = Concat<axis = 1>(b, s)"
    io = "(float[100,16] x) => (float[100,7] y)"
    graph = model(body, io, wb=normal(16, 4, scale=0.2), ws=to_scores - to_scores.mean(0), side=640.0, k=2000.0)
    result, sample = converted(graph), samples(graph, 1, seed=9)[0]
    assert result.report.verdict == "passed"
    assert np.abs(run(amp.twin(result.model), sample)[0] - run(graph, sample)[0])[:, 4:].max() < 0.02


@pytest.mark.parametrize("pack", ["y = Concat<axis = 1>(b, c)", "p = Concat<axis = 1>(b, c) y = Mul(p, ones)"])
def test_class_ids_beside_boxes_stay_exact(pack):
    body = f"{BOXES} i = ArgMax<axis = 1>(x) c = Gather(ids, i) {pack}"
    ids = np.arange(2049.0, 2065.0)
    graph = model(body, "(float[8,16] x) => (float[8,5] y)", wb=normal(16, 4, scale=0.2), side=1280.0, ids=ids)
    graph.graph.initializer.append(numpy_helper.from_array(np.ones(5, np.float32), "ones"))
    result, sample = converted(graph), samples(graph, 1)[0]
    np.testing.assert_array_equal(run(amp.twin(result.model), sample)[0][:, 4], run(graph, sample)[0][:, 4])
    assert "whole numbers" in judged(graph, edited(graph, ids=ids + 1)).problems[0]
    assert judged(graph, edited(graph, ids=ids + 1), tolerance={"y": 1}).verdict == "passed"


def test_a_product_that_is_whole_by_chance_need_not_be_exact():
    graph = model("y = MatMul(x, w)", w=np.arange(16.0).reshape(4, 4))
    data = {"x": np.random.default_rng(0).integers(0, 255, (2, 4)).astype(np.float32)}
    assert converted(graph, data=data, dtype="bf16").report.census.work_share == 1


HEAD = model(
    "b0 = MatMul(wb, x) b1 = Sigmoid(b0) b = Mul(b1, side) s0 = MatMul(ws, x) s = Sigmoid(s0) "
    "y = Concat<axis = 1>(b, s)",
    "(float[1,16,100] x) => (float[1,84,100] y)",
    wb=normal(4, 16, scale=0.3),
    ws=normal(80, 16, scale=0.5),
    side=640.0,
)


def test_a_detectors_head_is_known_and_reversed_classes_fail():
    check = only_check(converted(HEAD).report)
    assert (check.kind, check.boxes, check.matched_boxes) == ("detections", 400, 400)
    report = judged(HEAD, edited(HEAD, ws=weights(HEAD)["ws"][::-1]))
    assert report.verdict == "failed"
    assert "the piece 's'" in only_check(report).worst_part


def test_a_small_channel_is_judged_on_its_own_scale():
    mixed = normal(16, 6) * [1000, 1000, 1000, 1000, 1, 1]
    graph = model("y = MatMul(x, w)", "(float[50,16] x) => (float[50,6] y)", w=mixed)
    check = only_check(judged(graph, edited(graph, w=mixed * [1, 1, 1, 1, 1, 0])))
    assert (check.passed, check.worst_part) == (False, "channel 5 of axis 1")


def test_a_quiet_row_of_the_batch_is_judged_on_its_own_scale():
    graph = model(
        "h = MatMul(x, w) y = Mul(h, k)", "(float[3,32] x) => (float[3,32] y)", w=normal(32, 32), k=[[1.0]] * 3
    )
    data = {"x": normal(3, 32) * [[300], [300], [1]]}
    check = only_check(judged(graph, edited(graph, k=[[1], [1], [0.5]]), data))
    assert (check.passed, check.worst_part) == (False, "row 2")


def test_a_saturated_value_is_no_mask():
    graph = model(
        "a = MatMul(x, w) b = Max(a, low) y = MatMul(b, eye)", w=np.diag([1e3, 1, 1, 1]), low=-1e9, eye=np.eye(4)
    )
    with pytest.raises(amp.VerificationError, match="huge negative values"):
        converted(graph, data={"x": [[3.0, 1, 2, 3]] * 2}, eval_data={"x": [[-900.0, 1, 2, 3]] * 2})


def test_a_real_mask_may_saturate_and_hides_nothing():
    graph = model("h = MatMul(x, w) y = Add(h, mask)", mask=[0, 0, 0, -1e9])
    assert judged(graph, edited(graph, mask=[0, 0, 0, -65504])).verdict == "passed"
    assert judged(graph, edited(graph, mask=[0, 0, 0.5, -65504])).verdict == "failed"


def test_unused_bf16_casts_do_not_bring_their_tolerance():
    graph, dead = model("y = MatMul(x, w)"), " ".join(f"j{k} = Cast<to = 16>(x)" for k in range(9))
    off = np.float16(1.06 * weights(graph)["w"])
    report = judged(graph, model(f"h = Cast<to = 10>(x) z = MatMul(h, w) y = Cast<to = 1>(z) {dead}", w=off))
    assert (report.verdict, report.dtype, only_check(report).tolerance) == ("failed", "fp16", 0.02)


def test_a_tensor_that_became_a_sequence_fails():
    other = model("z = MatMul(x, w) y = SequenceConstruct(z)", "(float[2,4] x) => (seq(float[2,4]) y)")
    report = judged(model("y = MatMul(x, w)"), other)
    assert report.problems == ("'y' changed type from tensor(float) to seq(tensor(float))",)


def test_a_map_with_other_keys_fails():
    def zipped(keys):
        body = f"y = ai.onnx.ml.ZipMap<classlabels_int64s = {keys}>(x)"
        graph = model(body, "(float[2,4] x) => (seq(map(int64, float)) y)")
        graph.opset_import.add(domain="ai.onnx.ml", version=1)
        return graph

    assert judged(zipped([0, 1, 2, 3]), zipped([0, 1, 2, 7])).problems == ("output 'y' lacks the key 3",)


@pytest.mark.parametrize(("unrun", "verdict"), [("Sin(h)", "inconclusive"), ("Sin(x)", "passed")])
def test_an_unrun_fp32_branch_is_a_doubt_if_it_reads_a_rounded_value(unrun, verdict):
    body = f"""h = MatMul(x, w) y = If(c) <then_branch = t () => (float[2,4] a) {{ a = Neg(h) }},
        else_branch = e () => (float[2,4] b) {{ b = {unrun} }}>"""
    graph = model(body, "(float[2,4] x, bool c) => (float[2,4] y)")
    assert converted(graph, data={"x": normal(2, 4), "c": True}, keep_fp32=["a", "y"]).report.verdict == verdict


@pytest.mark.parametrize("value", [0, 255])
def test_blank_samples_are_a_doubt(value):
    report = converted(mlp(), data={"x": np.full((8, 64), value)}).report
    assert report.verdict == "inconclusive"
    assert "exercise next to nothing" in report.verification.doubts[0]


def test_samples_on_which_the_original_gives_only_zeros_are_a_doubt():
    report = converted(mlp(b2=np.full(64, -100.0))).report
    assert "gives only zeros" in report.verification.doubts[0]


def test_a_tiny_probability_is_still_the_same_probability():
    body, io = "h = MatMul(x, w) s = Add(h, b) p = Sigmoid(s)", "(float[1,16] x) => (float[1,1] p)"
    graph = model(body, io, w=np.full((16, 1), 0.25), b=[-17.0])
    data = [*samples(graph), {"x": np.full((1, 16), 4.5)}]
    report = converted(graph, data=data).report
    assert (report.verdict, report.tuning, only_check(report).kind) == ("passed", None, "probabilities")
    assert judged(graph, edited(graph, b=[-18.0]), data).verdict == "failed"


def best_rows(**replaced):
    body = f"l = MatMul(x, ws) p = Sigmoid(l) f = Squeeze(p) scores, i = TopK(f, k) {BOXES} boxes = Gather(b, i)"
    io = "(float[100,16] x) => (float[20] scores, float[20,4] boxes)"
    to_boxes = np.random.default_rng(1).standard_normal((16, 4)) * 0.3
    to_boxes[0] = 0
    return model(body, io, **{"ws": np.eye(16, 1), "wb": to_boxes, "side": 640.0, "k": [20], **replaced})


def three_objects():
    data = samples(best_rows())
    for sample in data:
        sample["x"][:, 0] = -4 + sample["x"][:, 0] / 300
        sample["x"][:3, 0] = [5, 4, 3]
    return data


def test_rows_that_nearly_tie_may_swap():
    report = converted(best_rows(), data=three_objects(), min_work=0.99).report
    check = report.verification.outputs[1]
    assert (report.verdict, report.tuning) == ("passed", None)
    assert (check.kind, check.boxes, check.matched_boxes) == ("detections", 12, 12)


@pytest.mark.parametrize("change", [{"side": 600.0}, {"side": 100.0}, {"ws": -np.eye(16, 1)}])
def test_moved_or_lost_boxes_fail(change):
    assert judged(best_rows(), best_rows(**change), three_objects()).verdict == "failed"


def test_ties_do_not_excuse_the_loss_of_most_boxes():
    data = three_objects()
    for sample in data:
        sample["x"][:, 0] = 20
    assert judged(best_rows(), best_rows(side=100.0), data).verdict == "failed"


def test_quantised_work_is_not_16_bit_work():
    body = """q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z) f = Cast<to = 1>(i)
        a = Mul(f, s) y = MatMul(a, v)"""
    graph = model(body, "(float[8,512] x) => (float[8,4] y)", w=np.int8(normal(512, 512)), v=normal(512, 4))
    with pytest.raises(amp.VerificationError, match="min-work missed") as caught:
        converted(graph, min_work=0.99)
    assert caught.value.result.report.census.quantised_share == pytest.approx(512 / 516)


@pytest.mark.parametrize(
    ("last", "kind"),
    [
        ("y = Softmax(h)", "probabilities"),
        ("y = LogSoftmax(h)", "logits"),
        ("y = LpNormalization(h)", "embeddings"),
        ("y = Relu(h)", "tensor"),
    ],
)
def test_kinds_are_read_from_the_graph(last, kind):
    assert only_check(converted(model(f"h = MatMul(x, w) {last}")).report).kind == kind


@pytest.mark.parametrize(("kind", "decibels"), [("audio", 40), ("image", 40 + 20 * np.log10(2))])
def test_judge_sets_the_kind_and_its_units(kind, decibels):
    graph = model("y = Mul(x, k)", k=1.0)
    check = only_check(judged(graph, edited(graph, k=1.01), {"x": [[1.0, -1, 1, -1]] * 2}, judge={"y": kind}))
    assert (check.kind, check.decibels) == (kind, pytest.approx(decibels, abs=0.01))


def test_the_command_line_shows_the_kind_and_refuses_unknown_names(cli):
    assert "y: audio, error" in cli("convert", "model.onnx", "--data", "data", "--judge", "y=audio", "--verbose").out
    assert (
        " dB" in cli("verify", "model.onnx", "model.fp16.onnx", "--data", "data", "--judge", "audio", "--verbose").out
    )
    assert cli("convert", "model.onnx", "--judge", "z=audio").code == 2
    assert cli("convert", "model.onnx", "--judge", "y=sound").code == 2


def test_a_long_prompt_does_not_hide_its_last_position():
    scale = np.ones((1, 500, 1))
    io = "(float[1,500,8] x) => (float[1,500,32] logits)"
    graph = model("h = MatMul(x, w) logits = Mul(h, k)", io, w=normal(8, 32), k=scale.copy())
    scale[0, -1] = 0.8
    check = only_check(judged(graph, edited(graph, k=scale), judge="logits"))
    assert (check.passed, check.worst_part) == (False, "position 499")


def suppressed(**replaced):
    body = """b = Mul(x, side) p = Mul(s, k) bb = Unsqueeze(b, zero) pp = Unsqueeze(p, both)
        kept = NonMaxSuppression(bb, pp, most, overlap, least) i = Gather<axis = 1>(kept, two)
        boxes = Gather(b, i) scores = Gather(p, i)"""
    stored = {"side": 1.5, "k": [1.0, 1, 1], "zero": [0], "both": [0, 1], "most": [9], "two": 2}
    io = "(float[3,4] x, float[3] s) => (float[N,4] boxes, float[N] scores)"
    return model(body, io, overlap=[0.5], least=[0.3], **stored | replaced)


@pytest.mark.parametrize(
    ("factors", "verdict"), [([1, 1.002, 1], "passed"), ([0.8, 1, 1], "failed"), ([1, 1, 0], "failed")]
)
def test_overlapping_boxes_may_swap_only_if_they_nearly_tie(factors, verdict):
    second = 0.899 if verdict == "passed" else 0.8
    data = {"x": [[1, 1, 101, 101], [1, 1, 101, 141], [151, 151, 201, 201.0]], "s": [0.9, second, 0.7]}
    assert judged(suppressed(), suppressed(k=factors), data).verdict == verdict


def test_a_detector_that_sees_nothing_on_the_samples_leaves_a_doubt():
    data = samples(best_rows())
    for sample in data:
        sample["x"][:, 0] -= 12
    assert "detects nothing" in judged(best_rows(), best_rows(), data).verification.doubts[0]


def test_a_repeated_sample_does_not_make_a_chance_zero_a_small_channel():
    weight, x = normal(16, 64), normal(1, 16)
    weight[0, 5] -= (x @ weight)[0, 5] / x[0, 0] - 0.01
    graph = model("y = MatMul(x, w)", "(float[1,16] x) => (float[1,64] y)", w=weight)
    assert converted(graph, data=[{"x": x}] * 20, tune=False).report.verdict == "passed"
