"""Damaged files, and small files that stand for huge things, exit 2 under a cap on memory and time."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import model
from numpy.lib import format as npy
from onnx import TensorProto, helper, numpy_helper

import amp

X = np.ones((2, 64), np.float32)

# The cap is on what is added after the imports, whose size depends on the machine.
CAPPED = """
import contextlib, io, json, resource, sys
import amp.cli.commands
from amp.cli import main
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (600 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
results = []
for arguments in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        results.append((main(["convert", *arguments]), said.getvalue()))
print(json.dumps(results))
"""


def header(shape, dtype="<f4"):
    buffer = io.BytesIO()
    npy.write_array_header_1_0(buffer, {"descr": dtype, "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def with_patched_directory(path, offset, content):
    """An .npz of X, with a field of its entry in the central directory replaced."""
    np.savez_compressed(path, x=X)
    packed = bytearray(Path(path).read_bytes())
    start = packed.rindex(b"PK\x01\x02") + offset
    packed[start : start + len(content)] = content
    Path(path).write_bytes(packed)


def bad_samples():
    """Each file, with the cause that its error has to name."""
    with_patched_directory("encrypted.npz", 8, b"\x01")
    with_patched_directory("deflate64.npz", 10, b"\x09")
    with_patched_directory("bomb.npz", 24, (3 << 30).to_bytes(4, "little"))
    with zipfile.ZipFile("lying.npz", "w") as archive:
        archive.writestr("x.npy", header((1 << 32, 64)))
    Path("huge.npy").write_bytes(header((40_000_000_000, 64)) + bytes(512))
    Path("weightless.npy").write_bytes(header((1 << 40, 64), "<U0"))
    Path("header.npy").write_bytes(header((2, 64)).replace(b"(2", b"((") + X.tobytes())
    np.savez("bf16.npz", x=X.astype(ml_dtypes.bfloat16))
    Path("deep.json").write_text("[" * 100_000)
    Path("set").mkdir()
    Path("set/input_0.pb").write_bytes(TensorProto(data_type=1, dims=[1 << 40, 64]).SerializeToString())
    return {
        "encrypted.npz": "it is encrypted",
        "deflate64.npz": "a method other than deflate",
        "bomb.npz": "unpacks to 3.0 GiB, and the limit",
        "lying.npz": "needs 1099511627776 bytes",
        "huge.npy": "and there are 512",
        "weightless.npy": "and there are 0",
        "header.npy": "header is damaged",
        "bf16.npz": "as numpy saves bfloat16, and the input is float32",
        "deep.json": "nest too deeply",
        "set": "cannot be read as a sample",
    }


def with_doubling_functions(depth, innermost):
    graph = model(f"y = my.ops.f{depth}(x)")
    for level in range(depth + 1):
        calls = [helper.make_node(f"f{level - 1}", [a], [b], domain="my.ops") for a, b in ("xh", "hy")]
        body = calls if level else innermost
        graph.functions.append(helper.make_function("my.ops", f"f{level}", ["x"], ["y"], body, graph.opset_import))
    return graph


def bad_models():
    relu = helper.make_node("Relu", ["x"], ["y"])
    constant = helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(np.ones(1 << 16, np.float32)))
    onnx.save(with_doubling_functions(40, [relu]), "functions.onnx")
    onnx.save(with_doubling_functions(16, [constant, relu]), "constants.onnx")
    onnx.save(with_doubling_functions(1, [helper.make_node("f1", ["x"], ["y"], domain="my.ops")]), "recursive.onnx")

    sparse = model("y = MatMul(x, s)", "(float[2,4] x) => (float[2,N] y)")
    values, indices = numpy_helper.from_array(np.float32([1]), "s"), numpy_helper.from_array(np.int64([0]))
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4, 1 << 36]))
    onnx.save(sparse, "sparse.onnx")

    shared = model("y = Relu(x)")
    Path("shared.data").write_bytes(bytes(1 << 22))
    for index in range(2000):
        tensor = shared.graph.initializer.add(name=f"t{index}", data_type=1, dims=[1 << 20], data_location=1)
        tensor.external_data.add(key="location", value="shared.data")
    onnx.save(shared, "shared.onnx")

    onnx.save(model("y = MatMul(x, w)", "(float[99999999999,4] x) => (float[99999999999,4] y)"), "input.onnx")
    strings = "(float[2,4] x, string[200000000] t) => (float[2,4] y, string[N] z)"
    onnx.save(model("y = MatMul(x, w) z = Identity(t)", strings), "strings.onnx")
    listed = model("y = Cast<to = 1>(t)")
    listed.graph.initializer.add(name="t", data_type=TensorProto.INT64, dims=[1 << 20, 1 << 20], int64_data=[1])
    onnx.save(listed, "listed.onnx")
    return {
        "strings.onnx": "not enough memory",
        "listed.onnx": "'t' holds 1 values",
        "functions.onnx": "the limit of 1,000,000 nodes",
        "constants.onnx": "repeat the same bytes",
        "recursive.onnx": "calls itself",
        "sparse.onnx": "sparse tensors stand for",
        "shared.onnx": "repeat the same bytes",
        "input.onnx": "made-up inputs would hold",
    }


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is set through /proc")
def test_each_is_refused_with_its_name_and_the_cause(folder):
    samples, models = bad_samples(), bad_models()
    commands = [*(["model.onnx", "--data", name] for name in samples), *([name] for name in models)]
    ran = subprocess.run([sys.executable, "-c", CAPPED, json.dumps(commands)], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    for (name, cause), (code, said) in zip((samples | models).items(), json.loads(ran.stdout), strict=True):
        assert (code, name in said, cause in said) == (2, True, True), (name, said)


def test_functions_within_the_limit_convert():
    graph = with_doubling_functions(5, [helper.make_node("Relu", ["x"], ["y"])])
    assert amp.convert(graph, data={"x": X[:, :4]}).report.verdict == "passed"


def test_bfloat16_samples_are_read_where_the_input_is_bfloat16(folder):
    graph = model("f = Cast<to = 1>(x) y = MatMul(f, w)", "(bfloat16[2,4] x) => (float[2,4] y)")
    x = np.linspace(-3, 3, 8).reshape(2, 4).astype(ml_dtypes.bfloat16)
    np.savez("bf16.npz", x=x)
    from_file, from_memory = (amp.convert(graph, data=data).report for data in ("bf16.npz", {"x": x}))
    assert from_file.verdict == "passed"
    assert from_file.verification.outputs == from_memory.verification.outputs


@pytest.mark.parametrize(
    ("text", "cause"),
    [("strict =\xa0true", r"line 1, column 9): 'strict =\xa0true'"), ('data = ""', "'' is not a path")],
)
def test_a_slip_in_the_configuration_is_shown(cli, text, cause):
    Path("amp.toml").write_text(text, encoding="utf-8")
    ran = cli("convert", "model.onnx", "--config", "amp.toml")
    assert (ran.code, cause in ran.err) == (2, True), ran.err
