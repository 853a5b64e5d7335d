import itertools
import logging
from types import SimpleNamespace

import numpy as np
import pytest
from graphs import case, converted, error, low_ops, mlp, model, reasons, samples, weights

import amp
from amp.pipeline.stages import conversion
from amp.runtime.staging import Staging
from amp.tune import clock
from amp.tune.search import Budget, Search


def with_cancellation(depth=12, guilty=7):
    """A chain of sound layers, one of which adds 4096 and takes it off again."""
    lines = []
    for k in range(depth):
        lines.append(f"m{k} = MatMul(t{k}, q) up{k} = Add(m{k}, c{k}) t{k + 1} = Sub(up{k}, c{k})")
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((16, 16)))[0]
    offsets = {f"c{k}": 4096.0 if k == guilty else 0.5 for k in range(depth)}
    return model(" ".join(lines), f"(float[8,16] t0) => (float[8,16] t{depth})", q=rotation, **offsets)


def test_only_the_guilty_nodes_move_and_say_what_they_add():
    result = converted(with_cancellation())
    tuned = {name: reason for name, reason in reasons(result).items() if reason.startswith("tuner")}
    assert tuned == dict.fromkeys(["up7", "t8"], "tuner: adds 50% of the error")
    assert (result.report.verdict, result.report.census.work_share) == ("passed", 1)


def test_trials_share_one_session_and_show_progress(monkeypatch):
    opened, stages = [], set()
    real = Staging.stage
    monkeypatch.setattr(Staging, "stage", lambda *given: opened.append(1) or real(*given))
    report = converted(with_cancellation(), progress=lambda stage, done, total: stages.add(stage)).report
    assert report.tuning.trials > 12
    assert len(opened) <= 7
    assert {"calibrating", "tuning", "verifying"} <= stages


def test_no_tune_fails_instead():
    with pytest.raises(amp.VerificationError) as caught:
        converted(case("cancellation"), tune=False)
    assert "--no-tune" in caught.value.result.report.advice[0]


@pytest.mark.parametrize("limit", [0, 1, 2, 3, 5, 8, 13])
def test_max_trials_is_obeyed(limit):
    try:
        report = converted(with_cancellation(), max_trials=limit).report
    except amp.VerificationError as failure:
        report = failure.result.report
        assert "--max-trials" in report.problems[-1]
    assert (report.tuning.trials if report.tuning else 0) <= limit


def test_max_time_ends_the_search_and_says_so():
    with pytest.raises(amp.VerificationError, match="in 0 trials; --max-time allows more"):
        converted(with_cancellation(), max_time=0)


