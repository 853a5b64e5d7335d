"""OpenVINO's real CPU kernels. CI has them, though its processor may only emulate bf16."""

import importlib.util
import os
import subprocess
import sys

import onnx
import pytest
from graphs import converted, error, mlp, samples
from sums_in_text import self_attention

import amp
from amp.pipeline.stages import builds
from amp.runtime import providers

ON_OPENVINO = {"target": "openvino", "provider": "openvino", "dtype": "bf16"}


@pytest.fixture
def openvino():
    if not importlib.util.find_spec("openvino"):
        assert not os.environ.get("AMP_REQUIRE_RUNTIMES"), "OpenVINO is required here"
        pytest.skip("needs the extra 'openvino'")


def test_the_real_bf16_file_gives_the_verdict_and_the_twin_agrees(openvino):
    graph = self_attention(tokens=64)
    result = converted(graph, **ON_OPENVINO)
    report, timed = result.report, result.report.verification.provider
    assert (timed.name, report.engine.ran) == ("OpenVINO", True)
    assert min(timed.original_ms, timed.converted_ms) > 0
    if not report.engine.is_native:
        pytest.skip("this processor has no bf16")
    assert (report.verdict, report.engine.fused_attentions, report.engine.fp32_products) == ("passed", 1, 0)
    assert 0.5 < error(report) / error(amp.verify(graph, result.model, data=samples(graph))) < 2


def test_an_fp32_file_with_external_weights_runs_in_fp32(openvino, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(mlp(), path, save_as_external_data=True, location="model.data")
    report = amp.verify(path, path, data=samples(mlp()), provider="openvino")
    assert error(report) < 1e-5
    assert report.engine.fp32_products == 3


def test_a_processor_without_bf16_is_named_and_proves_nothing(openvino, monkeypatch):
    in_fp32 = builds.Engine("OpenVINO", "an older processor", 8, 0, products=3, fp32_products=3, is_native=False)
    monkeypatch.setattr(builds.Build, "__call__", lambda self, view: in_fp32)
    report = converted(mlp(), **ON_OPENVINO).report
    assert any("only emulates bf16" in note for note in report.notes)
    assert report.verdict == "inconclusive"
    compiled_only = converted(mlp(), target="openvino", dtype="bf16").report
    assert (compiled_only.verdict, bool(compiled_only.no_gain)) == ("passed", False)  # it may ship on another processor


def test_its_telemetry_is_never_imported(openvino, tmp_path):
    """A stand-in for the telemetry package records that it was imported, and sends nothing."""
    (tmp_path / "openvino_telemetry.py").write_text("print('imported'); raise ImportError")
    first = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); "

    def printed(program):
        return subprocess.run([sys.executable, "-c", first + program], capture_output=True, check=True).stdout

    assert b"imported" in printed("import openvino")
    assert printed("from amp.runtime.on_openvino import import_openvino; import_openvino().Core()") == b""


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setattr(providers, "find_spec", lambda name: None)
    with pytest.raises(amp.InputError, match="extra 'openvino'"):
        converted(mlp(), **ON_OPENVINO)
