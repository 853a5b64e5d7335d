"""Whatever happens to onnxruntime's process, or to amp's own, a run ends with a message and leaves nothing behind."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import converted, error, mlp, model, samples

import amp
from amp.runtime import limits, staging

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")

ONES = {"x": np.ones((1, 64), np.float32)}


def counting(stop):
    """Counts up to `stop`. In fp16, 2048 + 1 is 2048. Its weight is large enough to be staged in a file."""
    body = """a = MatMul(x, w)
        n = Loop<body = b (int64 i, bool go, float s) => (bool again, float u) {
            u = Add(s, one) again = Less(u, stop) }>("", yes, one)
        y = Mul(a, n)"""
    return model(body, "(float[1,64] x) => (float[1,64] y)", w=np.eye(64), yes=True, one=1.0, stop=stop)


def endless_in_fp16():
    return counting(3000.0), amp.convert(counting(3000.0), verify=False, force_low="*").model


def process_state(pid):
    """Its state's letter and its parent, or None if it is gone."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return None
    return None if state == "Z" else (state, int(parent))


def workers_of(parent):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        state = process_state(entry.name)
        if state and state[1] == parent and b"amp.runtime.serving" in (entry / "cmdline").read_bytes():
            found.append(int(entry.name))
    return found


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def signalling_at(wanted, number):
    """A progress function that signals this process's workers once they are at work on that stage."""

    def send():
        for pid in workers_of(os.getpid()):
            os.kill(pid, number)

    def progress(stage, done, total):
        if stage == wanted and total:
            threading.Timer(0.3, send).start()

    return progress


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (signal.SIGSEGV, "crashed with SIGSEGV while running the model"),
        (signal.SIGKILL, "killed while running the model, most likely for lack of memory"),
    ],
)
def test_the_death_of_the_converted_model_is_a_finding(number, words):
    report = amp.verify(*endless_in_fp16(), data=ONES, progress=signalling_at("verifying", number))
    assert report.verdict == "failed"
    assert "the converted model" in report.problems[0] and words in report.problems[0]
    assert converted(mlp()).report.verdict == "passed"


def test_the_death_of_the_original_names_the_file_and_the_sample(tmp_path):
    onnx.save(counting(np.inf), tmp_path / "endless.onnx")
    with pytest.raises(amp.InputError, match=r"endless\.onnx: the original fails on sample 0: .*SIGABRT"):
        amp.convert(
            tmp_path / "endless.onnx", data=ONES, progress=signalling_at("running the original", signal.SIGABRT)
        )


def test_time_limits_follow_the_original():
    allowance = limits.Allowance(seconds=5, times_original=100)
    assert allowance.given(2.0) == 205
    assert allowance.given(None) == limits.UNMEASURED_SECONDS


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_ends_a_hung_run_and_leaves_nothing(tmp_path, number):
    onnx.save(counting(np.inf), tmp_path / "model.onnx")
    np.savez(tmp_path / "sample.npz", **ONES)
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    command = [sys.executable, "-m", "amp", "convert", "model.onnx", "--data", "sample.npz"]
    environment = os.environ | {"TMPDIR": str(temporary)}

    def as_in_a_terminal():  # a shell's background jobs inherit ignored signals
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    ) as run:
        try:
            assert "running the original" in run.stderr.readline()
            workers = workers_of(run.pid)
            assert workers and list(temporary.glob("amp-*"))
            run.send_signal(number)
            code = run.wait(60)
        finally:
            run.kill()
        assert (code, run.stderr.read().strip()) == (
            (-9, "") if number == signal.SIGKILL else (130, "amp: interrupted")
        )
    eventually(lambda: not any(map(process_state, workers)))
    assert list(temporary.glob("amp-*")) == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "sample.npz", "temporary"]


def test_an_interrupted_notebook_cell_leaves_the_next_one_working():
    def progress(stage, done, total):
        if stage == "running the original":
            threading.Timer(0.3, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            amp.convert(counting(np.inf), data=ONES, progress=progress)
    finally:
        signal.signal(signal.SIGINT, before)
    assert converted(mlp()).report.verdict == "passed"


UNGUARDED = """
import multiprocessing, numpy, amp
print("top")
def metric_for(batch):
    return lambda run: float(run({"x": batch})["y"].mean())
def verdict():
    return str(amp.convert("model.onnx", metric=metric_for(numpy.ones((2, 64), "f")), max_drop=0.01).report.verdict)
print(verdict(), flush=True)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(verdict))
print(verdict())
"""


def test_a_script_needs_no_guard_and_may_fork_and_use_a_closure(folder):
    Path("script.py").write_text(UNGUARDED)
    ran = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300)
    assert (ran.stdout.split(), ran.stderr) == (["top", "passed", "passed", "passed"], "")


def test_threads_convert_side_by_side():
    models = [mlp(seed=seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda proto: error(converted(proto).report), models))
    assert together == [error(converted(proto).report) for proto in models]


def test_a_metric_may_run_the_model_from_several_threads():
    proto = mlp()

    def metric(run):
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(run, samples(proto, 8)))
        return np.mean([np.array_equal(run(x)["y"], y["y"]) for x, y in zip(samples(proto, 8), together, strict=True)])

    check = converted(proto, metric=metric, max_drop=0).report.verification.metric
    assert check.original == check.converted == 1


def test_a_conversion_stages_each_set_of_weights_once_and_leaves_none(monkeypatch, tmp_path):
    written, write = [], staging.write_blobs
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(staging, "write_blobs", lambda *given, only: written.extend(only) or write(*given, only=only))
    result = converted(mlp(), trace=True)
    assert sum(map(len, written)) == 3 * 64 * 64 * (4 + 2)
    assert result.report.verdict == "passed"
    assert not list(tmp_path.iterdir())
