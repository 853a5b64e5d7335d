"""What holds for any graph and any lists."""

import itertools
import random

import numpy as np
import onnx
import pytest
from graphs import LOW, run
from onnx import AttributeProto, TensorProto, numpy_helper
from random_graphs import random_case

import amp
from amp.graph.types import tensor_type_of
from amp.graph.view import View
from amp.model import walk
from amp.model.load import load
from amp.plan.mincut import Cut
from amp.runtime.adapters import with_captured_casts_shielded

SEEDS = range(150)


def without_rounding(model):
    """Every 16-bit type simply replaced by fp32."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in walk.tensors(model):
        if tensor.data_type in LOW.values():
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for graph in walk.graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if (inner := tensor_type_of(value.type)) and inner.elem_type in LOW.values():
                inner.elem_type = TensorProto.FLOAT
        for given in (given for node in graph.node for given in node.attribute):
            if given.type == AttributeProto.INT and given.name == "to" and given.i in LOW.values():
                given.i = TensorProto.FLOAT
    return with_captured_casts_shielded(load(model)).to_proto()


@pytest.mark.parametrize("own_casts", [(), tuple(LOW.values())], ids=["fp32", "mixed"])
def test_the_result_is_valid_and_without_rounding_computes_the_original(own_casts):
    for seed in SEEDS:
        model, options, samples = random_case(seed, own_casts)
        result = amp.convert(model, verify=False, **options).model
        onnx.checker.check_model(result, full_check=True)
        for sample in samples:
            expected, actual = run(without_rounding(model), sample), run(without_rounding(result), sample)
            for first, second in zip(expected, actual, strict=True):
                np.testing.assert_array_equal(first, second, err_msg=f"seed {seed}")


def test_no_cast_is_redundant():
    made = 0
    for seed in SEEDS:
        model, options, _ = random_case(seed)
        view = View(load(amp.convert(model, verify=False, **options).model))
        before = {name for node in walk.nodes(model.graph) for name in node.output}
        casts = [node for node in view.nodes if node.op == "Cast" and node.proto.name.endswith("_Cast")]
        assert len({cast.inputs for cast in casts}) == len(casts), f"seed {seed}: a value is cast twice"
        for cast in casts:
            source, result = cast.inputs[0], cast.outputs[0]
            assert view.elem(source) != view.elem(result), seed
            assert result in view.readers or result in view.outputs, f"seed {seed}: nothing reads {result}"
            assert view.producer.get(source) not in casts, f"seed {seed}: a round trip"
            assert source not in view.constants, f"seed {seed}: a weight is cast at run time"
            made += result not in before
    assert made > len(SEEDS)


def test_the_whole_pipeline_passes_or_says_why_not():
    passed = 0
    for seed in SEEDS[:60]:
        model, options, samples = random_case(seed, tuple(LOW.values()))
        try:
            passed += amp.convert(model, data=samples, **options).report.verdict == "passed"
        except amp.VerificationError as error:
            assert not error.result.report.verification.faults, f"seed {seed}: {error}"
    assert passed > 45


def test_the_cut_costs_what_brute_force_finds():
    for seed in range(400):
        choices = random.Random(seed)
        count = choices.randint(1, 8)
        extra = [choices.randint(0, 6) for _ in range(count)]
        tensors = [
            (
                choices.sample(range(count), choices.randint(1, min(count, 4))),
                set(choices.sample([True, False], choices.choice([0, 0, 1]))),
                choices.randint(1, 9),
            )
            for _ in range(choices.randint(0, 14))
        ]
        cut = Cut()
        for cost in extra:
            cut.charge_fp32(cut.vertex(), cost)
        for ends, fixed, cost in tensors:
            cut.charge_unless_alike(ends, fixed, cost)

        def total(low, extra=extra, tensors=tensors):
            casts = sum(cost for ends, fixed, cost in tensors if len({low[end] for end in ends} | fixed) == 2)
            return casts + sum(cost for cost, is_low in zip(extra, low, strict=True) if not is_low), sum(low)

        assert total(cut.solve()[:count]) == min(map(total, itertools.product([True, False], repeat=count))), seed
