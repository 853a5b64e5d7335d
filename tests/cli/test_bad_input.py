"""Bad input gets one line that names the file and the cause, exit 2, and no traceback."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import mlp, model, samples
from onnx import helper

import amp


def refused(ran, *words):
    errors = [line for line in ran.err.splitlines() if line.startswith("amp: error: ")]
    assert (ran.code, ran.out, len(errors)) == (2, "", 1), ran
    assert "Traceback" not in ran.err
    for word in words:
        assert word in errors[0]
    assert not list(Path().glob("*.fp16.onnx*"))


def proto_bytes(*arguments, **keywords):
    return model(*arguments, **keywords).SerializeToString()


def nested(depth):
    body = "y0 = MatMul(x, w)"
    for k in range(depth):
        other = f"else_branch = e{k} () => (float[2,4] z{k}) {{ z{k} = Neg(x) }}"
        body = f"y{k + 1} = If(c) <then_branch = t{k} () => (float[2,4] y{k}) {{ {body} }}, {other}>"
    return model(body, f"(float[2,4] x) => (float[2,4] y{depth})", c=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (mlp().SerializeToString()[:20000], "cut short"),
        (mlp().SerializeToString()[:2], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (pickle.dumps({"weights": 1}), "PyTorch checkpoint"),
        (b"\x14\0\0\0ORTM" + bytes(40), ".ort format"),
        (b"<!DOCTYPE html><title>404</title>", "not an ONNX model"),
        (proto_bytes("a = Add(x, y) y = Relu(a)"), "cycle through"),
        (proto_bytes("y = Add(x, ghost)"), "reads 'ghost', which nothing provides"),
        (proto_bytes("z = Relu(x)"), "nothing provides the output 'y'"),
        (proto_bytes("y = Relu(x) y = Neg(x)"), "written twice"),
        (proto_bytes("y = MatMul(x, w)", opset=99), "opset 99"),
        (proto_bytes("y = MatMul(x)"), "MatMul"),
        (proto_bytes("a = MatMul(x, w) y = my.ops.Magic(a)"), "--custom-ops LIB, or convert with --no-verify"),
        (proto_bytes("a = Sub(x, x) b = Div(a, a) y = MatMul(b, w)"), "the original itself gives NaN in 'y'"),
        (nested(26).SerializeToString(), "nest deeper than 24"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model(cli, content, cause):
    Path("bad.onnx").write_bytes(content)
    refused(cli("convert", "bad.onnx"), "bad.onnx", cause)


def test_a_checkpoint_a_folder_and_a_missing_file(cli):
    with zipfile.ZipFile("net.pt", "w") as archive:
        archive.writestr("data.pkl", "")
    refused(cli("convert", "net.pt"), "net.pt", "export it to ONNX")
    refused(cli("inspect", "data"), "data", "no .onnx model")
    refused(cli("verify", "model.onnx", "gone.onnx"), "gone.onnx", "No such file")


def test_an_opset_that_onnx_knows_but_onnxruntime_does_not_run(cli):
    newest = onnx.defs.onnx_opset_version()
    onnx.save(model("y = MatMul(x, w)", opset=newest), "new.onnx")
    ran = cli("convert", "new.onnx")
    if ran.code:  # for a while after each of its releases, onnxruntime runs onnx's newest opset
        refused(ran, "new.onnx", f"opset {newest}", "--no-verify")
    assert cli("convert", "new.onnx", "--no-verify").code == 0


def test_a_custom_op_converts_without_verifying_and_stays_fp32(cli):
    onnx.save(model("a = MatMul(x, w) b = my.ops.Magic(a) y = MatMul(b, w)"), "custom.onnx")
    refused(cli("convert", "custom.onnx", "--custom-ops", "none.so"), "none.so")
    report = amp.convert("custom.onnx", verify=False).report
    assert (report.census.work_share, report.fp32_nodes[0].reason) == (1, "no schema is known for my.ops.Magic")


def test_nesting_up_to_the_limit_converts_and_verifies():
    graph = nested(24)
    assert amp.convert(graph, data=samples(graph)).report.census.work_share == 1


def test_an_unsorted_graph_converts():
    graph = model("y = MatMul(b, w) b = Relu(a) a = MatMul(x, w)")
    result = amp.convert(graph, data=samples(graph))
    onnx.checker.check_model(result.model, full_check=True)
    assert result.report.verdict == "passed"


def test_a_tensor_with_too_few_bytes(cli):
    graph = mlp()
    graph.graph.initializer[0].raw_data = bytes(100)
    onnx.save(graph, "bad.onnx")
    refused(cli("convert", "bad.onnx"), "bad.onnx", "'w0' holds 100 bytes")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("s.npz", b"", "empty"),
        ("s.npz", b"PK\x03\x04 broken", "cannot be read"),
        ("s.npy", b"\x93NUMPY\x01\x00", "cannot be read"),
        ("s.json", b"[]", "no samples"),
        ("s.json", b"[1", "Expecting"),
        ("s.json", b'[{"x": {"array": "???"}}]', "cannot be read"),
        ("s.csv", b"1,2", "not a kind of sample"),
    ],
)
def test_bad_samples(cli, name, content, cause):
    Path(name).write_bytes(content)
    refused(cli("convert", "model.onnx", "--data", name), name, cause)


def test_no_samples_and_samples_with_nan(cli):
    Path("none").mkdir()
    refused(cli("convert", "model.onnx", "--data", "none"), "none", "no samples")
    onnx.save(model("y = MatMul(x, w)"), "plain.onnx")
    np.save("nan.npy", np.full((2, 4), np.nan))
    refused(cli("convert", "plain.onnx", "--data", "nan.npy"), "nan.npy", "NaN")


@pytest.mark.parametrize("output", ["model.onnx/inside.onnx", "data"])
def test_an_unwritable_output(cli, output):
    ran = cli("convert", "model.onnx", "-o", output)
    refused(ran, output, "cannot write")
    assert "calibrating" not in ran.err


def test_paths_with_spaces_and_accents(cli):
    Path("mes modèles").mkdir()
    onnx.save(mlp(), "mes modèles/réseau n°1.onnx", save_as_external_data=True, location="poids é.bin")
    assert cli("convert", "mes modèles/réseau n°1.onnx", "--data", "data").code == 0
    assert cli("verify", "mes modèles/réseau n°1.onnx", "mes modèles/réseau n°1.fp16.onnx", "--data", "data").code == 0


def test_the_api_refuses_what_is_no_model():
    with pytest.raises(amp.InputError, match="not bytes"):
        amp.convert(b"model")
    with pytest.raises(amp.InputError, match="not a complete ONNX model"):
        amp.convert(helper.make_model(onnx.GraphProto()))
