"""External data, and losing nothing."""

import errno
import os
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import mlp, model, run, samples, weights
from onnx import helper, numpy_helper

import amp
from amp.cli import main
from amp.model import save


def external(graph, path="model.onnx", **options):
    onnx.save(graph, path, save_as_external_data=True, **{"location": "model.onnx.data", **options})


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("options", [{}, {"all_tensors_to_one_file": False}, {"size_threshold": 0}])
def test_external_data_gives_the_same_model_as_embedded(folder, options):
    expected = amp.convert("model.onnx", data="data").model
    external(mlp(), **options)
    amp.convert("model.onnx", data="data", output="out/half.onnx")
    assert len(list(Path("out").iterdir())) == 2
    assert Path("out/half.onnx").stat().st_size < 4000
    onnx.checker.check_model("out/half.onnx", full_check=True)
    for name, value in weights(onnx.load("out/half.onnx")).items():
        np.testing.assert_array_equal(value, weights(expected)[name])


def test_external_data_in_constant_nodes_and_subgraphs(folder):
    big = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)
    branch = "{0}_branch = {0} () => (float[2,64] {0}_y) {{ {0}_y = MatMul(h, {0}_w) }}"
    graph = model(
        f"h = MatMul(x, k) y = If(c) <{branch.format('then')}, {branch.format('else')}>",
        "(float[2,64] x, bool c) => (float[2,64] y)",
    )
    graph.graph.node.insert(0, helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(big, "k")))
    for given in graph.graph.node[-1].attribute:
        given.g.initializer.append(numpy_helper.from_array(big, f"{given.g.name}_w"))
    external(graph, convert_attribute=True)
    data = [{"x": big[:2], "c": flag} for flag in (True, False)]
    report = amp.convert("model.onnx", data=data, output="half.onnx").report
    assert (report.verdict, report.census.work_share) == ("passed", 1)
    assert report.census.size < 0.55 * report.original_size
    assert amp.verify("model.onnx", "half.onnx", data=data).verdict == "passed"


def test_a_model_too_large_for_one_file_gets_external_data(folder, monkeypatch):
    monkeypatch.setattr(save, "_PROTOBUF_LIMIT", 10_000)
    amp.convert("model.onnx", verify=False, output="half.onnx")
    assert len(list(Path().glob("half.onnx.*.data"))) == 1


