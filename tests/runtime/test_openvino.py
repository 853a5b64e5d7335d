"""OpenVINO's real CPU kernels. CI has them, though its processor may only emulate bf16."""

import importlib.util
import subprocess
import sys

import numpy as np
import onnx
import pytest
from graphs import case, converted, error, mlp, model, samples
from quantised_graphs import tied, token_samples
from sums_in_text import self_attention

import amp
from amp.pipeline.stages import builds
from amp.runtime.backends.base import Description, Engine
from amp.runtime.backends.openvino import OpenVino

ON_OPENVINO = {"target": "openvino", "provider": "openvino", "dtype": "bf16"}
HINT = "INFERENCE_PRECISION_HINT=f32"


@pytest.fixture
def openvino():
    if not importlib.util.find_spec("openvino"):
        pytest.skip("needs the extra 'openvino'")


def positions():
    """Positions beyond 256 have too few digits in bf16, so amp keeps their sines in fp32."""
    body = """
        h = MatMul(x, a)  sizes = Shape(x)  rows = Gather(sizes, zero)  places = Range(zero, rows, one)
        real = Cast<to = 1>(places)  column = Unsqueeze(real, last)  angles = Mul(column, rates)
        waves = Sin(angles)  mixed = Mul(h, waves)  y = MatMul(mixed, b)
    """
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64)) / 8
    weights = {"a": a, "b": b, "zero": 0, "one": 1, "last": [1], "rates": 1e4 ** (-np.arange(64) / 64)}
    return model(body, "(float[N,64] x) => (float[N,64] y)", **weights)


def test_the_real_bf16_file_gives_the_verdict_and_the_twin_agrees(openvino):
    graph = self_attention(tokens=64)
    result = converted(graph, **ON_OPENVINO)
    report, timed = result.report, result.report.verification.provider
    assert (report.verdict, timed.name, report.engine.ran) == ("passed", "OpenVINO", True)
    assert min(timed.original_ms, timed.converted_ms) > 0
    assert 0.5 < error(report) / error(amp.verify(graph, result.model, data=samples(graph))) < 2
    if report.engine.is_native:
        assert (report.engine.fused_attentions, report.engine.fp32_products) == (1, 0)
        assert report.verification.arithmetic == "OpenVINO's own kernels"
    else:
        assert any("only emulates bf16" in note for note in report.notes)
        assert "OpenVINO hides the rounding" in report.verification.arithmetic


def test_fp32_nodes_stay_fp32_only_with_the_hint_that_the_result_states(openvino):
    graph, data = positions(), [{"x": np.random.default_rng(k).standard_normal((600, 64), np.float32)} for k in (0, 1)]
    result = converted(graph, data=data, **ON_OPENVINO)
    assert result.report.verdict == "passed"
    assert result.report.engine.device.endswith(HINT)
    narrowing = {"provider": "openvino", "provider_option": {"INFERENCE_PRECISION_HINT": "bf16"}}
    report = amp.verify(graph, result.model, data=data, **narrowing)
    if report.engine.fp32_products == report.engine.products:  # a processor with only AVX2
        assert report.verdict == "inconclusive"
    else:
        assert report.verdict == "failed"
        assert any("narrows the fp32 nodes" in line for line in report.advice)


@pytest.mark.parametrize("options", [{"target": "openvino"}, {"provider": "openvino"}])
def test_the_verdict_on_any_tools_model_states_the_hint(openvino, options):
    narrowed = converted(mlp(), dtype="bf16")
    assert not narrowed.report.assumes
    assert HINT in "".join(amp.verify(mlp(), narrowed.model, data=samples(mlp()), **options).assumes)


@pytest.mark.parametrize("verify", [True, False])
def test_the_file_states_the_hint(verify):
    result = converted(mlp(), target="openvino", dtype="bf16", verify=verify)
    assert [HINT in line for line in result.report.assumes] == [True]
    assert amp.inspect(result.model).assumes == result.report.assumes


def test_an_fp32_file_with_external_weights_runs_in_fp32(openvino, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(mlp(), path, save_as_external_data=True, location="model.data")
    report = amp.verify(path, path, data=samples(mlp()), provider="openvino")
    assert error(report) < 1e-5
    assert report.engine.fp32_products == 3


def test_where_openvino_computes_in_fp32_the_twin_must_pass_too(openvino):
    """It does so for fp16 on every processor, as it does for bf16 on an older one."""
    graph = case("matmul_overflows")
    options = {"data": samples(graph), "provider": "openvino"}
    report = amp.verify(graph, converted(graph, verify=False).model, **options)
    assert (report.verdict, report.verification.provider.name) == ("failed", "OpenVINO")
    assert converted(graph, **options).report.verdict == "passed"


def test_a_processor_without_bf16_is_named_and_denies_no_gain(openvino, monkeypatch):
    """The model may ship on another processor."""
    in_fp32 = Engine("OpenVINO", "an older processor", 8, 0, products=3, fp32_products=3, is_native=False)
    monkeypatch.setattr(builds.Build, "__call__", lambda self, view: Description(in_fp32))
    report = converted(mlp(), target="openvino", dtype="bf16").report
    assert any("only emulates bf16" in note for note in report.notes)
    assert (report.verdict, bool(report.no_gain)) == ("passed", False)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_weights_run_there_with_the_twins_error(openvino, bits):
    options = {"data": token_samples(), "target": "openvino", "tolerance": 1}
    low = amp.convert(tied(), bits=bits, **options).model
    twin, real = amp.verify(tied(), low, **options), amp.verify(tied(), low, provider="openvino", **options)
    assert (real.verdict, real.engine.ran) == ("passed", True)
    assert error(real) == pytest.approx(error(twin), rel=0.3)


def test_its_telemetry_is_never_imported(openvino, tmp_path):
    """A stand-in for the telemetry package records that it was imported, and sends nothing."""
    (tmp_path / "openvino_telemetry.py").write_text("print('imported'); raise ImportError")
    first = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); "

    def printed(program):
        return subprocess.run([sys.executable, "-c", first + program], capture_output=True, check=True).stdout

    assert b"imported" in printed("import openvino")
    assert printed("from amp.runtime.backends.openvino import import_openvino; import_openvino().Core()") == b""


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setattr(OpenVino, "is_installed", lambda: False)
    with pytest.raises(amp.InputError, match="extra 'openvino'"):
        converted(mlp(), **ON_OPENVINO)
