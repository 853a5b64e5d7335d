"""The arm target against onnxruntime's real fp16 kernels. `.ci/arm` gives a Python for ARM64, under QEMU."""

import os
import subprocess

import numpy as np
import onnx
import pytest
from graphs import converted, mlp, model, run, samples

import amp

PYTHON = os.environ.get("AMP_ARM_PYTHON", "").split()
pytestmark = [pytest.mark.own_environment, pytest.mark.skipif(not PYTHON, reason="needs what .ci/arm sets up")]

RUN_ALL = """
import pathlib, numpy, onnxruntime
for path in pathlib.Path().glob("*.onnx"):
    numpy.save(f"{path.stem}.npy", onnxruntime.InferenceSession(path).run(None, numpy.load(f"{path.stem}.npz"))[0])
"""
RANDOM = np.random.default_rng(0)
GRAPHS = {
    "matmuls": mlp(512),
    "convolutions": model(
        "a = Conv(x, k1) b = Relu(a) y = Conv(b, k2)",
        "(float[1,32,12,12] x) => (float[1,32,8,8] y)",
        **{name: RANDOM.standard_normal((32, 32, 3, 3)) / 12 for name in ("k1", "k2")},
    ),
    "attention": model(
        "s = MatMul(x, keys) p = Softmax(s) y = MatMul(p, values)",
        "(float[32,64] x) => (float[32,64] y)",
        keys=RANDOM.standard_normal((64, 1500)) / 4,
        values=RANDOM.standard_normal((1500, 64)) + RANDOM.standard_normal(64),
    ),
}


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """For each graph: of its twins, by their targets, and of the real kernels, by QEMU's names for processors."""
    folder, results, expected = tmp_path_factory.mktemp("arm"), {}, {}
    for name, graph in GRAPHS.items():
        half, [sample] = converted(graph, target="arm", tolerance=1).model, samples(graph, 1)
        onnx.save(half, folder / f"{name}.onnx")
        np.savez(folder / f"{name}.npz", **sample)
        expected[name] = run(graph, sample)[0]
        results[name] = {target: run(amp.twin(half, target=target), sample)[0] for target in ("arm", "onnx")}
    for processor in ("neoverse-n1", "max"):
        subprocess.run([*PYTHON, "-c", RUN_ALL], cwd=folder, env=os.environ | {"QEMU_CPU": processor}, check=True)
        for name in GRAPHS:
            results[name][processor] = np.load(folder / f"{name}.npy")
    norm = np.linalg.norm
    return {
        name: {way: norm(y - expected[name]) / norm(expected[name]) for way, y in results[name].items()}
        for name in GRAPHS
    }


@pytest.mark.parametrize("name", GRAPHS)
def test_the_twin_predicts_kernels_that_accumulate_in_fp16_within_a_factor_of_two(errors, name):
    assert 0.5 < errors[name]["arm"] / errors[name]["neoverse-n1"] < 2, errors[name]
    assert errors[name]["neoverse-n1"] > 2 * errors[name]["onnx"], errors[name]


@pytest.mark.parametrize("name", GRAPHS)
def test_the_twin_errs_on_the_safe_side_for_a_newer_processor(errors, name):
    """There matmuls accumulate in fp32, and convolutions still in fp16."""
    like = "arm" if name == "convolutions" else "onnx"
    assert errors[name]["max"] < errors[name]["arm"], errors[name]
    assert errors[name]["max"] / errors[name][like] < 2, errors[name]