def test_when_time_runs_out_the_best_result_so_far_stands(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def each_trial_takes_a_second(stage, done, total):
        now[0] += stage == "tuning"

    report = converted(with_cancellation(), max_time=10, progress=each_trial_takes_a_second).report
    assert report.verdict == "passed"
    assert report.tuning.trials <= 11
    assert any("--max-time allows more" in note for note in report.notes)


def test_max_time_counts_from_the_start_and_leaves_time_to_verify(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def each_step_takes_a_second(stage, done, total):
        now[0] += 1

    converted(with_cancellation(), progress=each_step_takes_a_second)
    unlimited, now[0] = now[0], 0
    report = converted(with_cancellation(), max_time=unlimited - 5, progress=each_step_takes_a_second).report
    assert report.verdict == "passed"
    assert now[0] <= unlimited - 5


@pytest.mark.parametrize("options", [{}, {"data": samples(with_cancellation())}], ids=["made up", "given"])
def test_without_max_time_a_slow_machine_gives_the_same_bytes(monkeypatch, options):
    fast, ticks = amp.convert(with_cancellation(), **options), itertools.count(0, 1000)
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    assert fast.report.tuning.trials
    assert amp.convert(with_cancellation(), **options).model == fast.model


def test_tuning_on_made_up_inputs_stops_early_and_asks_for_samples(monkeypatch):
    monkeypatch.setattr(conversion, "_TRIALS_ON_MADE_UP_INPUTS", 0)
    with pytest.raises(amp.VerificationError, match="pass real ones with --data"):
        amp.convert(with_cancellation())


def test_the_log_gets_the_trial_and_the_best_error(monkeypatch, caplog):
    monkeypatch.setattr(clock, "_SECONDS_BETWEEN_LINES", 0.002)
    with caplog.at_level(logging.INFO, "amp.tuning"):
        converted(with_cancellation())
    assert any("of 200; the best error so far is" in line for line in caplog.messages)


def test_a_simple_plan_is_tried_when_the_search_is_misled(monkeypatch):
    monkeypatch.setattr(Search, "select", lambda self, trial, goal, start: ([], goal))
    monkeypatch.setattr(Search, "extend", lambda self, moved, *goals: moved)
    report = converted(with_cancellation()).report
    assert (report.verdict, report.census.work_share) == ("passed", 1)


def test_a_tighter_tolerance_is_met_with_a_margin_and_some_work_left():
    graph = mlp(depth=8)
    untuned = error(converted(graph, dtype="bf16").report)
    report = converted(graph, dtype="bf16", tolerance=0.7 * untuned).report
    assert error(report) <= 0.9 * 0.7 * untuned
    assert report.census.work_share > 0


def test_a_tolerance_that_leaves_nothing_in_16_bits_fails_and_says_so():
    with pytest.raises(amp.VerificationError, match="met only with nothing left in 16 bits"):
        converted(mlp(), tolerance=1e-7)


def test_a_tolerance_that_cannot_be_met_says_so():
    with pytest.raises(amp.VerificationError, match="cannot be met"):
        converted(mlp(), tolerance=1e-7, io="low")


def test_forced_nodes_are_not_moved():
    with pytest.raises(amp.VerificationError):
        converted(case("cancellation"), force_low="up")


def test_eval_data_is_seen_by_the_verdict_alone():
    graph = model("a = MatMul(x, w) b = Mul(a, a) c = Sqrt(b) y = MatMul(c, w)")
    with pytest.raises(amp.VerificationError) as caught:
        converted(graph, eval_data=samples(graph, scale=1000))
    report = caught.value.result.report
    assert (report.verification.data, report.tuning, report.fp32_nodes) == ("held out", None, ())


def test_the_tuner_reaches_into_subgraphs():
    body = """y = Loop(n, , x) <body = b (int64 i, bool c, float[2,4] a) => (bool c2, float[2,4] a2) {
        c2 = Identity(c) m = MatMul(a, w) up = Add(m, k) r = Reshape(up, shape) d = Sub(r, k) a2 = MatMul(d, w) }>"""
    result = converted(model(body, n=2, k=4096.0, shape=[2, 4]))
    assert {"up", "r", "d"} <= reasons(result).keys()
    assert low_ops(result.model).count("MatMul") == 2


def test_a_weight_that_storage_harms_gets_its_fp32_values_back():
    noisy = 1000 + np.random.default_rng(1).standard_normal((4, 64))
    graph = mlp(b1=noisy)
    graph.graph.node[5].CopyFrom(model("r1 = Sub(a1, k)").graph.node[0])
    graph.graph.initializer.extend(model("y = Neg(x)", k=1000.0).graph.initializer)
    stored = weights(converted(graph, level="weights").model)
    assert {name for name, value in stored.items() if value.dtype == np.float16} == {"w0_fp16", "w1_fp16", "w2_fp16"}


def scorer(graph, sign=1):
    data = samples(graph, 6, seed=3)
    from graphs import run as run_fp32

    labels = [run_fp32(graph, sample)[0].argmax(-1) for sample in data]

    def accuracy(run):
        hits = [
            next(iter(run(sample).values())).argmax(-1) == label for sample, label in zip(data, labels, strict=True)
        ]
        return sign * np.mean(hits)

    return accuracy


@pytest.mark.parametrize("lower_is_better", [False, True])
def test_the_users_metric_drives_the_tuner_with_its_own_inputs(lower_is_better):
    graph = with_cancellation()
    options = {
        "metric": scorer(graph, -1 if lower_is_better else 1),
        "max_drop": 0.05,
        "lower_is_better": lower_is_better,
    }
    result = amp.convert(graph, **options)
    assert result.report.verdict == "passed"
    assert abs(result.report.verification.metric.converted) >= 0.95
    assert "up7" in reasons(result)
    with pytest.raises(amp.VerificationError, match="accuracy goes from"):
        amp.convert(graph, tune=False, **options)


def test_the_metric_replaces_output_error():
    graph = with_cancellation()
    report = amp.convert(graph, metric=scorer(graph), max_drop=1.0).report
    assert (report.verdict, report.tuning) == ("passed", None)
    assert error(report) > 0.5


@pytest.mark.parametrize(
    ("metric", "message"), [(lambda run: 1 / 0, "raised ZeroDivisionError"), (lambda run: 1.0, "must run the model")]
)
def test_a_broken_metric_is_bad_input(metric, message):
    with pytest.raises(amp.InputError, match=message):
        amp.convert(mlp(), metric=metric, max_drop=0.1)


def test_weights_only_does_not_advise_itself():
    with pytest.raises(amp.VerificationError) as caught:
        converted(mlp(), level="weights", dtype="bf16", tolerance=1e-7)
    (advice,) = caught.value.result.report.advice
    assert "--level weights" not in advice
    assert "--dtype fp16" in advice


def test_a_result_that_is_no_smaller_says_so():
    assert "no smaller" in converted(model("y = MatMul(x, w)")).report.no_gain
    assert converted(mlp()).report.no_gain is None


def searched(errors, costs):
    def trial(rounded):
        return sum(errors[index] ** 2 for index in rounded) ** 0.5

    budget = Budget(200, clock.Deadline())
    search = Search(len(errors), lambda members: sum(costs[index] for index in members), budget)
    search.rank([range(len(errors))], trial, 0.8)
    moved, _ = search.select(trial, 0.8, trial(range(len(errors))))
    return {index for group in moved for index in group.members}, budget.used


def test_the_search_stops_early_and_gives_back_what_a_dear_culprit_makes_needless():
    errors, costs = [0.04] * 300, [0.002] * 300
    errors[200], costs[200] = 1.0, 2.0  # per cost, every other node adds more error
    moved, trials = searched(errors, costs)
    assert moved == {200}
    assert trials < 150


def test_a_plan_for_a_confident_classifier_survives_a_small_retraining(tmp_path):
    def classifier(noise):
        random = np.random.default_rng(0)
        stored = {"first": random.standard_normal((32, 64)) / 4, "second": 2 * random.standard_normal((64, 10))}
        drift = np.random.default_rng(noise).standard_normal
        stored = {name: value * (1 + 0.003 * bool(noise) * drift(value.shape)) for name, value in stored.items()}
        body = (
            "a = MatMul(x, first) r = Relu(a) m = MatMul(r, second) b = Add(m, high) c = MatMul(b, eye) y = Softmax(c)"
        )
        return model(body, "(float[8,32] x) => (float[8,10] y)", high=100.0, eye=np.eye(10), **stored)

    data = samples(classifier(0))
    assert converted(classifier(0), data=data, tune=False).report.verdict == "passed"
    assert converted(classifier(0), data=data, save_plan=tmp_path / "plan.json").report.tuning
    for noise in range(1, 6):
        assert converted(classifier(noise), data=data, plan=tmp_path / "plan.json").report.verdict == "passed"
