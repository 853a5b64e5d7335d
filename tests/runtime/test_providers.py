"""Finding providers by name, and plugins, which are libraries. CI has the real WebGPU plugin."""

import importlib.util

import onnxruntime
import pytest
from graphs import converted, error, mlp

import amp
from amp.runtime import providers


@pytest.fixture
def plugin():
    if not importlib.util.find_spec("onnxruntime_ep_webgpu"):
        pytest.skip("needs onnxruntime-ep-webgpu, and a Vulkan driver")
    return importlib.import_module("onnxruntime_ep_webgpu")


@pytest.mark.own_environment
@pytest.mark.parametrize("by_path", [False, True])
def test_a_plugin_gives_the_verdict_with_its_own_kernels(plugin, by_path):
    report = converted(mlp(512), provider=plugin.get_library_path() if by_path else "webgpu").report
    assert report.verdict == "passed"
    assert report.verification.provider.cpu_nodes == ()
    assert error(report) > 2 * error(converted(mlp(512)).report)  # it sums in fp16, unlike the CPU


@pytest.mark.parametrize("name", ["tensorrt-rtx", "nv_tensorrt_rtx", "NvTensorRTRTXExecutionProvider"])
def test_a_plugin_is_found_in_its_pip_package(tmp_path, monkeypatch, name):
    source = "get_ep_name = lambda: 'NvTensorRTRTXExecutionProvider'\nget_library_path = lambda: 'rtx.so'\n"
    (tmp_path / "onnxruntime_ep_for_this_test.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert providers.find_provider(name) == "NvTensorRTRTXExecutionProvider"


def test_a_library_that_is_no_plugin_is_refused_before_any_work(tmp_path):
    library, stages = tmp_path / "libnothing.so", []
    with pytest.raises(amp.InputError, match=r"libnothing\.so: no such file"):
        converted(mlp(), provider=str(library))
    library.write_text("not a library")
    with pytest.raises(amp.InputError, match=r"--provider .*libnothing\.so: Failed to load library"):
        converted(mlp(), provider=str(library), progress=lambda stage, done, total: stages.append(stage))
    assert stages == []


def test_cudas_libraries_are_loaded_from_pip_before_the_session_starts(monkeypatch):
    calls = []

    class FallsBack:
        def __init__(self, *arguments, **options):
            calls.append("session")

        def get_providers(self):
            return [providers.CPU]

    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: calls.append("preload"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", FallsBack)
    with pytest.raises(providers.NotStarted):
        providers.create_session(b"", onnxruntime.SessionOptions(), "CUDAExecutionProvider", {})
    assert calls == ["preload", "session"]
