"""The ways in which converters fail their users, one small graph each."""

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import CASES, case, converted, low_ops, relative_error, run, samples

import amp

NAMES = [path.stem for path in CASES]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("name", NAMES)
def test_passes_on_inputs_that_calibration_did_not_see(name, dtype):
    model = case(name)
    result = converted(model, dtype=dtype, data=samples(model, 8), eval_data=samples(model, 16, seed=1))
    assert result.report.verdict == "passed"
    assert result.report.census.work_share == 1
    assert {"MatMul", "Gemm", "Conv"} & set(low_ops(result.model))
    assert [(v.name, v.type) for v in result.model.graph.input] == [(v.name, v.type) for v in model.graph.input]
    assert [(v.name, v.type) for v in result.model.graph.output] == [(v.name, v.type) for v in model.graph.output]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("name", NAMES)
def test_static_analysis_alone_saves_all_but_those_that_need_samples(name, dtype):
    model = case(name)
    result = converted(model, dtype=dtype, verify=False)
    needs_samples = name == "cancellation" or (name, dtype) == ("matmul_overflows", "fp16")
    assert amp.verify(model, result.model, data=samples(model, 8)).verdict == ("failed" if needs_samples else "passed")


@pytest.mark.parametrize("fuse_norms", [True, False])
@pytest.mark.parametrize("level", ["conservative", "balanced", "aggressive", "weights"])
@pytest.mark.parametrize("name", NAMES)
def test_loads_and_runs_in_plain_onnxruntime_at_every_level(name, level, fuse_norms):
    model = case(name)
    result = converted(model, level=level, fuse_norms=fuse_norms)
    sample = samples(model, 1, seed=5)[0]
    actual = onnxruntime.InferenceSession(result.model.SerializeToString()).run(None, sample)
    for expected, got in zip(run(model, sample), actual, strict=True):
        assert got.dtype == np.float32
        assert relative_error(expected, got) < 2e-2


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("name", NAMES)
def test_converting_twice_changes_nothing_more(name, dtype):
    model = case(name)
    once = converted(model, dtype=dtype).model
    twice = converted(once, dtype=dtype).model
    assert sorted(low_ops(twice)) == sorted(low_ops(once))
    assert len(twice.graph.node) == len(once.graph.node)
    assert amp.verify(model, twice, data=samples(model)).verdict == "passed"


@pytest.mark.parametrize("name", NAMES)
def test_the_same_input_gives_the_same_bytes_and_is_left_alone(name):
    model = case(name)
    before = model.SerializeToString()
    first, second = (converted(onnx.ModelProto.FromString(before)).model for _ in range(2))
    converted(model, dtype="bf16")
    assert first.SerializeToString() == second.SerializeToString()
    assert model.SerializeToString() == before
