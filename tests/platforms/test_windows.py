"""amp in a Python for Windows. `.ci/windows` gives one, under Wine."""

import os
import signal
import subprocess
from pathlib import Path

import onnx
import pytest
from graphs import low_ops, mlp

PYTHON = os.environ.get("AMP_WINDOWS_PYTHON", "").split()
pytestmark = [pytest.mark.own_environment, pytest.mark.skipif(not PYTHON, reason="needs what .ci/windows sets up")]

RUN = """
import numpy, onnxruntime, sys
print(onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": numpy.ones((2, 64), "f")})[0].shape, flush=True)
"""


@pytest.fixture
def start(folder):
    """Starts amp with a temporary folder of its own, which has to be empty afterwards."""
    Path("temporary").mkdir()
    launcher = f"import os; os.environ['TMPDIR'] = r'Z:{folder}/temporary'; import amp.__main__"
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "cp1252"}

    def started(*arguments):
        return subprocess.Popen(
            [*PYTHON, "-c", launcher, *arguments],
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
            **streams,
        )

    yield started
    assert not [*Path("temporary").iterdir(), *Path().rglob(".amp-*")]


def finished(process, code=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == code, err
    return out + err


def test_a_conversion_with_a_data_file_replaces_an_earlier_one(start):
    for seed in range(2):
        onnx.save(mlp(seed=seed), "model.onnx", save_as_external_data=True, location=f"{seed}.data")
        said = finished(start("convert", "model.onnx", "--data", "data", "-o", r"low\ü.onnx", "--report", "r.html"))
        assert said.startswith("passed")
    assert low_ops(onnx.load("low/ü.onnx"))
    assert len(list(Path("low").iterdir())) == 2


def test_a_recording_is_converted_and_its_script_emulated(start):
    Path("app.py").write_text(RUN)
    assert "kept 1 of 1 calls" in finished(start("record", "app.py", "model.onnx"))
    assert finished(start("convert", "model.onnx", "--data", "samples")).startswith("passed")
    assert "emulated model.fp16.onnx in fp16" in finished(start("emulate", "app.py", "model.fp16.onnx"))


def test_ctrl_c_ends_a_conversion_and_leaves_nothing(start):
    Path("scores.py").write_text(
        "import numpy, time\ndef slow(run):\n    run({'x': numpy.ones((2, 64))})\n    print('up', flush=True)\n"
        "    for _ in range(600): time.sleep(0.1)"
    )
    process = start("convert", "model.onnx", "--metric", "scores:slow", "--max-drop", "1")
    assert "up\n" in process.stderr
    os.killpg(process.pid, signal.SIGINT)  # Wine makes a console's Ctrl-C of it
    assert "amp: interrupted" in finished(process, 130)
    assert not Path("model.fp16.onnx").exists()