def test_weights_are_streamed(folder):
    external(mlp(2048, 4))
    tracemalloc.start()
    amp.convert("model.onnx", verify=False, output="half.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("model.onnx.data").stat().st_size / 3


def test_the_hugging_face_cache(folder):
    external(mlp())
    Path("blobs").mkdir()
    Path("snapshots/main").mkdir(parents=True)
    for name, blob in (("model.onnx", "a1"), ("model.onnx.data", "b2")):
        Path(name).rename(f"blobs/{blob}")
        Path("snapshots/main", name).symlink_to(f"../../blobs/{blob}")
    assert amp.convert("snapshots/main/model.onnx", data="data", output="half.onnx").report.verdict == "passed"


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_data_outside_the_models_folder_is_refused(folder, way):
    external(mlp())
    graph = onnx.load("model.onnx", load_external_data=False)
    Path("inner").mkdir()
    Path("inner/link").symlink_to("../model.onnx.data")
    location = {"parent": "../model.onnx.data", "absolute": str(folder / "model.onnx.data"), "link": "link"}[way]
    graph.graph.initializer[0].external_data[0].value = location
    Path("inner/model.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(amp.InputError, match="outside the model's folder"):
        amp.convert("inner/model.onnx")


def test_missing_short_unloaded_and_changed_data(folder):
    external(mlp())
    with pytest.raises(amp.InputError, match="pass the model's path"):
        amp.convert(onnx.load("model.onnx", load_external_data=False))
    result = amp.convert("model.onnx", data="data")
    os.truncate("model.onnx.data", 20000)
    os.utime("model.onnx.data", ns=(0, 0))
    with pytest.raises(amp.InputError, match="changed after the model was loaded"):
        result.save("half.onnx")
    with pytest.raises(amp.InputError, match=r"'model\.onnx\.data' is too short"):
        amp.convert("model.onnx")
    Path("model.onnx.data").unlink()
    with pytest.raises(amp.InputError, match=r"'model\.onnx\.data' is missing"):
        amp.convert("model.onnx")


@pytest.mark.parametrize(
    "arguments",
    [
        ["-o", "model.onnx"],
        ["-o", "./data/../model.onnx"],
        ["-o", "weights.json"],
        ["-o", "link.onnx"],
        ["--save-plan", "model.onnx"],
        ["--report", "weights.json"],
        ["--data", "data/0.npz", "-o", "data/0.npz"],
        ["--data", "data", "-o", "data/0.npz"],
        ["--save-plan", "same.json", "--report", "same.json"],
    ],
)
def test_inputs_are_never_overwritten(cli, arguments):
    external(mlp(), location="weights.json")
    Path("link.onnx").symlink_to("model.onnx")
    before = snapshot()
    assert cli("convert", "model.onnx", *arguments).code == 2
    assert snapshot() == before


def test_an_input_whose_data_has_the_outputs_data_name_is_safe(folder):
    external(mlp(), location="half.onnx.data")
    before = snapshot()
    amp.convert("model.onnx", data="data", output="half.onnx")
    assert before.items() <= snapshot().items()


def test_converting_a_copy_of_an_output_keeps_the_data_that_they_share(folder):
    external(mlp())
    amp.convert("model.onnx", verify=False, output="half.onnx", keep_fp32="m0")
    Path("copy.onnx").write_bytes(Path("half.onnx").read_bytes())
    amp.convert("copy.onnx", verify=False, output="half.onnx")
    assert weights(onnx.load("copy.onnx"))["w0"].dtype == np.float32


@pytest.fixture
def earlier(folder):
    """An output from other weights is in place. Returns a function that tells which weights it has now."""
    sample = samples(mlp(), 1)[0]
    results = {seed: run(amp.convert(mlp(seed=seed), verify=False).model, sample)[0] for seed in (1, 2)}
    for seed in (1, 2):
        Path("model.onnx.data").unlink(missing_ok=True)
        external(mlp(seed=seed))
        if seed == 1:
            amp.convert("model.onnx", verify=False, output="out/half.onnx")
    return lambda: [
        seed for seed in results if np.array_equal(run(onnx.load("out/half.onnx"), sample)[0], results[seed])
    ]


def test_a_new_output_takes_the_earlier_ones_data_away(earlier):
    amp.convert("model.onnx", verify=False, output="out/half.onnx")
    assert (earlier(), len(list(Path("out").iterdir()))) == ([2], 2)


@pytest.mark.parametrize("copy", ["best.onnx", "BEST.ONNX", "half.onnx.bak"])
def test_a_kept_copy_of_the_earlier_output_keeps_its_weights(earlier, copy):
    expected = weights(onnx.load("out/half.onnx"))
    Path("out", copy).write_bytes(Path("out/half.onnx").read_bytes())
    amp.convert("model.onnx", verify=False, output="out/half.onnx")
    np.testing.assert_equal(weights(onnx.load(f"out/{copy}", format="protobuf")), expected)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_an_interrupt_or_a_full_disk_leaves_the_earlier_output_and_nothing_else(
    earlier, cli, monkeypatch, call, step, failure
):
    before, real, calls = snapshot(), getattr(os, call), iter(range(9))

    def failing(*arguments):
        if next(calls) == step:
            raise failure
        return real(*arguments)

    monkeypatch.setattr(os, call, failing)
    ran = cli("convert", "model.onnx", "--no-verify", "-o", "out/half.onnx")
    assert ran.code == (2 if isinstance(failure, OSError) else 130)
    assert snapshot() == before


def killed_after_rename(step, number):
    """The exit code of a forked amp, which saves starting Python."""
    if process := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    real, calls = os.replace, iter(range(1, 9))

    def replace(*arguments):
        real(*arguments)
        if next(calls) == step:
            os.kill(os.getpid(), number)

    os.replace = replace
    os._exit(main(["convert", "model.onnx", "--no-verify", "-o", "out/half.onnx"]))


@pytest.mark.parametrize(("step", "expected"), [(1, [1]), (2, [2])])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_never_pairs_a_model_with_the_wrong_weights(earlier, step, expected, number):
    code = killed_after_rename(step, number)
    assert earlier() == expected
    if number == signal.SIGTERM:
        assert (code, len(list(Path("out").iterdir()))) == (130, 2)
