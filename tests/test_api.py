"""The functions as a Python programmer meets them."""

import inspect

import ml_dtypes
import numpy as np
import pytest
from graphs import mlp, model, samples

import amp
from amp.settings import options_for


@pytest.mark.parametrize("command", ["convert", "verify", "inspect"])
def test_each_option_is_a_keyword_with_a_type(command):
    parameters = inspect.signature(getattr(amp, command), eval_str=True).parameters.values()
    keywords = {
        each.name for each in parameters if each.kind is each.KEYWORD_ONLY and each.annotation is not each.empty
    }
    options = {name for name, option in options_for(command).items() if option.is_keyword}
    assert keywords == options - ({"strict"} if command == "verify" else set())


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ("float16", "fp16"),
        (np.float16, "fp16"),
        (np.dtype("f2"), "fp16"),
        ("bfloat16", "bf16"),
        (ml_dtypes.bfloat16, "bf16"),
    ],
)
def test_a_dtype_by_its_other_names(given, dtype):
    assert amp.convert(mlp(), dtype=given, verify=False).report.dtype == dtype


def test_a_result_prints_as_its_summary():
    result = amp.convert(mlp(), data=samples(mlp(), 3))
    assert str(result) == repr(result) == str(result.report)
    assert str(result).splitlines()[0].endswith("is fit to ship: fp16, emulated on 3 samples")


def test_no_bytes_are_given_where_sizes_depend_on_the_data():
    body = "p = MatMul(x, w) r = Relu(p) at = NonZero(r) f = Cast<to = 1>(at) y = Sqrt(f)"
    graph = model(body, "(float[2,4] x) => (float[2,N] y)")
    assert amp.inspect(graph).traffic.bytes_moved is None
    assert amp.inspect(mlp(), data=samples(mlp())).traffic.bytes_moved > 0
