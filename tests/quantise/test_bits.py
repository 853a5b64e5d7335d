import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import model, ops
from quantised_graphs import WIDTH, bits_of, correlated, matrix, off_by, run_file, tied, token_samples, two_paths

import amp
from amp.pipeline.stages import quantising

UNSEEN = correlated(1, seed=7)[0]
IO = f"(float[N,{WIDTH}] x) => (float[N,{WIDTH}] y)"
TARGETS = ["cpu", "arm", "cuda", "webgpu", "onnx", "openvino", "tensorrt"]


def quantised(graph, bits, data=None, **options):
    return amp.convert(graph, bits=bits, data=data or correlated(), **{"target": "cpu", **options})


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("target", TARGETS)
def test_each_target_gets_a_small_file_that_is_right_on_new_inputs(target, bits):
    result = quantised(two_paths(), bits, target=target)
    assert (result.report.verdict, result.report.verification.data) == ("passed", "held out")
    assert bits_of(result) == {"strong": bits, "faint": bits}
    assert result.report.census.size / result.report.original_size < {8: 0.3, 4: 0.19}[bits]
    assert off_by(two_paths(), result.model, UNSEEN) < {8: 0.01, 4: 0.08}[bits]
    assert result.report.census.work_share == (target != "cpu")
    if target in ("onnx", "openvino", "tensorrt"):
        assert not any(node.domain for node in result.model.graph.node)


@pytest.mark.parametrize("level", [0, 1, 2, 99])
def test_the_file_is_right_at_every_level_of_optimisation(level):
    result = quantised(two_paths(), 4)
    assert "MatMulNBits" in ops(result.model)
    assert off_by(two_paths(), result.model, UNSEEN, level=onnxruntime.GraphOptimizationLevel(level)) < 0.08


def test_bits_go_to_the_weight_that_needs_them():
    result = quantised(two_paths(), 4, tolerance=0.015)
    assert (result.report.verdict, bits_of(result)) == ("passed", {"strong": 8, "faint": 4})


def test_a_size_is_filled_with_the_least_error():
    result = quantised(two_paths(), 4, max_size=0.24)
    assert bits_of(result) == {"strong": 8, "faint": 4}
    assert result.report.census.size <= 0.24 * result.report.original_size


def test_where_size_and_tolerance_conflict_it_names_the_size_that_is_needed():
    with pytest.raises(amp.VerificationError, match="the tolerance needs a size of") as caught:
        quantised(two_paths(), 4, max_size=0.19, tolerance=0.015)
    needed = float(re.search(r"needs a size of ([\d.]+)", str(caught.value))[1])
    assert needed < 0.25
    assert quantised(two_paths(), 4, max_size=needed, tolerance=0.015).report.verdict == "passed"


def test_a_size_that_no_choice_reaches_is_said_so():
    with pytest.raises(amp.VerificationError, match=r"with --bits 8, the smallest model has a size of 0\.2"):
        quantised(two_paths(), 8, max_size=0.2)


def test_the_verdict_comes_from_samples_that_the_rounding_never_saw(monkeypatch):
    seen, measure, data = [], quantising.measure, correlated()

    def watched(view, weights, samples, harness):
        seen.extend(samples.labels)
        return measure(view, weights, samples, harness)

    monkeypatch.setattr(quantising, "measure", watched)
    result = quantised(two_paths(), 4, data)
    assert (len(seen), result.report.verification.samples) == (6, 2)
    errors = [off_by(two_paths(), result.model, sample) for sample in data]
    worst = int(np.argmin(np.abs(np.array(errors) - result.report.verification.outputs[0].error)))
    assert errors[worst] == pytest.approx(result.report.verification.outputs[0].error, rel=1e-3)
    assert f"sample {worst}" not in seen


def test_the_order_of_the_samples_changes_no_byte():
    assert quantised(two_paths(), 4).model == quantised(two_paths(), 4, correlated()[::-1]).model


def test_without_samples_it_rounds_plainly_and_is_inconclusive():
    plain = amp.convert(two_paths(), bits=4, target="cpu")
    assert plain.report.verdict == "inconclusive"
    assert any("without samples" in note for note in plain.report.notes)
    assert off_by(two_paths(), quantised(two_paths(), 4).model, UNSEEN) < 0.7 * off_by(two_paths(), plain.model, UNSEEN)


def test_without_verifying_it_still_rounds_with_the_samples():
    result = quantised(two_paths(), 4, verify=False)
    assert (result.report.verdict, result.model) == ("unverified", quantised(two_paths(), 4).model)


