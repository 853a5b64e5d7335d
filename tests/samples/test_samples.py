import base64
import io
import json
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from graphs import mlp, model, samples
from onnx import numpy_helper

import amp
from amp.model.load import load
from amp.samples.samples import load_samples

ONE = model("y = MatMul(x, w)")
TWO = model(
    "f = Cast<to = 1>(n) a = Add(x, f) y = MatMul(a, w)", "(float[batch,4] x, int64[1] n) => (float[batch,4] y)"
)
X = np.arange(8, dtype=np.float32).reshape(2, 4)


def read(graph, data):
    found = load_samples(load(graph), [data])
    return [found[index] for index in range(len(found))]


def npy_base64(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return base64.b64encode(buffer.getvalue()).decode()


def test_every_kind_of_file_gives_the_same_samples(tmp_path):
    np.savez(tmp_path / "named.npz", x=X)
    np.savez_compressed(tmp_path / "unnamed.npz", X)
    np.save(tmp_path / "plain.npy", np.asfortranarray(X.astype(">f8")))
    (tmp_path / "sets" / "test_data_set_0").mkdir(parents=True)
    (tmp_path / "sets" / "test_data_set_0" / "input_0.pb").write_bytes(numpy_helper.from_array(X).SerializeToString())
    polygraphy = json.dumps([{"x": {"array": npy_base64(X), "polygraphy_class": "ndarray"}}], indent=4)
    (tmp_path / "inputs.json").write_text(polygraphy, encoding="utf-8-sig", newline="\r\n")
    for name in ("named.npz", "unnamed.npz", "plain.npy", "sets", "sets/test_data_set_0", "inputs.json"):
        [sample] = read(ONE, tmp_path / name)
        assert sample["x"].dtype == np.float32
        np.testing.assert_array_equal(sample["x"], X, name)


def test_a_folder_is_read_in_natural_order_without_its_clutter(tmp_path):
    for number in (10, 2, 1):
        np.savez(tmp_path / f"{number}.npz", x=X * 0 + number)
    for clutter in ("._1.npz", ".DS_Store", "README.txt", "labels.json"):
        (tmp_path / clutter).write_text("clutter")
    assert [sample["x"][0, 0] for sample in read(ONE, tmp_path)] == [1, 2, 10]


def test_a_generator_serves_calibration_and_verification():
    report = amp.convert(ONE, data=iter(samples(ONE, 3))).report
    assert (report.verdict, report.verification.samples) == ("passed", 3)


def test_a_generator_may_reuse_its_buffer():
    def feeds(buffer=X.copy()):  # noqa: B008
        for number in range(3):
            buffer[:] = number
            yield {"x": buffer}

    assert [sample["x"][0, 0] for sample in read(ONE, feeds())] == [0, 1, 2]


def test_types_are_cast_where_only_float_width_is_lost():
    [sample] = read(TWO, {"x": X.astype(np.float64) / 3, "n": np.int32([7])})
    assert (sample["x"].dtype, sample["n"].dtype, sample["n"][0]) == (np.float32, np.int64, 7)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"x": X, "m": [1]}, "no input is called 'm'"),
        ({"x": X}, "input 'n' is missing"),
        ({"x": X.T, "n": [1]}, r"'x' has shape \[4, 2\]"),
        ({"x": X[0], "n": [1]}, r"'x' has shape \[4\]"),
        ({"x": X, "n": [1.5]}, "values that int64 cannot hold"),
        ({"x": X, "n": np.uint64([2**63])}, "values that int64 cannot hold"),
        ({"x": X.astype(np.float64) * 1e300, "n": [1]}, "values that float32 cannot hold"),
        ({"x": X.astype(str), "n": [1]}, "'x' is str"),
    ],
)
def test_a_wrong_sample_shows_what_the_model_expects(sample, message):
    with pytest.raises(amp.InputError, match=message + r".*the model expects x: float32\[batch, 4\], n: int64\[1\]"):
        read(TWO, sample)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled(folder):
    np.savez("objects.npz", x=np.array([Trap()], object))
    Path("pickle.npy").write_bytes(pickle.dumps(Trap()))
    Path("inputs.json").write_text(json.dumps([{"x": {"array": npy_base64(np.array([Trap()], object))}}]))
    for name in ("objects.npz", "pickle.npy", "inputs.json"):
        with pytest.raises(amp.InputError, match="unpickles nothing"):
            read(ONE, name)
    assert not Path("unpickled").exists()


def test_made_up_ids_lie_inside_the_table_and_masks_are_ones():
    graph = model(
        "r = Identity(ids) e = Gather(table, r) f = Cast<to = 1>(attention_mask) u = Unsqueeze(f, two) "
        "d = Div(e, u) y = MatMul(d, w)",
        "(int64[batch,length] ids, int64[batch,length] attention_mask) => (float[batch,length,4] y)",
        table=np.random.default_rng(0).standard_normal((3, 4)),
        two=[2],
    )
    report = amp.convert(graph, shape="ids=2x50").report
    assert report.verdict == "inconclusive"
    assert report.verification.input_shapes == ({"ids": (2, 50), "attention_mask": (2, 50)},)


def test_made_up_inputs_adapt_until_the_original_runs():
    graph = model(
        "r = Sqrt(x) c = Conv(r, k) y = Relu(c)",
        "(float[n,1,h,v] x) => (float[n,1,a,b] y)",
        k=np.eye(20).reshape(1, 1, 20, 20) - np.eye(20)[::-1],
    )
    assert amp.convert(graph).report.verification.input_shapes == ({"x": (1, 1, 64, 64)},)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("x=99999999x64", "the limit is"),
        ("z=1x64", "unknown input 'z'"),
        ("x=1xN", "is no shape"),
        ("x=1x3", "expects"),
    ],
)
def test_bad_shapes_are_refused(shape, message):
    with pytest.raises(amp.InputError, match=message):
        amp.convert(mlp(), shape=shape)


def test_memory_does_not_grow_with_the_samples():
    def peak(count):
        random = np.random.default_rng(0)
        tracemalloc.start()
        amp.convert(mlp(), data=({"x": random.standard_normal((1000, 64), np.float32)} for _ in range(count)))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)
    assert peak(30) < 1.2 * peak(4)


def with_cache(total, past="past_sequence_length"):
    """It runs only if the mask is as long as the cache and the new tokens together."""
    return model(
        "k = MatMul(x, w) present = Concat<axis = 1>(past, k) f = Cast<to = 1>(mask) u = Unsqueeze(f, two) "
        "y = Concat<axis = 2>(present, u)",
        f'(float[batch,sequence_length,4] x, int64[batch,"{total}"] mask, float[batch,{past},4] past) '
        "=> (float[batch,T,5] y, float[batch,T,4] present)",
        two=[2],
    )


def made_up_lengths(graph, **options):
    shapes = amp.convert(graph, steps=0, **options).report.verification.input_shapes
    return [(shape["past"][1], shape["x"][1], shape["mask"][1]) for shape in shapes]


@pytest.mark.parametrize("total", ["past_sequence_length + sequence_length", "n"])
def test_made_up_inputs_are_a_prompt_on_an_empty_cache_and_then_single_steps(total):
    assert made_up_lengths(with_cache(total)) == [(0, 16, 16), (16, 1, 17)]


def test_given_shapes_settle_the_other_terms_of_a_sum():
    graph = with_cache("past_sequence_length + sequence_length")
    assert made_up_lengths(graph, shape=["past=1x7x4", "x=1x2x4"]) == [(7, 2, 9)]
    assert made_up_lengths(graph, shape=["mask=1x40", "x=1x2x4"]) == [(38, 2, 40)]
