"""An application under `amp.emulate` sees what 16 bits do."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import mlp, model, run
from onnx import TensorProto
from onnxruntime import InferenceSession, OrtValue
from ways_to_run import WAYS, X

import amp
from amp.model import save

# 300 * 300 is beyond fp16, and the CPU provider hides that by computing both nodes in fp32.
OVERFLOWING = model(
    "h = Cast<to = 10>(x) s = Mul(h, h) r = Sqrt(s) y = Cast<to = 1>(r)", "(float[1] x) => (float[1] y)"
)
LARGE = {"x": np.array([300], np.float32)}


def half(path="half.onnx", **options):
    """Writes the conversion, and returns what its twin gives for X."""
    amp.convert("model.onnx", verify=False, output=path, **options)
    return run(amp.twin(path, target=options.get("target", "onnx")), {"x": X})[0]


def result_of(source, *arguments, **keywords):
    return InferenceSession(source, *arguments, **keywords).run(None, {"x": X})[0]


@pytest.mark.parametrize("as_bytes", [False, True])
def test_an_overflow_that_the_cpu_provider_hides_shows(folder, capsys, as_bytes):
    onnx.save(OVERFLOWING, "half.onnx")
    source = Path("half.onnx").read_bytes() if as_bytes else Path("half.onnx")
    with amp.emulate():
        session = InferenceSession(source)
    assert session.run(None, LARGE)[0] == np.inf
    assert InferenceSession(source).run(None, LARGE)[0] == 300
    name = f"a model of {len(source)} bytes" if as_bytes else "half.onnx"
    assert capsys.readouterr().err == f"amp: emulated {name} in fp16, for the target onnx\n"


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_run_gets_the_twin_of_a_bf16_model(folder, way):
    expected = half(dtype="bf16")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # run_async needs a pool
    with amp.emulate():
        np.testing.assert_array_equal(WAYS[way](InferenceSession("half.onnx", options)), expected)
    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL


def test_a_session_that_another_thread_makes(folder):
    expected = half()
    with amp.emulate(), ThreadPoolExecutor(2) as pool:
        for found in pool.map(result_of, ["half.onnx"] * 2):
            np.testing.assert_array_equal(found, expected)


def test_fp32_models_run_as_they_are(folder, capsys):
    expected = result_of("model.onnx")
    with amp.emulate(target="cuda"):  # whose TF32 a twin would add
        np.testing.assert_array_equal(result_of("model.onnx"), expected)
        with pytest.raises(Exception, match="NO_SUCHFILE"):
            InferenceSession("absent.onnx")
    assert "nothing was emulated" in capsys.readouterr().err


def test_the_target_is_the_one_named_or_else_the_models_own(folder):
    own = half(target="arm")
    named = run(amp.twin("half.onnx", target="cpu"), {"x": X})[0]
    assert not np.array_equal(own, named)
    np.testing.assert_array_equal(run(amp.twin("half.onnx"), {"x": X})[0], own)
    with amp.emulate():
        np.testing.assert_array_equal(result_of("half.onnx"), own)
        with amp.emulate(target="cpu"):
            np.testing.assert_array_equal(result_of("half.onnx"), named)


def test_a_target_of_the_users_has_to_be_named(folder):
    Path("npu.toml").write_text('format = 2\nname = "npu"\n')
    expected = half(target="npu.toml")
    with pytest.raises(amp.InputError, match="pass its file to --target"), amp.emulate():
        InferenceSession("half.onnx")
    with amp.emulate(target="npu.toml"):
        np.testing.assert_array_equal(result_of("half.onnx"), expected)


@pytest.mark.parametrize(("dtype", "kind"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_16_bit_inputs_and_outputs_keep_their_types(folder, dtype, kind):
    expected, elem = half(dtype=dtype, io="low"), onnx.helper.np_dtype_to_tensor_dtype(np.dtype(kind))
    x, y = X.astype(kind), np.zeros(X.shape, kind)
    with amp.emulate():
        session = InferenceSession("half.onnx")
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, elem, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, elem, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    declared = f"tensor({TensorProto.DataType.Name(elem).lower()})"
    assert [(value.name, value.type) for value in session.get_inputs()] == [("x", declared)]
    np.testing.assert_array_equal(y.astype(np.float32), expected)


def test_sequences_defaults_and_inputs_that_are_outputs_keep_their_types():
    graph = model(
        "c = ConcatFromSequence<axis = 0>(parts) y = Mul(c, gain) back = SplitToSequence(y)",
        "(seq(float16[1]) parts, float16[1] gain) => (seq(float16[1]) back, float16[1] gain)",
        gain=np.array([3], np.float16),
    )
    parts = [np.array([value], np.float16) for value in (1, 30000)]
    with amp.emulate():
        session = InferenceSession(graph.SerializeToString())
    back, gain = session.run(None, {"parts": parts})
    assert (np.concatenate(back).tolist(), back[0].dtype, gain.dtype) == ([3, np.inf], np.float16, np.float16)
    assert session.run(["back"], {"parts": parts, "gain": np.array([2], np.float16)})[0][1] == 60000


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA is real here")
def test_a_script_that_is_written_for_cuda(folder):
    expected = half()
    with amp.emulate():
        session = InferenceSession("half.onnx", providers=[("CUDAExecutionProvider", {"device_id": 0})])
        session.set_providers(["CUDAExecutionProvider"])
        binding, x = session.io_binding(), OrtValue.ortvalue_from_numpy(X.copy(), "cuda", 0)
        binding.bind_input("x", "cuda", 0, np.float32, X.shape, x.data_ptr())
        binding.bind_output("y", "cuda")
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], expected)


def test_weights_in_a_data_file_are_never_put_into_one_protobuf(folder, monkeypatch):
    monkeypatch.setattr(save, "_PROTOBUF_LIMIT", 10_000)
    expected = half("out/half.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", "out")
    monkeypatch.setattr("amp.model.model.Model.to_proto", None)
    with amp.emulate():
        np.testing.assert_array_equal(result_of("out/half.onnx"), expected)
        np.testing.assert_array_equal(result_of(Path("out/half.onnx").read_bytes(), options), expected)


def test_random_ops_stay_random():
    noisy = model(
        "h = Cast<to = 10>(x) n = RandomNormalLike(h) y = Cast<to = 1>(n)", "(float[2,64] x) => (float[2,64] y)"
    )
    with amp.emulate():
        session = InferenceSession(noisy.SerializeToString())
    assert not np.array_equal(*(session.run(None, {"x": X})[0] for _ in range(2)))


def test_a_session_from_before_the_block_gives_a_warning(folder, capsys):
    half()
    session = InferenceSession("half.onnx")
    with amp.emulate():
        session.run(None, {"x": X})
    assert "half.onnx was not emulated: its session was made before the block" in capsys.readouterr().err


def test_it_nests_with_a_recording_and_is_undone(folder):
    def methods():
        return dict(vars(InferenceSession)), dict(vars(OrtValue)), dict(vars(onnxruntime.SessionOptions))

    expected, before = half(), methods()
    with amp.record("samples"), amp.emulate():
        np.testing.assert_array_equal(result_of("half.onnx"), expected)
    assert methods() == before
    assert Path("samples/half/0.npz").exists()


def test_the_command_runs_a_module_that_has_an_onnx_and_an_amp_of_its_own(cli):
    onnx.save(OVERFLOWING, "half.onnx")
    onnx.save(mlp(), "model.onnx")
    Path("onnx.py").write_text("WORD = 'mine'")
    shutil.copy("onnx.py", "amp.py")
    Path("app.py").write_text(
        "import sys, numpy, onnx, onnxruntime\n"
        "y = onnxruntime.InferenceSession('half.onnx').run(None, {'x': numpy.array([300], 'f')})[0]\n"
        "import amp\n"
        "print(y, onnx.WORD, amp.WORD, sys.argv[1:])\n"
        "sys.exit(7)"
    )
    ran = cli("emulate", "--target", "cuda", "-m", "app", "--target", "-m")
    assert ran == (7, "[inf] mine mine ['--target', '-m']\n", "amp: emulated half.onnx in fp16, for the target cuda\n")


def test_an_unknown_target_is_refused_before_the_script_runs(cli):
    Path("app.py").write_text("print('ran')")
    ran = cli("emulate", "--target", "cdua", "app.py")
    assert (ran.code, ran.out, "did you mean 'cuda'" in ran.err) == (2, "", True)


CHILD = """
import numpy, onnxruntime
def main():
    print(onnxruntime.InferenceSession("half.onnx").run(None, {"x": numpy.array([300], "f")})[0], flush=True)