def test_too_few_samples_are_said_to_be():
    report = quantised(two_paths(), 8, correlated(1, rows=5)).report
    assert report.verdict == "inconclusive"
    assert any("the rounding has seen" in caveat for caveat in report.verification.doubts)
    assert any("too few" in note and "only 5 vectors" in note for note in report.notes)


@pytest.mark.parametrize("stored_twice", [False, True])
@pytest.mark.parametrize(("target", "bits"), [("cpu", 4), ("cpu", 8), ("cuda", 4), ("openvino", 4), ("onnx", 4)])
def test_a_tied_table_is_stored_once(stored_twice, target, bits):
    result = quantised(tied(stored_twice), bits, token_samples(), target=target, tolerance=1)
    large = [tensor for tensor in result.model.graph.initializer if np.prod(tensor.dims) >= 300 * WIDTH // 2]
    assert [tensor.name for tensor in large] == [f"table_q{8 if target == 'onnx' else bits}"]
    assert off_by(tied(), result.model, token_samples(11)[-1]) < {8: 0.02, 4: 0.2}[bits]
    assert "kl" in [figure.rule for figure in result.report.verification.outputs[0].figures]


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("Gemm(x, w, b)", (WIDTH, WIDTH)),
        ("Gemm<transB = 1>(x, w, b)", (WIDTH, WIDTH)),
        ("Gemm<alpha = 2.0, beta = 0.5>(x, w, b)", (WIDTH, WIDTH)),
        ('Einsum<equation = "nk,mk->nm">(x, w)', (WIDTH, WIDTH)),
    ],
)
@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_each_kind_of_matmul_keeps_its_meaning(node, shape, target):
    graph = model(f"y = {node}", IO, w=matrix(*shape, 0), b=np.arange(WIDTH) / WIDTH)
    result = quantised(graph, 4, target=target)
    assert list(bits_of(result)) == ["w"]
    assert off_by(graph, result.model, UNSEEN) < 0.08


@pytest.mark.parametrize(("target", "bits"), [("cpu", 4), ("cpu", 8), ("webgpu", 4), ("tensorrt", 8)])
def test_the_rows_of_a_table_that_are_used_most_stay_exact(target, bits):
    table = matrix(WIDTH, 1024, 0).T
    graph = model(
        "e = Gather(table, ids) y = MatMul(e, w)",
        "(int64[B,T] ids) => (float[B,T,2] y)",
        table=table,
        w=matrix(WIDTH, 2, 1),
    )
    data = [{"ids": np.where(sample["ids"] % 2, sample["ids"], 777)} for sample in token_samples()]
    result = quantised(graph, bits, data, target=target, tolerance=1)
    assert bits_of(result) == {"table": bits}
    common, rare = (off_by(graph, result.model, {"ids": np.array([ids])}) for ids in ([777, -247], range(400, 500)))
    assert common < 0.002 < rare < {8: 0.01, 4: 0.12}[bits]


def test_a_small_table_keeps_16_bits():
    weights = {"words": matrix(WIDTH, 4000, 0).T, "places": matrix(WIDTH, 40, 1).T}
    body = "e = Gather(words, ids) i = Mod(ids, count) p = Gather(places, i) y = Add(e, p)"
    graph = model(body, f"(int64[B,T] ids) => (float[B,T,{WIDTH}] y)", count=40, **weights)
    assert bits_of(quantised(graph, 8, token_samples())) == {"words": 8}


def test_rows_that_fill_no_block():
    graph = model("y = MatMul(x, w)", "(float[N,75] x) => (float[N,77] y)", w=matrix(75, 77, 0))
    data = [{"x": sample["x"][:, :75]} for sample in correlated()]
    assert bits_of(result := quantised(graph, 4, data)) == {"w": 4}
    assert off_by(graph, result.model, {"x": UNSEEN["x"][:, :75]}) < 0.08
    assert bits_of(quantised(graph, 4, data, target="onnx")) == {"w": 8}


@pytest.mark.parametrize("attributes", ["pads = [1, 1, 1, 1]", "strides = [2, 2], dilations = [2, 1]", "group = 2"])
def test_a_convolution_is_rounded_with_its_windows(attributes):
    channels = 16 if "group" in attributes else 32
    weight = matrix(channels * 9, 32, 0).T.reshape(32, channels, 3, 3)
    graph = model(f"y = Conv<{attributes}>(x, w)", "(float[1,32,12,12] x) => (float[1,32,H,W] y)", w=weight)
    random = np.random.default_rng(0)
    colours = np.einsum("nkhw,kc->nchw", random.standard_normal((11, 3, 12, 12)), matrix(3, 32, 1))[:, None]
    smooth = colours + 0.1 * random.standard_normal(colours.shape)
    *data, unseen = [{"x": np.float32(picture)} for picture in smooth]
    result, plain = quantised(graph, 8, data), amp.convert(graph, bits=8, target="cpu", verify=False)
    assert (result.report.verdict, bits_of(result)) == ("passed", {"w": 8})
    gain = off_by(graph, result.model, unseen) / off_by(graph, plain.model, unseen)
    assert gain == pytest.approx(1) if "group" in attributes else gain < 0.7


