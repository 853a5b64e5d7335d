"""What release 0.2.0 added to the interface. Never change what this file expects."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import mlp, samples

import amp

OPTIONS = {
    "fuse": False,
    "opset": 21,
    "judge": ["y=embeddings"],
    "max_shape": ["x=64x64"],
    "state": ["x=y"],
    "steps": 2,
    "layout": "same",
    "data_file": "weights.bin",
}


@pytest.mark.parametrize("way", ["keywords", "flags"])
def test_every_new_option_is_taken(cli, way):
    if way == "keywords":
        amp.convert("model.onnx", data="data", output="out.onnx", report="r.json", **OPTIONS)
    else:
        flags = [f"--{key.replace('_', '-')}={np.ravel(value)[0]}" for key, value in OPTIONS.items() if value]
        given = ["model.onnx", "--data", "data", "-o", "out.onnx", "--report", "r.json", "--no-fuse", "--debug"]
        assert cli("convert", *given, *flags).code == 0
    [report] = amp.load_reports("r.json")
    assert (report.verification.outputs[0].kind, report.verification.state.steps) == ("embeddings", 2)
    assert onnx.load(report.output).opset_import[0].version == 21
    assert Path("weights.bin").exists()


def test_recording_and_folders_keep_their_names(folder):
    Path("models").mkdir()
    onnx.save(mlp(), "models/a.onnx")
    with amp.record(folder="samples"):
        session = onnxruntime.InferenceSession("models/a.onnx")
        for sample in samples(mlp()):
            session.run(None, sample)
    result = amp.convert("models", data="samples", output="half", save_plan="plans")
    assert [report.verdict for report in result.reports] == [result.report.verdict] == ["passed"]
