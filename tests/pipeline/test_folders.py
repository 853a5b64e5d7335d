"""Converting a folder of models, and the names that the results get."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import mlp, model, samples, weights
from onnxruntime import InferenceSession

import amp
from amp.model import save

DECODER = model(
    'k = MatMul(x, v) "present.0" = Concat<axis = 0>("past_key_values.0", k) logits = MatMul(k, v)',
    '(float[new,64] x, float[old,64] "past_key_values.0") => (float[new,64] logits, float[T,64] "present.0")',
    v=np.random.default_rng(0).standard_normal((64, 64)) / 8,
)
X = samples(mlp(), 1)[0]


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def save_external(graph, path, location):
    copy = onnx.ModelProto.FromString(graph.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location=location)


def application(folder):
    encoded = InferenceSession(f"{folder}/encoder.onnx").run(None, X)[0]
    feeds = {"x": encoded, "past_key_values.0": np.ones((1, 64), np.float32)}
    return InferenceSession(f"{folder}/decoder.onnx").run(None, feeds)[0]


@pytest.fixture
def export(folder):
    """A folder as optimum writes it, in app/, and its recording in samples/."""
    Path("app").mkdir()
    onnx.save(mlp(), "app/encoder.onnx")
    save_external(DECODER, "app/decoder.onnx", "decoder.onnx_data")
    Path("app/config.json").write_text('{"model_type": "tiny"}')
    Path("app/tokenizer.json").write_text("{}")
    with amp.record("samples"):
        application("app")


def test_a_folder_keeps_its_names_and_the_application_runs_on_it(export, cli):
    ran = cli("convert", "app", "--data", "samples", "--strict", "--report", "report.json")
    assert ran.code == 0
    assert "2 models: 2 passed" in ran.out
    assert names_in("app.fp16") == names_in("app")
    assert Path("app.fp16/config.json").read_bytes() == Path("app/config.json").read_bytes()
    assert Path("app.fp16/decoder.onnx_data").stat().st_size == Path("app/decoder.onnx_data").stat().st_size / 2
    np.testing.assert_allclose(application("app.fp16"), application("app"), atol=5e-3)
    outputs = [Path(report.output) for report in amp.load_reports("report.json")]
    assert outputs == [Path("app.fp16/decoder.onnx"), Path("app.fp16/encoder.onnx")]


def test_variants_other_weights_hidden_files_and_samples_are_left_out(export):
    onnx.save(amp.convert(mlp(), verify=False).model, "app/half.onnx")
    quantised = model("q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", s=0.1)
    onnx.save(quantised, "app/small.onnx")
    Path("app/encoder_q4.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    Path("app/model.safetensors").write_text("weights")
    Path("app/.env").write_text("private")
    shutil.move("samples", "app/samples")
    result = amp.convert("app", data="app/samples", output="out")
    assert names_in("out") == {"encoder.onnx", "decoder.onnx", "decoder.onnx_data", "config.json", "tokenizer.json"}
    notes = " ".join(result.reports[0].notes)
    for said in ("half.onnx (converted by amp)", "small.onnx (quantised)", "encoder_q4.onnx", "model.safetensors"):
        assert said in notes


def test_a_recording_in_the_folder_is_not_copied_even_if_it_is_not_used(export):
    expected = names_in("app")
    shutil.move("samples", "app/samples")
    amp.convert("app", verify=False, output="out")
    assert names_in("out") == expected


def test_a_variant_that_the_application_runs_is_copied(export):
    onnx.save(amp.convert(mlp(), verify=False).model, "app/encoder.onnx")
    amp.convert("app", data="samples", output="out")
    assert Path("out/encoder.onnx").read_bytes() == Path("app/encoder.onnx").read_bytes()


def test_a_model_without_samples_is_named_and_inconclusive(export, cli):
    shutil.rmtree("samples/encoder")
    onnx.save(
        model("r = Reshape(x, odd) y = MatMul(r, w)", "(float[N] x) => (float[7,4] y)", odd=[7, 4]), "app/odd.onnx"
    )
    ran = cli("convert", "app", "--data", "samples", "--strict")
    assert ran.code == 3
    assert "3 models: 2 inconclusive, 1 passed" in ran.out
    assert {"encoder.onnx", "odd.onnx"} <= names_in("app.fp16")


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize(("way", "code"), [("gate", 1), ("sample", 2), ("interrupt", 130)])
def test_a_failure_leaves_no_half_made_folder(export, cli, monkeypatch, way, code, earlier):
    if earlier:
        amp.convert("app", verify=False, level="weights", output="out")
    if way == "sample":
        Path("samples/encoder/0.npz").write_text("damaged")
    if way == "interrupt":
        monkeypatch.setattr(shutil, "copyfile", interrupt)
    gate = ["--keep-fp32", "m?", "--min-work", "0.9"] if way == "gate" else []
    before = snapshot()
    assert cli("convert", "app", "-o", "out", "--data", "samples", *gate).code == code
    assert snapshot() == before


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_an_existing_folder_keeps_its_other_files(export):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    for _ in range(2):
        amp.convert("app", verify=False, output="out")
    assert names_in("out") == names_in("app") | {"notes.txt"}


def test_an_option_that_names_a_tensor_is_for_the_models_that_have_it(export, cli):
    decoder, encoder = amp.convert("app", data="samples", tolerance={"logits": 0.01}).reports
    assert (decoder.verification.outputs[0].tolerance, encoder.verification.outputs[0].tolerance) == (0.01, 0.02)
    assert cli("convert", "app", "--data", "samples", "--tolerance", "absent=0.01").code == 2


@pytest.mark.parametrize("pattern", ["past*", "present*"])
def test_a_cache_that_passes_between_models_keeps_one_type(folder, pattern):
    first = model('"present.0" = MatMul(x, w)', '(float[N,4] x) => (float[N,4] "present.0")')
    later = model('y = MatMul("past_key_values.0", w)', '(float[N,4] "past_key_values.0") => (float[N,4] y)')
    Path("app").mkdir()
    onnx.save(first, "app/first.onnx")
    onnx.save(later, "app/later.onnx")
    reports = amp.convert("app", output="out", verify=False, io={pattern: "low"}).reports
    [cache] = InferenceSession("out/first.onnx").run(None, {"x": np.ones((1, 4), np.float32)})
    [y] = InferenceSession("out/later.onnx").run(None, {"past_key_values.0": cache})
    assert (cache.dtype, y.dtype) == (np.float16, np.float32)
    assert sum("this end follows it" in note for report in reports for note in report.notes) == 1


def test_a_model_of_a_folder_may_have_its_own_configuration(export, cli):
    Path("pyproject.toml").write_text(
        '[tool.amp]\ndata = "samples"\nmodels = ["app", { model = "app/encoder.onnx", level = "weights" }]'
    )
    assert cli("convert", "--report", "report.json").code == 0
    assert [report.census.work_share for report in amp.load_reports("report.json")] == [1, 0]


def test_plans_are_saved_and_replayed_as_a_folder(export):
    amp.convert("app", data="samples", output="first", save_plan="plans")
    amp.convert("app", data="samples", output="second", plan="plans")
    assert names_in("plans") == {"encoder.json", "decoder.json"}
    for name in names_in("first"):
        assert Path("second", name).read_bytes() == Path("first", name).read_bytes()


def test_several_models_go_beside_themselves_or_into_a_folder(export, cli):
    arguments = ["convert", "app/encoder.onnx", "app/decoder.onnx", "--data", "samples", "--strict"]
    assert cli(*arguments, "-o", "out").code == 0
    assert names_in("out") == {"encoder.onnx", "decoder.onnx", "decoder.onnx_data"}
    assert cli(*arguments).code == 0
    assert {"encoder.fp16.onnx", "decoder.fp16.onnx"} <= names_in("app")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["app", "-o", "app"], "one of the inputs"),
        (["app", "-o", "model.onnx"], "a folder is needed"),
        (["app", "--report", "app/config.json"], "one of the inputs"),
        (["app", "--data-file", "weights.bin"], "a data file of its own"),
        (["app", "--save-plan", "plan.json"], "name a folder"),
        (["app", "--layout", "hub", "--dtype", "bf16"], "no name for bf16"),
        (["app", "model.onnx"], "on its own"),
        (["app/encoder.onnx", "model.onnx", "-o", "one.onnx"], "written twice"),
        (["data"], "no fp32 .onnx model"),
        (["model.onnx", "--data-file", "../weights.bin"], "not a plain name"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(export, cli, arguments, message):
    before = snapshot()
    ran = cli("convert", *arguments)
    assert ran.code == 2
    assert message in ran.err
    assert snapshot() == before


def test_a_link_out_of_the_folder_is_not_copied(export):
    Path("private.txt").write_text("private")
    Path("app/vocab.txt").symlink_to("../private.txt")
    with pytest.raises(amp.InputError, match=r"vocab\.txt: this link leads outside the folder"):
        amp.convert("app", output="out")


@pytest.mark.parametrize(("io", "cache"), [("keep", "float32"), ("low", "float16")])
def test_the_hubs_layout(export, io, cache):
    section = {"use_external_data_format": {"decoder.onnx": 1}, "kv_cache_dtype": {"q4f16": "float16"}}
    Path("app/config.json").write_text(json.dumps({"model_type": "tiny", "transformers.js_config": section}))
    amp.convert("app", verify=False, output="out", layout="hub", io=io)
    models = {f"onnx/{name}_fp16.onnx{data}" for name in ("encoder", "decoder") for data in ("", "_data")}
    assert names_in("out") == models | {"config.json", "tokenizer.json"}
    assert json.loads(Path("out/config.json").read_text()) == {
        "model_type": "tiny",
        "transformers.js_config": {
            "use_external_data_format": {"decoder.onnx": 1, "decoder_fp16.onnx": 1, "encoder_fp16.onnx": 1},
            "kv_cache_dtype": {"q4f16": "float16", "fp16": cache},
        },
    }
    onnx.checker.check_model("out/onnx/decoder_fp16.onnx")


def test_inline_weights_override_a_configuration_that_promises_data_files(export):
    Path("app/config.json").write_text('{"transformers.js_config": {"use_external_data_format": true}}')
    amp.convert("app", verify=False, output="out", layout="hub", data_file="inline")
    chunks = json.loads(Path("out/config.json").read_text())["transformers.js_config"]["use_external_data_format"]
    assert chunks == {"decoder": True, "encoder": True, "decoder_fp16.onnx": 0, "encoder_fp16.onnx": 0}
    assert names_in("out/onnx") == {"decoder_fp16.onnx", "encoder_fp16.onnx"}


def test_one_model_in_the_hubs_layout_says_what_the_configuration_needs(cli):
    ran = cli("convert", "model.onnx", "--no-verify", "--layout", "hub")
    assert names_in("onnx") == {"model_fp16.onnx", "model_fp16.onnx_data"}
    assert "use_external_data_format" in ran.out


def test_a_named_data_file_and_none(export, monkeypatch):
    amp.convert("model.onnx", verify=False, output="named/half.onnx", data_file="weights.bin")
    amp.convert("app/decoder.onnx", verify=False, output="inline/half.onnx", data_file="inline")
    assert (names_in("named"), names_in("inline")) == ({"half.onnx", "weights.bin"}, {"half.onnx"})
    np.testing.assert_allclose(
        InferenceSession("named/half.onnx").run(None, X)[0], InferenceSession("model.onnx").run(None, X)[0], atol=5e-3
    )
    with pytest.raises(amp.InputError, match="holds the weights of"):
        amp.convert("model.onnx", verify=False, output="named/other.onnx", data_file="weights.bin")
    monkeypatch.setattr(save, "_PROTOBUF_LIMIT", 10_000)
    with pytest.raises(amp.InputError, match="one file holds 2 GB"):
        amp.convert("model.onnx", verify=False, output="large.onnx", data_file="inline")


def into_the_hubs_cache(shared_store):
    """Turn app/ into a snapshot of links, as huggingface_hub keeps it."""
    repository = Path("hub/models--some--app")
    snapshot_folder = repository / "snapshots/main"
    snapshot_folder.mkdir(parents=True)
    (repository / "blobs").mkdir()
    for index, path in enumerate(sorted(Path("app").iterdir())):
        blob, digest = repository / f"blobs/etag{index}", f"{index:02x}" * 32
        if shared_store and path.suffix != ".json":
            Path("hub/blobs", digest[:2]).mkdir(parents=True)
            path.rename(f"hub/blobs/{digest[:2]}/{digest}")
            blob.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
        else:
            path.rename(blob)
        (snapshot_folder / path.name).symlink_to(f"../../blobs/{blob.name}")
    return snapshot_folder


@pytest.mark.parametrize("shared_store", [False, True])
def test_a_snapshot_in_the_hubs_cache(export, shared_store):
    expected = names_in("app")
    assert amp.convert(into_the_hubs_cache(shared_store), data="samples", output="out").report.verdict == "passed"
    assert names_in("out") == expected
    assert not any(path.is_symlink() for path in Path("out").iterdir())


@pytest.mark.parametrize("hop", ["snapshot", "blob"])
def test_a_link_that_leaves_the_hubs_cache_is_refused(export, hop):
    cached = into_the_hubs_cache(shared_store=True)
    link, elsewhere = cached / "decoder.onnx_data", Path("elsewhere").absolute()
    shutil.copy(link, elsewhere)
    link = link if hop == "snapshot" else cached / link.readlink()
    link.unlink()
    link.symlink_to(elsewhere)
    with pytest.raises(amp.InputError, match="outside the model's folder"):
        amp.convert(cached / "decoder.onnx")


def test_a_run_may_be_repeated_with_its_outputs_inside_the_folder(export, cli):
    reports = [f"--report=app/report.{kind}" for kind in ("json", "md", "xml", "html")]
    expected = names_in("app")
    for _ in range(2):
        assert cli("convert", "app", "-o", "app/half", "--no-verify", *reports).code == 0
    assert names_in("app/half") == expected


def test_an_output_folder_inside_the_folder_does_not_hide_the_models_in_it(export):
    Path("app/inner").mkdir()
    shutil.copy("app/encoder.onnx", "app/inner")
    with pytest.raises(amp.InputError, match="one of the inputs"):
        amp.convert("app", output="app/inner", verify=False)


@pytest.mark.parametrize(("flag", "mine"), [("--save-plan", "encoder.json"), ("-o", "config.json")])
@pytest.mark.parametrize("place", ["app/mine", "elsewhere"])
def test_a_folder_of_the_users_keeps_its_files(export, cli, flag, mine, place):
    Path(place).mkdir()
    Path(place, mine).write_text("mine")
    assert cli("convert", "app", "--no-verify", flag, place).code == 2
    assert (names_in(place), Path(place, mine).read_text()) == ({mine}, "mine")


def test_a_second_run_follows_the_input_and_refuses_to_undo_an_edit(export):
    for text in ("first", "second"):
        Path("app/tokenizer.json").write_text(text)
        for path in Path("out").glob("*.onnx"):
            os.utime(path, (0, 0))  # as a copy or a checkout would
        amp.convert("app", verify=False, output="out", save_plan="app/plans")
        assert Path("out/tokenizer.json").read_text() == text
    assert not Path("out/plans").exists()
    Path("out/tokenizer.json").write_text("edited")
    with pytest.raises(amp.InputError, match=r"out/tokenizer\.json: cannot write: it is not as amp has written it"):
        amp.convert("app", verify=False, output="out")


@pytest.mark.parametrize("shared", ["weights.bin", "a.onnx_data", "b.onnx_data", "weights.onnx"])
def test_models_that_share_a_data_file_convert(folder, shared):
    Path("app").mkdir()
    save_external(mlp(), "app/a.onnx", shared)
    for copy in ("b", "c"):
        shutil.copy("app/a.onnx", f"app/{copy}.onnx")
    for _ in range(2):
        amp.convert("app", verify=False, output="out")
    expected = InferenceSession("app/a.onnx").run(None, X)[0]
    for name in "abc":
        np.testing.assert_allclose(InferenceSession(f"out/{name}.onnx").run(None, X)[0], expected, atol=5e-3)


@pytest.mark.parametrize(
    ("sample", "arguments"),
    [
        ("0.npy", ["--data", "app"]),
        ("model/0.npy", ["--data", "app"]),
        ("inputs/0.npy", ["--config", "ci.toml"]),
        ("forgotten.npz", []),
        ("test_data_set_0/input_0.pb", []),
    ],
)
def test_no_sample_is_copied_into_a_result(cli, sample, arguments):
    Path("app", sample).parent.mkdir(parents=True)
    Path("model.onnx").rename("app/model.onnx")
    with Path("app", sample).open("wb") as file:
        np.savez(file, **X) if sample.endswith(".npz") else np.save(file, X["x"])
    Path("app/voices").mkdir()
    np.savez("app/voices/all.npz", low=[1])
    Path("ci.toml").write_text('models = [{ model = "app/model.onnx", data = "app/inputs" }]')
    ran = cli("convert", "app", "--no-verify", *arguments)
    assert names_in("app.fp16") == {"model.onnx", "voices/all.npz"}
    assert f"left out, as samples: {sample}" in ran.out


def test_a_recording_beside_the_folder_that_it_is_named_after(folder):
    os.renames("model.onnx", "model/model.onnx")
    Path("model/config.json").write_text("{}")
    with amp.record("."):
        InferenceSession("model/model.onnx").run(None, X)
    assert amp.convert("model", data=".", output="out").report.verdict == "passed"
    assert names_in("model") == names_in("out") == {"model.onnx", "config.json"}


@pytest.mark.parametrize("way", ["command", "function"])
def test_a_broken_model_is_a_failed_entry_in_a_fresh_report(export, cli, way):
    Path("app/torn.onnx").write_bytes(Path("app/encoder.onnx").read_bytes()[:999])
    if way == "command":
        assert cli("convert", "app", "--no-verify", "-o", "out", "--report", "report.json").code == 2
    else:
        with pytest.raises(amp.InputError, match=r"torn\.onnx: not an ONNX model"):
            amp.convert("app", verify=False, output="out", report="report.json")
    verdicts = {Path(report.model).name: report.verdict for report in amp.load_reports("report.json")}
    assert verdicts == {"decoder.onnx": "unverified", "encoder.onnx": "unverified", "torn.onnx": "failed"}
    assert not Path("out").exists()


@pytest.mark.parametrize("way", ["refused", "configuration", "interrupt", "function"])
def test_a_run_that_is_cut_short_leaves_no_earlier_verdict(export, cli, monkeypatch, way):
    amp.convert("app", verify=False, report="report.json")
    Path("pyproject.toml").write_text("[" if way == "configuration" else "")
    monkeypatch.setattr(shutil, "copyfile", interrupt)
    if way == "function":
        with pytest.raises(amp.InputError, match="no fp32"):
            amp.convert("data", report="report.json")
    else:
        assert cli("convert", "data" if way == "refused" else "app", "--no-verify", "--report", "report.json").code
    assert [report.verdict for report in amp.load_reports("report.json")] == ["failed"]


@pytest.mark.parametrize(("name", "expected"), [("", "app.fp16/encoder.onnx"), ("encoder.onnx", "encoder.fp16.onnx")])
def test_the_default_output_stays_out_of_the_hubs_cache(export, cli, name, expected):
    cached = into_the_hubs_cache(shared_store=False)
    before = names_in("hub")
    assert cli("convert", cached / name, "--no-verify").code == 0
    assert (names_in("hub"), Path(expected).exists()) == (before, True)


@pytest.mark.parametrize("layout", ["same", "hub"])
def test_two_folders_are_verified_model_by_model(export, cli, layout):
    converted = amp.convert("app", verify=False, output="out", layout=layout).reports
    ran = cli("verify", "app", "out", "--data", "samples", "--strict", "--report", "report.json")
    assert (ran.code, "2 models: 2 passed" in ran.out) == (0, True)
    verified = amp.load_reports("report.json")
    assert [report.output for report in verified] == [report.output for report in converted]
    assert all("`amp emulate SCRIPT" in report.advice[-1] for report in (*converted, *verified))
    Path(converted[0].output).unlink()
    ran = cli("verify", "app", "out", "--data", "samples")
    assert (ran.code, "1 failed, 1 passed" in ran.out) == (2, True)


def test_verifying_folders_returns_the_gravest_report(export):
    amp.convert("app", verify=False, output="out")
    amp.convert(mlp(seed=1), verify=False, output="out/encoder.onnx")
    report = amp.verify("app", "out", data="samples")
    assert (report.model, report.verdict) == ("app/encoder.onnx", "failed")
    with pytest.raises(amp.InputError, match="name two folders, or two models"):
        amp.verify("app", "out/encoder.onnx")


def test_a_folder_is_inspected_with_its_16_bit_models(export, cli):
    amp.convert("app/encoder.onnx", verify=False, output="app/half.onnx")
    assert cli("inspect", "app", "--data", "samples", "--report", "report.json").code == 0
    found = [
        (Path(each.model).stem, each.census.work_share, bool(each.ranges)) for each in amp.load_reports("report.json")
    ]
    assert found == [("decoder", 0, True), ("encoder", 0, True), ("half", 1, False)]


def with_4_bit_weights(path):
    graph = model(
        "k = com.microsoft.MatMulNBits<K = 64, N = 64, bits = 4, block_size = 32>(x, packed, scales) "
        '"present.0" = Concat<axis = 0>("past_key_values.0", k) logits = Relu(k)',
        '(float[new,64] x, float[old,64] "past_key_values.0") => (float[new,64] logits, float[T,64] "present.0")',
        packed=np.random.default_rng(0).integers(0, 256, (64, 2, 16), np.uint8),
        scales=np.full(128, 0.01),
    )
    onnx.save(graph, path)


def test_a_q4_model_becomes_q4f16_in_the_hubs_layout(export, cli):
    with_4_bit_weights("app/decoder_q4.onnx")
    reports = amp.convert("app", data="samples", output="out", layout="hub", io={"past*": "low"}, strict=True).reports
    assert Path(reports[-1].output) == Path("out/onnx/decoder_q4f16.onnx")
    assert weights(onnx.load(reports[-1].output))["scales"].dtype == np.float16
    assert json.loads(Path("out/config.json").read_text())["transformers.js_config"] == {
        "use_external_data_format": {"decoder_fp16.onnx": 1, "encoder_fp16.onnx": 1, "decoder_q4f16.onnx": 1},
        "kv_cache_dtype": {"fp16": "float16", "q4f16": "float16"},
    }
    assert "3 models: 3 passed" in cli("verify", "app", "out", "--data", "samples").out
    assert cli("convert", "app/decoder_q4.onnx", "--no-verify", "--layout", "hub").code == 0
    assert Path("app/onnx/decoder_q4f16.onnx").exists()
