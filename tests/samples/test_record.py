"""Recording what an application feeds to its sessions."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import mlp, model
from onnxruntime import InferenceSession
from ways_to_run import WAYS, X

import amp
from amp.samples import selection
from amp.samples.recordings import Source

CACHED = model(
    "k = MatMul(x, w) present = Concat<axis = 0>(past, k)",
    "(float[new,4] x, float[old,4] past) => (float[T,4] present)",
)


def recorded(name="model"):
    paths = sorted(Path("samples", name).glob("*.npz"), key=lambda path: int(path.stem))
    return [dict(np.load(path)) for path in paths]


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_run_is_recorded_and_gives_the_same_result(folder, way):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # run_async needs a pool
    session = InferenceSession("model.onnx", options)
    expected = session.run(None, {"x": X})[0]
    with amp.record("samples"):
        np.testing.assert_array_equal(WAYS[way](session), expected)
    [sample] = recorded()
    np.testing.assert_array_equal(sample["x"], X)
    assert list(Path("samples").iterdir()) == [Path("samples/model")]


def test_a_bound_buffer_is_read_at_each_run(folder):
    session, buffer = InferenceSession("model.onnx"), X.copy()
    with amp.record("samples"):
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
        binding.bind_output("y")
        for number in (1, 2):
            buffer[:] = number
            session.run_with_iobinding(binding)
    assert [sample["x"][0, 0] for sample in recorded()] == [1, 2]


def test_inputs_that_were_bound_earlier_give_a_warning_and_the_application_goes_on(folder):
    session = InferenceSession("model.onnx")
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    with pytest.warns(UserWarning, match="'x' was bound before the recording began"), amp.record("samples"):
        session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].shape == X.shape


def test_threads(folder):
    session = InferenceSession("model.onnx")
    with amp.record("samples"), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: session.run(None, {"x": X * 0 + number}), range(12)))
    assert sorted(sample["x"][0, 0] for sample in recorded()) == list(range(12))


def test_a_session_made_from_bytes_is_matched_to_its_file(folder):
    onnx.save(mlp(seed=1), "other.onnx")
    with amp.record("samples"):
        InferenceSession(Path("model.onnx").read_bytes()).run(None, {"x": X})
        for number in range(3):
            InferenceSession(Path("other.onnx").read_bytes()).run(None, {"x": X + number})
    assert amp.convert("other.onnx", data="samples").report.verification.samples == 3


def test_models_of_one_name_are_kept_apart_even_after_a_move(folder):
    for count, part in enumerate(("unet", "vae"), 1):
        Path("first", part).mkdir(parents=True)
        shutil.copy("model.onnx", f"first/{part}")
        with amp.record("samples"):
            for number in range(count):
                InferenceSession(f"first/{part}/model.onnx").run(None, {"x": X + number})
    Path("first").rename("moved")
    assert [report.verification.samples for report in amp.convert("moved", data="samples").reports] == [1, 2]


def test_a_model_that_was_not_recorded_is_refused_by_name(folder):
    with amp.record("samples"):
        InferenceSession("model.onnx").run(None, {"x": X})
    shutil.copy("model.onnx", "other.onnx")
    with pytest.raises(amp.InputError, match=r"no samples here for other\.onnx, only for model"):
        amp.convert("other.onnx", data="samples")


def test_the_set_is_bounded_and_has_first_and_later_steps_of_short_and_long_inputs(folder):
    session, random = InferenceSession(CACHED.SerializeToString()), np.random.default_rng(0)
    with amp.record("samples"):
        for prompt in (9, 3, 300, *[20] * 10):
            past = np.zeros((0, 4), np.float32)
            for new in (prompt, *[1] * 40):
                past = session.run(None, {"x": random.standard_normal((new, 4), np.float32), "past": past})[0]
    kept = recorded(next(Path("samples").iterdir()).name)
    prompts = {len(sample["x"]) for sample in kept if not len(sample["past"])}
    caches = {len(sample["past"]) for sample in kept} - {0}
    assert len(kept) == selection.MAX_SAMPLES
    assert {3, 300} <= prompts
    assert (min(caches), max(caches)) == (3, 339)


def test_of_calls_alike_late_ones_and_the_loudest_are_kept(folder):
    session = InferenceSession("model.onnx")
    with amp.record("samples"):
        for number in range(500):
            session.run(None, {"x": X * 0 + (1e4 if number == 123 else number)})
    values = [sample["x"][0, 0] for sample in recorded()]
    assert 1e4 in values
    assert sum(250 < value < 500 for value in values) >= 4


def test_large_samples_are_fewer(folder, monkeypatch):
    monkeypatch.setattr(selection, "MAX_BYTES", 5 * X.nbytes)
    session = InferenceSession("model.onnx")
    with amp.record("samples"):
        for number in range(20):
            session.run(None, {"x": X + number})
    assert len(recorded()) == 5


def test_an_exception_passes_through_and_recording_is_undone(folder):
    def methods():
        return InferenceSession.run, InferenceSession.run_with_iobinding, onnxruntime.IOBinding.bind_input

    session, before = InferenceSession("model.onnx"), methods()
    with pytest.raises(Exception, match="invalid dimensions"), amp.record("samples"):
        session.run(None, {"x": X})
        session.run(None, {"x": X.T})
    assert methods() == before
    session.run(None, {"x": X + 1})
    assert len(recorded()) == 1


def test_a_second_recording_adds_to_the_first(folder):
    for number in (1, 2):
        with amp.record("samples"):
            InferenceSession("model.onnx").run(None, {"x": X * 0 + number})
    assert [sample["x"][0, 0] for sample in recorded()] == [1, 2]


def test_a_recording_adds_to_the_samples_that_a_folder_holds(folder):
    with amp.record("data"):
        InferenceSession("model.onnx").run(None, {"x": X})
    assert amp.convert("model.onnx", data="data").report.verification.samples == 4 + 1


def test_strings_sequences_and_awkward_names_come_back(folder):
    graph = model(
        "c = ConcatFromSequence<axis = 0>(parts) m = MatMul(c, w) y = Add(m, file) same = Identity(text)",
        "(seq(float[1,4]) parts, float[4] file, string[2] text) => (float[2,4] y, string[2] same)",
    )
    onnx.save(graph, "model.onnx")
    feeds = {"parts": [X[:1, :4], X[1:, :4]], "file": X[0, :4], "text": np.array(["a", "ü"], object)}
    with amp.record("samples"):
        InferenceSession("model.onnx").run(None, feeds)
    assert recorded()[0]["text"].tolist() == ["a", "ü"]
    assert amp.convert("model.onnx", data="samples").report.verdict == "passed"


@pytest.mark.parametrize("own", ["source.json", "notes.txt", "0.npz"])
def test_a_folder_that_is_no_recording_is_not_written_into(folder, own):
    Path("samples/model").mkdir(parents=True)
    Path("samples/model", own).write_text("mine")
    with amp.record("samples"):
        InferenceSession("model.onnx").run(None, {"x": X})
    assert [(path.name, path.read_text()) for path in Path("samples/model").iterdir()] == [(own, "mine")]
    assert len(recorded("model-2")) == 1


def test_samples_that_were_put_there_by_hand_count_beside_a_recording(folder):
    shutil.copytree("data", "samples/model")
    with amp.record("samples"):
        InferenceSession("model.onnx").run(None, {"x": X})
    assert amp.convert("model.onnx", data="samples").report.verification.samples == 4 + 1


@pytest.fixture
def unet_is_recorded(folder):
    for seed, part in enumerate(("unet", "vae")):
        Path("first", part).mkdir(parents=True)
        onnx.save(mlp(seed=seed), f"first/{part}/model.onnx")
    with amp.record("samples"):
        InferenceSession("first/unet/model.onnx").run(None, {"x": X})


@pytest.mark.parametrize("place", ["first", "moved"])
def test_another_models_recording_gives_no_pass(unet_is_recorded, place):
    Path("first").rename(place)
    with pytest.raises(amp.InputError, match=r"only for model \(recorded from .*unet/model\.onnx\)"):
        amp.convert(f"{place}/vae/model.onnx", data="samples")
    assert amp.convert(f"{place}/vae", data="samples").report.verdict == "inconclusive"


def test_another_models_recording_serves_if_it_is_named_and_the_report_says_so(unet_is_recorded):
    report = amp.convert("first/vae/model.onnx", data="samples/model").report
    assert report.verdict == "passed"
    assert "recorded from another model" in report.notes[0]


def test_a_recording_whose_model_is_gone_serves_new_weights_in_another_checkout_and_no_other_model(unet_is_recorded):
    Path("first").rename("second")
    onnx.save(mlp(seed=9), "second/unet/model.onnx")
    assert amp.convert("second/unet/model.onnx", data="samples").report.verdict == "passed"
    with pytest.raises(amp.InputError, match="no samples here"):
        amp.convert("second/vae/model.onnx", data="samples")


def test_a_recording_without_a_hash_is_matched_by_name_and_the_report_says_so(unet_is_recorded):
    source = Path("samples/model/source.json")
    source.write_text(json.dumps(json.loads(source.read_text()) | {"sha256": ""}))
    shutil.rmtree("first/unet")
    assert "unet/model.onnx, which is gone" in amp.convert("first/vae/model.onnx", data="samples").report.notes[0]


def test_a_recording_serves_a_copy_a_conversion_and_new_weights_in_the_same_place(unet_is_recorded):
    shutil.copytree("first", "copy")
    assert amp.convert("copy/unet/model.onnx", data="samples", output="half/model.onnx").report.verdict == "passed"
    assert amp.inspect("half/model.onnx", data="samples").ranges
    onnx.save(mlp(seed=9), "first/unet/model.onnx")
    assert amp.convert("first/unet/model.onnx", data="samples").report.verdict == "passed"


def test_a_model_is_known_by_where_it_was_when_its_session_was_made(unet_is_recorded, folder, monkeypatch):
    with amp.record("again"):
        monkeypatch.chdir("first/unet")
        session = InferenceSession("model.onnx")
        monkeypatch.chdir("../vae")
        session.run(None, {"x": X})
    assert Source.read(folder / "again/model").path.endswith("unet/model.onnx")