"""
PARENT = """
import multiprocessing, os, subprocess, sys
import child
if __name__ == "__main__":
    os.environ["PYTHONPATH"] = "elsewhere"
    for way in ("spawn", "forkserver"):
        with multiprocessing.get_context(way).Pool(1) as pool:
            pool.apply(child.main)
    subprocess.run([sys.executable, "-c", "import child; child.main()"], env={})
    os.system(f"{sys.executable} -c 'import child; child.main()'")
"""


@pytest.fixture
def child(folder):
    onnx.save(OVERFLOWING, "half.onnx")
    Path("child.py").write_text(CHILD)


def test_child_processes_are_emulated_however_they_start(child, cli):
    Path("app.py").write_text(PARENT)
    assert cli("emulate", "app.py") == (0, "[inf]\n" * 4, "amp: emulated half.onnx in fp16, for the target onnx\n")


def test_a_child_that_starts_inside_the_block_is_emulated(child, capsys):
    command, before = [sys.executable, "-c", "import child; child.main()"], dict(os.environ)
    with amp.emulate(target="cuda"):
        assert subprocess.check_output(command, text=True) == "[inf]\n"
    assert (os.environ, capsys.readouterr().err) == (before, "amp: emulated half.onnx in fp16, for the target cuda\n")


@pytest.mark.parametrize("command", ["{} -I child.py", "{} -uE child.py", "PYTHONPATH=. {} child.py"])
def test_a_child_that_cannot_be_emulated_stops_the_run_even_if_the_script_goes_on(child, cli, command):
    start = f"subprocess.run({command.format(sys.executable)!r}, shell=True)"
    Path("app.py").write_text(f"import subprocess\ntry:\n    {start}\nexcept RuntimeError:\n    print('stopped')")
    ran = cli("emulate", "app.py")
    assert (ran.code, ran.out, "Python would not load amp's hooks" in ran.err) == (2, "stopped\n", True)


def test_a_model_that_amp_cannot_read_stops_the_run(child):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "half.ort"
    InferenceSession("half.onnx", options)
    with pytest.raises(amp.InputError, match=r"half\.ort cannot be emulated"), amp.emulate():
        InferenceSession("half.ort")


FIVES = np.full((4, 1), 5, np.float16)
WAYS_TO_GIVE = {
    "initializer": lambda options, value: options.add_initializer("c", value),
    "external": lambda options, value: options.add_external_initializers(["c"], [value]),
    "file": lambda options, value: options.add_external_initializers_from_files_in_memory(["w.bin"], [FIVES], [8]),
}


@pytest.fixture
def summing(folder):
    body, ones = "h = Cast<to = 10>(x) p = MatMul(h, c) y = Cast<to = 1>(p)", np.ones((4, 1), np.float16)
    graph = model(body, "(float[1,4] x) => (float[1,1] y)", c=ones)
    onnx.save(graph, "half.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)


@pytest.mark.parametrize("way", WAYS_TO_GIVE)
def test_weights_that_the_options_give_are_used(summing, way):
    value = OrtValue.ortvalue_from_numpy(FIVES)
    with amp.emulate():
        options = onnxruntime.SessionOptions()
        WAYS_TO_GIVE[way](options, value)
        session = InferenceSession("half.onnx", options)
    assert session.run(None, {"x": np.ones((1, 4), np.float32)})[0] == 20


@pytest.mark.parametrize("way", ["initializer", "external"])
def test_weights_that_were_given_before_the_block_stop_the_run(summing, way):
    options, value = onnxruntime.SessionOptions(), OrtValue.ortvalue_from_numpy(FIVES)
    WAYS_TO_GIVE[way](options, value)
    with pytest.raises(amp.InputError, match="got weights before the block"), amp.emulate():
        InferenceSession("half.onnx", options)


def test_onnxruntime_genai_stops_it_with_the_reason(cli, monkeypatch):
    Path("site/onnxruntime_genai").mkdir(parents=True)
    Path("site/onnxruntime_genai/__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", "site")
    Path("app.py").write_text("import onnxruntime_genai")
    ran = cli("emulate", "app.py")
    assert ran.code != 0
    assert "cannot emulate onnxruntime-genai" in ran.err
