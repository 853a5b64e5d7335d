"""Samples from texts, pictures and sounds, and models by their names."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import mlp, model, run

import amp
from amp.pipeline.references import References
from amp.pipeline.request import Request
from amp.prepare.inlining import open_model
from amp.settings import Settings

WORDS = ["[PAD]", "[UNK]", *["the", "a", "cat", "dog", "sat", "ran", "on", "off", "mat", "café"]]
TEXTS = ["the cat sat on the mat", "a dog ran", "café", "the dog sat", "a cat ran off"]
TABLE = np.random.default_rng(0).standard_normal((len(WORDS), 4))
ENCODER = model(
    "e = Gather(table, input_ids) last_hidden_state = MatMul(e, w)",
    "(int64[B,T] input_ids, int64[B,T] attention_mask) => (float[B,T,4] last_hidden_state)",
    table=TABLE,
)
PAST, PRESENT = '"past_key_values.0.key"', '"present.0.key"'


def decoder(more_inputs=""):
    return model(
        f"e = Gather(table, input_ids) {PRESENT} = Concat<axis = 1>({PAST}, e) logits = MatMul(e, head)",
        f"(int64[B,T] input_ids, int64[B,L] attention_mask, int64[B,T] position_ids, float[B,P,4] {PAST}{more_inputs})"
        f" => (float[B,T,{len(WORDS)}] logits, float[B,L,4] {PRESENT})",
        table=TABLE,
        head=TABLE.T,
    )


@pytest.fixture
def app(folder):
    """A folder with a tokenizer, and texts.txt beside it."""
    pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    Path("app").mkdir()
    tokenizer.save("app/tokenizer.json")
    Path("texts.txt").write_text("\n".join(TEXTS), encoding="utf-8")


def made(graph, data="texts.txt", name="model.onnx", **options):
    onnx.save(graph, f"app/{name}")
    request = Request(Settings.from_keywords("convert", {"data": data, "verify": False, **options}))
    with request.staging:
        samples = References(open_model(f"app/{name}"), request).samples
    return [samples[index] for index in range(len(samples))]


def texts_in(samples):
    rows = (row for sample in samples for row in zip(sample["input_ids"], sample["attention_mask"], strict=True))
    return sorted(" ".join(WORDS[token] for token in ids[mask == 1]) for ids, mask in rows)


def test_each_line_is_a_text_in_batches_that_are_padded_on_the_right(app):
    samples = made(ENCODER)
    assert texts_in(samples) == sorted(TEXTS)
    assert [len(sample["input_ids"]) for sample in samples] == [1, 2, 2]
    assert any(0 in sample["attention_mask"][:, -1] for sample in samples)
    assert all(sample["attention_mask"].all() for sample in made(ENCODER, padding="none"))


def test_a_file_as_people_save_it_gives_the_same_samples(app):
    Path("saved.TXT").write_text("\n\n".join(TEXTS[::-1]) + " \n\n", encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_equal(made(ENCODER, "saved.TXT"), made(ENCODER))


def test_inputs_of_other_names_and_fixed_sizes_are_filled(app):
    graph = model("e = Gather(table, words) y = MatMul(e, w)", "(int32[2,5] words) => (float[2,5,4] y)", table=TABLE)
    samples = made(graph)
    assert [(sample["words"].shape, sample["words"].dtype) for sample in samples] == [((2, 5), np.int32)] * 3


def test_of_a_long_file_some_thousands_of_tokens_are_used_and_the_report_says_so(app):
    Path("long.txt").write_text("\n".join(f"{number} {TEXTS[0] * 10}" for number in range(500)))
    onnx.save(ENCODER, "app/model.onnx")
    note = amp.convert("app", data="long.txt", verify=False).report.notes[0]
    assert note == "79 of the 500 texts were used, with 4,108 tokens, to save time"


def test_a_decoder_gets_prompts_padded_on_the_left_and_steps_on_their_caches(app):
    samples = made(decoder())
    prompts = [sample for sample in samples if not sample[PAST[1:-1]].size]
    assert texts_in(prompts) == sorted(TEXTS)
    assert all(sample["attention_mask"][:, -1].all() for sample in samples)
    prompt, step = samples[3:5]
    logits, cache = run(decoder(), prompt)
    np.testing.assert_array_equal(step[PAST[1:-1]], cache)
    np.testing.assert_array_equal(step["input_ids"][:, 0], logits[:, -1].argmax(axis=1))
    np.testing.assert_array_equal(step["position_ids"][:, 0], prompt["attention_mask"].sum(axis=1))


def test_a_decoder_gets_its_encoders_output_and_the_tokens_that_are_forced(app):
    onnx.save(ENCODER, "app/encoder_model.onnx")
    Path("app/generation_config.json").write_text('{"decoder_start_token_id": 7, "forced_decoder_ids": [[1, 9]]}')
    first, second, *_ = made(decoder(", float[B,S,4] encoder_hidden_states"), name="decoder_model_merged.onnx")
    assert (first["input_ids"].tolist(), second["input_ids"].tolist()) == ([[7]], [[9]])
    np.testing.assert_array_equal(second["encoder_hidden_states"], run(ENCODER, made(ENCODER)[0])[0])


@pytest.fixture
def classifier(app):
    from PIL import Image

    config = {"image_processor_type": "ViTImageProcessor", "size": {"height": 4, "width": 4}, "do_normalize": False}
    Path("app/preprocessor_config.json").write_text(json.dumps(config))
    Path("pictures/cats").mkdir(parents=True)
    Image.new("RGBA", (9, 7), "red").save("pictures/cats/a.PNG")
    Image.new("L", (5, 5), 255).save("pictures/b.jpg")
    return model("y = MatMul(pixel_values, w)", "(float[B,3,4,4] pixel_values) => (float[B,3,4,4] y)")


def test_pictures_of_any_size_and_mode_in_any_subfolder(classifier):
    Path("pictures/labels.json").write_text("{}")
    colours = [sample["pixel_values"][0, :, 0, 0].tolist() for sample in made(classifier, "pictures")]
    assert sorted(colours) == [[1, 0, 0], [1, 1, 1]]
    notes = amp.convert("app", data="pictures", verify=False).report.notes
    assert "not read, as the model takes pictures: labels.json" in notes


def test_sound_is_mixed_down_and_brought_to_the_models_rate(app):
    import soundfile

    config = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000, "do_normalize": False}
    Path("app/preprocessor_config.json").write_text(json.dumps(config))
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    soundfile.write("tone.flac", np.stack([0.8 * tone, 0.2 * tone], axis=1), 44100)
    [sample] = made(model("y = Abs(input_values)", "(float[B,T] input_values) => (float[B,T] y)"), "tone.flac")
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)
    np.testing.assert_allclose(sample["input_values"][0, 100:-100], expected[100:-100], atol=1e-3)


@pytest.mark.parametrize(
    ("data", "content", "message"),
    [
        ("pictures/torn.png", b"\x89PNG", "torn.png: cannot be read as a picture"),
        ("more.txt", b"text", "it takes pictures, and the files that are given hold none"),
    ],
)
def test_pictures_that_cannot_be_used_exit_2(classifier, cli, data, content, message):
    onnx.save(classifier, "app/model.onnx")
    Path(data).write_bytes(content)
    ran = cli("convert", "app", "--data", data)
    assert (ran.code, message in ran.err) == (2, True), ran.err


@pytest.mark.parametrize(
    ("content", "message"), [(b" \n", "there is no text in it"), ("café".encode("utf-16"), "save it as UTF-8")]
)
def test_text_that_cannot_be_used_exits_2(app, cli, content, message):
    onnx.save(ENCODER, "app/model.onnx")
    Path("texts.txt").write_bytes(content)
    ran = cli("convert", "app", "--data", "texts.txt")
    assert (ran.code, message in ran.err) == (2, True), ran.err


def test_no_code_of_a_repository_is_run(app, cli):
    onnx.save(ENCODER, "app/model.onnx")
    Path("app/own.py").write_text(f"open({os.fspath(Path('ran').absolute())!r}, 'w')\nclass Own: pass")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    Path("app/tokenizer_config.json").write_text(json.dumps(config))
    assert cli("convert", "app", "--data", "texts.txt").code in (0, 2)
    assert not Path("ran").exists()


@pytest.mark.parametrize("arguments", [["some/name"], ["model.onnx", "--data", "texts.txt"]])
def test_a_missing_extra_is_named(cli, monkeypatch, arguments):
    for name in ("huggingface_hub", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
    onnx.save(ENCODER, "model.onnx")
    for name in ("texts.txt", "tokenizer.json"):
        Path(name).write_text("{}")
    ran = cli("convert", *arguments)
    assert (ran.code, 'pip install ".[hub]"' in ran.err) == (2, True), ran.err


@pytest.fixture
def hub(folder, monkeypatch):
    """Stands in for the Hub's one repository, some/name, whose files lie in remote/."""
    library = pytest.importorskip("huggingface_hub")
    snapshot = Path("cache/models--some--name/snapshots/abc")

    def download(name, allow_patterns, ignore_patterns):
        if name != "some/name":
            raise OSError("404")
        names = [path.relative_to("remote").as_posix() for path in Path("remote").rglob("*.*")]
        for wanted in library.utils.filter_repo_objects(
            names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (snapshot / wanted).parent.mkdir(parents=True, exist_ok=True)
            (snapshot / wanted).write_bytes(Path("remote", wanted).read_bytes())
        return str(snapshot)

    monkeypatch.setattr(library, "snapshot_download", download)
    Path("remote/onnx").mkdir(parents=True)
    for name in ("config.json", "model.safetensors", "own.py"):
        Path("remote", name).write_text("{}")
    for variant in ("fp16", "q4f16", "quantized", "uint8", "qint8_arm64", "O3"):
        Path(f"remote/onnx/model_{variant}.onnx").touch()
    return snapshot


def test_only_the_fp32_model_and_what_goes_with_it_are_fetched(hub, cli):
    onnx.save(mlp(), "remote/onnx/model.onnx", save_as_external_data=True, location="weights.bin")
    ran = cli("convert", "some/name", "--data", "data")
    assert ran.out.split()[:2] == ["passed", "some/name"]
    for folder in (hub, Path("name.fp16")):
        assert {path.name for path in folder.rglob("*.*")} == {"config.json", "model.onnx", "weights.bin"}


@pytest.mark.parametrize(
    ("name", "message"), [("some/name", "optimum-cli export onnx --model some/name name"), ("some/other", "404")]
)
def test_a_name_that_gives_no_onnx_file_exits_2(hub, cli, name, message):
    ran = cli("convert", name)
    assert (ran.code, message in ran.err) == (2, True), ran.err
