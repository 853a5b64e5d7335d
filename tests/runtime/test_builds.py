"""amp under any build of onnxruntime. CI runs this file under the CUDA build too, with no GPU present."""

import json
import os
import re
import runpy
from importlib import metadata

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import ROOT, converted, low_ops, model

from amp.graph.schemas import makes_fp16_on_cpu, runs_on_cpu, signature

TABLE = ROOT / "amp" / "graph" / "runtime_ops.json"
HAS_CUDA_BUILD = "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def test_the_package_uses_no_private_part_of_onnxruntime():
    private = re.compile(r"onnxruntime\.(capi|_)|_pybind_state")
    assert [path.name for path in (ROOT / "amp").rglob("*.py") if private.search(path.read_text())] == []


def test_the_table_is_what_its_generator_gives():
    made_with = json.loads(TABLE.read_text())["onnxruntime"]
    plain = [package.version for package in metadata.distributions(name="onnxruntime")]
    if plain != [made_with] or os.uname().machine != "x86_64":
        pytest.skip(f"the table is that of onnxruntime {made_with} on x86-64")
    fresh = json.loads(runpy.run_path(str(ROOT / "lists" / "runtime_ops.py"))["table_text"]())
    shipped = json.loads(TABLE.read_text())
    assert fresh["cpu_kernels"] == shipped["cpu_kernels"]
    # Which ops need a signature from the table depends on the installed onnx too.
    assert fresh["signatures"].items() <= shipped["signatures"].items()


def test_the_table_answers_for_ops_that_onnx_lacks():
    assert "tensor(float16)" in signature("com.microsoft", "BiasGelu", 1).inputs[0].types
    assert signature("", "LayerNormalization", 11).since == 1
    assert signature("com.microsoft", "NoSuchOp", 1) is None
    assert runs_on_cpu("Conv", 22) and not runs_on_cpu("NoSuchOp", 22)
    assert not makes_fp16_on_cpu("HannWindow", signature("", "HannWindow", 17))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_convolution_converts(dtype):
    """In bf16 its opset must be raised, which asks what onnxruntime has kernels for."""
    io = "(float[1,2,8,8] x) => (float[1,2,4,4] y)"
    body = "c = Conv(x, k) r = Relu(c) y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)"
    result = converted(model(body, io, opset=13, k=np.float32([1, -2, 3, 1]).reshape(2, 2, 1, 1)), dtype=dtype)
    assert result.report.verdict == "passed"
    assert "Conv" in low_ops(result.model)


@pytest.mark.own_environment
@pytest.mark.skipif(
    not HAS_CUDA_BUILD or os.environ.get("CUDA_VISIBLE_DEVICES") != "", reason="needs the CUDA build and no GPU"
)
def test_cuda_without_a_gpu_is_refused_and_not_replaced_by_the_cpu(cli):
    ran = cli("convert", "model.onnx", "--data", "data", "--provider", "cuda", "-o", "out.onnx")
    assert ran.code == 2
    assert "CUDAExecutionProvider" in ran.err
    with pytest.raises(FileNotFoundError):
        onnx.load("out.onnx")