def branches():
    """As in a merged decoder, each branch has a copy of one weight."""
    body = """y = If(flag) <
        then_branch = first () => (float[N,128] a) { p = MatMul(x, w) a = Tanh(p) },
        else_branch = second () => (float[N,128] b) { b = MatMul(x, copy) }>"""
    io = f"(float[N,{WIDTH}] x, bool flag) => (float[N,{WIDTH}] y)"
    graph = model(body, io, w=matrix(WIDTH, WIDTH, 0), copy=matrix(WIDTH, WIDTH, 0))
    copy = next(tensor for tensor in graph.graph.initializer if tensor.name == "copy")
    graph.graph.node[-1].attribute[1].g.initializer.append(copy)
    graph.graph.initializer.remove(copy)
    return graph


@pytest.mark.parametrize("target", ["cpu", "cuda", "onnx"])
def test_branches_share_one_weight_that_is_rounded_with_their_inputs(target):
    data = [{**sample, "flag": np.array(index % 2 == 0)} for index, sample in enumerate(correlated(16))]
    result = quantised(branches(), 4, data[:12], eval_data=data[12:], target=target)
    assert (result.report.verdict, list(bits_of(result).values())) == ("passed", [4])
    assert all(off_by(branches(), result.model, {**UNSEEN, "flag": np.array(flag)}) < 0.06 for flag in (False, True))


def test_a_weight_in_a_loop_is_quantised():
    body = """y = Loop(count, "", x) <body = step (int64 i, bool go, float[N,128] h) => (bool on, float[N,128] next) {
        on = Identity(go) p = MatMul(h, w) next = Tanh(p) }>"""
    graph = model(body, IO, w=matrix(WIDTH, WIDTH, 0), count=2)
    assert bits_of(result := quantised(graph, 8)) == {"w": 8}
    assert off_by(graph, result.model, UNSEEN) < 0.02


def test_a_rescaled_matmul_gets_rescaled_scales():
    graph = model("y = MatMul(x, w)", IO, w=matrix(WIDTH, WIDTH, 0) * 1e3)
    data = [{"x": sample["x"] * 100} for sample in correlated()]
    result = quantised(graph, 4, data, target="cuda")
    assert result.report.rescaled_nodes
    assert (result.report.verdict, bits_of(result)) == ("passed", {"w": 4})


def test_what_the_user_keeps_in_fp32_is_not_quantised():
    assert bits_of(quantised(two_paths(), 4, keep_fp32="a", target="cuda")) == {"faint": 4}


@pytest.mark.parametrize(("tolerance", "is_halved"), [(0.02, True), (1e-4, False)])
def test_without_bits_an_fp32_nodes_weight_is_halved_where_that_is_within_tolerance(tolerance, is_halved):
    result = amp.convert(two_paths(), data=correlated(), tolerance=tolerance, deny="MatMul,Add")
    types = {tensor.name: tensor.data_type for tensor in result.model.graph.initializer if len(tensor.dims) == 2}
    assert result.report.verdict == "passed"
    assert (types.get("strong") != onnx.TensorProto.FLOAT, types.get("faint")) == (is_halved, None)


def test_a_size_holds_for_the_files_on_disk(tmp_path):
    for limit in range(30_000, 31_500, 250):
        result = quantised(two_paths(), 4, max_size=limit, verify=False, data_file="w.bin", output=tmp_path / "m.onnx")
        assert result.report.census.size == sum(path.stat().st_size for path in tmp_path.glob("[mw]*")) <= limit


def test_a_model_with_no_large_weight_says_so():
    report = amp.convert(model("y = MatMul(x, w)"), bits=8).report
    assert (report.bits, any("--bits found no weight" in note for note in report.notes)) == (None, True)


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--bits", "4", "--target", "directml"], "no such format"), (["--bits", "5"], "8 or 4")]
)
def test_bits_that_cannot_be_had_are_exit_2(cli, flags, cause):
    ran = cli("convert", "model.onnx", *flags)
    assert (ran.code, cause in ran.err) == (2, True)


