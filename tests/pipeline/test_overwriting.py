"""No run destroys what it reads, or what another run has written."""

import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import mlp, weights

import amp

ROUNDS = int(os.environ.get("AMP_TEST_RACE_ROUNDS", "20"))


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


def save_external(graph, path, location):
    onnx.save(graph, path, save_as_external_data=True, location=location)


METRIC = ["--metric", "own_score:score", "--max-drop", "1"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["-o", "pyproject.toml"],
        ["--save-plan", "pyproject.toml"],
        ["--config", "amp.toml", "-o", "amp.toml"],
        ["--config", "amp.toml", "--save-plan", "amp.toml"],
        ["--config", "amp.toml", "--data-file", "amp.toml"],
        [*METRIC, "-o", "own_score.py"],
        [*METRIC, "--save-plan", "own_score.py"],
        ["--custom-ops", "ops.so", "-o", "ops.so"],
        ["--lists", "lists.toml", "-o", "lists.toml"],
        ["--eval-data", "data", "--save-plan", "data/1.npz"],
        ["--data", "data", "-o", "hard-link.onnx"],
        ["--data-file", "model.onnx"],
    ],
    ids=" ".join,
)
def test_no_output_may_name_an_input(cli, monkeypatch, arguments):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("pyproject.toml").write_text("[project]\n")
    for name in ("amp.toml", "lists.toml", "ops.so"):
        Path(name).write_text("format = 1\n")
    Path("own_score.py").write_text("def score(run):\n    return 1.0\n")
    os.link("data/0.npz", "hard-link.onnx")
    before = snapshot()
    ran = cli("convert", "model.onnx", *arguments)
    assert (ran.code, "it is one of the inputs" in ran.err) == (2, True), ran.err
    assert snapshot() == before


@pytest.mark.parametrize("key", ["output", "save-plan", "data-file"])
@pytest.mark.parametrize("name", ["other.onnx", "other.weights", "other.npz"])
def test_one_models_output_may_not_name_anothers_input(cli, key, name):
    save_external(mlp(), "other.onnx", "other.weights")
    shutil.copy("data/0.npz", "other.npz")
    Path("amp.toml").write_text(
        f'models = [{{ model = "model.onnx", {key} = "{name}" }}, {{ model = "other.onnx", data = "other.npz" }}]'
    )
    before = snapshot()
    ran = cli("convert", "--config", "amp.toml")
    assert (ran.code, "it is one of the inputs" in ran.err) == (2, True), ran.err
    assert snapshot() == before


def test_a_result_is_not_saved_over_a_sample_even_from_another_folder(folder, monkeypatch):
    result, before = amp.convert("model.onnx", data="data"), snapshot()
    monkeypatch.chdir("data")
    for save in (result.save, result.save_plan):
        for name in ("0.npz", "../model.onnx"):
            with pytest.raises(amp.InputError, match="one of the inputs"):
                save(name)
    monkeypatch.chdir(folder)
    assert snapshot() == before


@pytest.mark.parametrize("data_file", [None, "half.onnx_data"])
def test_runs_with_one_output_leave_a_model_with_its_own_weights(folder, data_file):
    """The small biases lie in the model and the matrices in its data file, so a mixed pair would show."""
    results = []
    for seed in range(3):
        save_external(mlp(seed=seed), f"{seed}.onnx", f"{seed}.weights")
        results.append(amp.convert(f"{seed}.onnx", verify=False, data_file=data_file))
    expected, start = [weights(result.model) for result in results], threading.Barrier(len(results))

    def save(result):
        start.wait()
        result.save("out/half.onnx")

    with ThreadPoolExecutor(len(results)) as pool:
        for _ in range(ROUNDS):
            list(pool.map(save, results))
            found = weights(onnx.load("out/half.onnx"))
            assert any(all(np.array_equal(found[name], own[name]) for name in own) for own in expected)
            assert len(list(Path("out").iterdir())) == 2


@pytest.mark.parametrize("failing_step", range(4))
def test_a_fixed_name_never_pairs_a_model_with_other_weights(folder, monkeypatch, failing_step):
    """The folder is looked at before each rename, as a kill would leave it, and one of the renames fails."""
    results = [amp.convert(mlp(seed=seed), verify=False, data_file="half.data") for seed in range(2)]
    expected = [weights(result.model) for result in results]
    results[0].save("half.onnx")
    before, real, steps = snapshot(), os.replace, iter(range(99))

    def replace(*paths):
        if Path("half.onnx").exists():
            found = weights(onnx.load("half.onnx"))
            assert any(all(np.array_equal(found[name], own[name]) for name in own) for own in expected)
        if next(steps) == failing_step:
            raise KeyboardInterrupt
        real(*paths)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        results[1].save("half.onnx")
    assert snapshot() == before


def test_of_two_outputs_that_race_for_one_data_file_one_is_refused(folder):
    results = [amp.convert(mlp(seed=seed), verify=False, data_file="weights.bin") for seed in range(2)]
    start = threading.Barrier(2)

    def save(result, path):
        start.wait()
        try:
            result.save(path)
        except amp.InputError as error:
            return str(error)
        np.testing.assert_equal(weights(onnx.load(path)), weights(result.model))
        return "saved"

    with ThreadPoolExecutor(2) as pool:
        for number in range(ROUNDS):
            refused, saved = sorted(pool.map(save, results, [f"{number}/a.onnx", f"{number}/b.onnx"]))
            assert ("holds the weights of" in refused, saved) == (True, "saved")


@pytest.mark.parametrize(("other", "location"), [("in/OTHER.ONNX", "w.json"), ("other.onnx", "./in/w.json")])
@pytest.mark.parametrize(
    "arguments",
    [["-o", "in/w.json"], ["-o", "in/a.onnx", "--data-file", "w.json"], ["--report", "in/w.json"]],
    ids=" ".join,
)
def test_no_output_replaces_the_weights_of_a_model_that_is_no_input(cli, other, location, arguments):
    Path("in").mkdir()
    onnx.save(mlp(), other, format="protobuf", save_as_external_data=True, location=location)
    before = snapshot()
    ran = cli("convert", "model.onnx", "--no-verify", *arguments)
    assert (ran.code, "holds the weights of" in ran.err) == (2, True), ran.err
    assert snapshot() == before


@pytest.mark.parametrize(
    ("mine", "arguments"),
    [
        ("model.fp16.onnx", []),
        ("onnx/model_fp16.onnx", ["--layout", "hub"]),
        ("notes.txt", ["--data-file", "notes.txt"]),
        ("config.json", ["--save-plan", "config.json"]),
    ],
)
def test_a_file_that_the_user_put_there_stays(cli, mine, arguments):
    Path(mine).parent.mkdir(exist_ok=True)
    shutil.copy("model.onnx", mine)
    before = snapshot()
    ran = cli("convert", "model.onnx", "--no-verify", *arguments)
    assert (ran.code, f"{mine}: cannot write: it is not" in ran.err) == (2, True), ran.err
    assert snapshot() == before
    Path(mine).unlink()
    for _ in range(2):  # amp's own file is replaced
        assert cli("convert", "model.onnx", "--no-verify", *arguments).code == 0
