import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import ROOT, mlp, ops

EXAMPLES = ROOT / "examples"
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def printed(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_small(capsys):
    out = printed("small.py", capsys)
    assert "without samples: failed; tensor 'wide'" in out
    assert "with samples: passed" in out
    assert "work in 16 bits: 100%" in out


def test_accuracy_from_python_and_from_the_command_line(folder, cli, capfd, monkeypatch):
    assert printed("accuracy.py", capfd).startswith("passed: accuracy 9")
    command = next(line for line in (EXAMPLES / "accuracy.py").read_text().splitlines() if "amp convert" in line)
    command = command.replace("digits.onnx", str(folder / "digits.onnx"))
    monkeypatch.chdir(EXAMPLES)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert cli(*command.split()[1:]).code == 0


def test_loss_scaling():
    found = runpy.run_path(str(EXAMPLES / "loss_scaling.py"))["main"]()
    assert (found["verdict"], found["work in 16 bits"]) == ("passed", 1)
    assert found["accuracy in fp32"] > 0.9
    assert abs(found["accuracy in scaled fp16"] - found["accuracy in fp32"]) <= 0.01
    assert found["gradients lost without scaling"] > 0.1
    assert found["gradients lost with scaling"] < 0.01
    assert (found["overflow skips the step"], found["overflow multiplies the scale by"]) == (True, 0.5)


@pytest.mark.skipif(not os.environ.get("AMP_TEST_NETWORK"), reason="fetches 90 MB; set AMP_TEST_NETWORK=1")
def test_minilm(folder, capsys):
    assert printed("minilm.py", capsys).startswith("passed")
    assert Path("minilm.fp16/onnx/model.onnx").stat().st_size < 47e6


@pytest.mark.own_environment
@pytest.mark.skipif(not os.environ.get("AMP_TEST_NETWORK"), reason="fetches 350 MB; set AMP_TEST_NETWORK=1")
def test_the_language_model(folder):
    pytest.importorskip("optimum.onnxruntime")
    command = ["bash", EXAMPLES / "language_model.sh", "distilbert/distilgpt2"]
    ran = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert any(line.startswith("passed") for line in ran.stdout.splitlines())
    assert "in fp16, the text is the same\n" in ran.stdout
    assert "emulated model.bf16/model.onnx in bf16" in ran.stderr


@pytest.mark.own_environment
@pytest.mark.skipif(not os.environ.get("AMP_TEST_NETWORK"), reason="fetches 270 MB; set AMP_TEST_NETWORK=1")
def test_the_language_model_for_cuda_with_no_word_on_padding(folder):
    pytest.importorskip("optimum.onnxruntime")
    command = ["bash", EXAMPLES / "language_model.sh", "--target", "cuda"]
    ran = subprocess.run(command, env={**ENVIRONMENT, "DTYPES": "fp16"}, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "in fp16, the text is the same\n" in ran.stdout
    assert ops(onnx.load("model.fp16/model.onnx", load_external_data=False)).count("GroupQueryAttention") == 30


@pytest.mark.parametrize(("replaced", "code"), [({}, 0), ({"w0": np.eye(64) * 1e30}, 1)])
def test_the_pipeline_is_green_on_a_good_model_and_red_on_a_broken_one(folder, replaced, code):
    onnx.save(mlp(depth=1, **replaced), "model.onnx")
    ran = subprocess.run(
        ["bash", EXAMPLES / "pipeline.sh", "model.onnx", "data", "out"], env=ENVIRONMENT, capture_output=True
    )
    assert ran.returncode == code
    assert Path("out/model.fp16.onnx").exists() == (code == 0)
    assert ("<failure" in Path("out/junit.xml").read_text()) == (code == 1)