def test_a_plan_replays_its_bits_and_takes_edits(tmp_path):
    path = tmp_path / "plan.json"
    first = quantised(two_paths(), 4, tolerance=0.015, save_plan=path)
    assert amp.convert(two_paths(), plan=path, data=correlated()).model == first.model
    retrained = amp.convert(two_paths(seed=5), plan=path, data=correlated())
    assert (retrained.report.verdict, bits_of(retrained)) == ("passed", {"strong": 8, "faint": 4})
    path.write_text(path.read_text().replace('{"1": 4}', '{"1": 16}'))
    assert bits_of(amp.convert(two_paths(), plan=path, data=correlated())) == {"strong": 8}
    with pytest.raises(amp.InputError, match="the plan is for --bits 4, not 8"):
        amp.convert(two_paths(), plan=path, bits=8)


def test_verify_and_inspect_know_amps_own_file():
    result = quantised(two_paths(), 4)
    report = amp.verify(two_paths(), result.model, data=correlated(seed=3))
    assert (report.verdict, report.bits, report.verification.outputs[0].tolerance) == ("passed", 4, 0.25)
    assert "4-bit weights" in str(amp.inspect(result.model))


@pytest.mark.parametrize("bits", [8, 4])
def test_verify_judges_and_describes_another_tools_file(bits, tmp_path):
    from onnxruntime.quantization import matmul_nbits_quantizer, quantize_dynamic

    if bits == 8:
        quantize_dynamic(two_paths(), tmp_path / "other.onnx")
    else:
        quantiser = matmul_nbits_quantizer.MatMulNBitsQuantizer(two_paths(), block_size=32)
        quantiser.process()
        onnx.save(quantiser.model.model, tmp_path / "other.onnx")
    report = amp.verify(two_paths(), tmp_path / "other.onnx", data=correlated(), tolerance=0.2)
    assert (report.verdict, report.bits) == ("passed", bits)
    assert f"{bits}-bit weights" in str(report)
    assert "fp16" not in str(report) + report.verification.arithmetic
    assert amp.verify(two_paths(), tmp_path / "other.onnx", data=correlated(), tolerance=0.003).verdict == "failed"


def test_the_reports_show_bits_and_what_to_expect(folder):
    report = quantised(tied(), 4, token_samples(), tolerance=0.1, report=["r.html", "r.json"]).report
    assert "expect" in str(report)
    assert "KL" in str(report)
    page = Path("r.html").read_text()
    assert page.count("<rect") == len(report.census.weights)
    assert page.count("an error of") >= len(report.size_trials) + 1 > 1
    assert amp.load_reports("r.json")[0].size_trials == report.size_trials


@pytest.mark.parametrize(
    ("options", "name", "target"),
    [
        ({"bits": 8}, "model_quantized", "webgpu"),
        ({"bits": 4}, "model_q4f16", "webgpu"),
        ({"bits": 4, "target": "cpu"}, "model_q4", "cpu"),
        ({}, "model_fp16", "webgpu"),
    ],
)
def test_the_hubs_layout_has_its_names(folder, options, name, target):
    Path("repo").mkdir()
    onnx.save(two_paths(), "repo/model.onnx")
    Path("repo/config.json").write_text("{}")
    report = amp.convert("repo", data=correlated(), output="out", layout="hub", **options).report
    assert (report.output, report.target) == (str(Path(f"out/onnx/{name}.onnx")), target)
    assert bool(report.census.work_share) == ("16" in name)
    assert json.loads(Path("out/config.json").read_text())["transformers.js_config"]["use_external_data_format"] == {
        f"{name}.onnx": 1
    }
    assert amp.verify("repo", "out", data=correlated(seed=2)).verdict == "passed"


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_emulate_gives_what_the_verdict_saw(folder, target):
    graph = model(
        "h = MatMul(x, w) y = MatMul(h, small)",
        f"(float[N,{WIDTH}] x) => (float[N,8] y)",
        w=matrix(WIDTH, WIDTH, 0),
        small=matrix(WIDTH, 8, 1),
    )
    result = quantised(graph, 4, eval_data=[UNSEEN], target=target, output="low.onnx")
    with amp.emulate():
        got = onnxruntime.InferenceSession("low.onnx").run(None, UNSEEN)[0]
    want = run_file(graph, UNSEEN)
    assert np.array_equal(got, run_file(result.model, UNSEEN)) == (target == "cpu")
    assert np.linalg.norm(got - want) / np.linalg.norm(want) == pytest.approx(
        result.report.verification.outputs[0].error, rel=0.01
    )
