"""A fast attention is right for some inputs. The others take a fallback, or give NaN if the user ruled them out."""

import numpy as np
import onnx
import pytest
from graphs import converted, error, low_ops, model, ops, relative_error, run, weights
from transformers_in_text import assert_same_results, attention, feeds, run_passes, two_layers

import amp
from amp.model import walk

DECODER = {"kv_heads": 2, "rotary": "computed", "past": True}


def takes_the_fast_way(prepared, sample):
    proto = prepared.view.model.to_proto()
    [guard] = {node.input[0] for node in proto.graph.node if node.op_type == "If"}
    proto.graph.output.append(onnx.helper.make_tensor_value_info(guard, onnx.TensorProto.BOOL, []))
    return bool(run(proto, sample)[-1])


@pytest.mark.parametrize("cross", [False, True])
def test_an_encoder_is_fast_for_exactly_the_masks_that_are_padded_on_the_right(cross):
    graph = two_layers(attention("padding, by arithmetic", cross=cross))
    prepared, sample = run_passes(graph, target="cuda"), feeds(graph, 2, 3 - 2 * cross)
    for bits in np.ndindex(2, 2, 2):
        sample["mask"][1] = bits
        assert takes_the_fast_way(prepared, sample) == (bits in ((1, 0, 0), (1, 1, 0), (1, 1, 1)))
        assert_same_results(graph, prepared, sample)


def test_a_decoder_is_fast_only_where_its_op_is_right():
    graph = attention("causal and padding", **DECODER)
    prepared, step = run_passes(graph, target="cuda"), feeds(graph, 2, 1)
    fast = [step, feeds(graph, 3, 5, before=0), feeds(graph, 1, 4)]
    others = [feeds(graph, 2, 4), feeds(graph, 2, 1, "left"), feeds(graph, 2, 5, "right", before=0)]
    others += [step | {"position_ids": step["position_ids"] + offset} for offset in ([[7], [7]], [[0], [-1]])]
    for sample in (*fast, *others):
        assert takes_the_fast_way(prepared, sample) == any(sample is each for each in fast)
        assert_same_results(graph, prepared, sample)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(("mask", "shape"), [("padding, by arithmetic", {}), ("causal and padding", DECODER)])
def test_both_ways_are_16_bit_and_right_with_one_copy_of_the_weights(mask, shape, dtype):
    graph = attention(mask, **shape)
    held_out = [feeds(graph, 2, 7, padding) for padding in ("left", "holes", "whole")]
    result = converted(graph, target="cuda", dtype=dtype, data=[feeds(graph, 1, 4)], eval_data=held_out, steps=0)
    assert result.report.verdict == "passed"
    assert sum("Attention" in op for op in low_ops(result.model)) == 2
    stored, original = (sum(each.nbytes for each in weights(proto).values()) for proto in (result.model, graph))
    assert stored < 0.52 * original


def test_the_fast_way_runs_nothing_that_only_the_fallback_needs():
    graph = two_layers(attention("position bias and padding"))
    assert "If" not in ops(run_passes(graph, target="cuda").view.model.proto)
    main = run_passes(two_layers(attention("causal and padding")), target="cuda").view.root.nodes
    assert not {"Clip", "Pad", "Split", "ReduceMax"} & {node.op for node in main}


def test_a_fault_in_the_fallback_fails_though_no_sample_takes_it():
    graph = attention("padding, by arithmetic")
    data = [feeds(graph, 2, 5)]
    result = converted(graph, target="cuda", data=data).model
    assert error(amp.verify(graph, result, data=data)) < 0.005
    fallback = next(node for node in walk.nodes(result.graph) if node.op_type == "MultiHeadAttention")
    next(given for given in fallback.attribute if given.name == "scale").f *= 2
    report = amp.verify(graph, result, data=data)
    assert report.verdict == "failed" and error(report) > 0.1


def test_a_fast_way_that_no_sample_takes_is_left_out():
    graph = attention("causal and padding", **DECODER)
    result = converted(graph, target="cuda", data=[feeds(graph, 2, 6, "left")], steps=0)
    assert (result.report.verdict, "If" in ops(result.model)) == ("passed", False)
    assert "Attention" in low_ops(result.model)


def test_a_row_that_is_masked_whole_cannot_reach_real_tokens_through_a_norm_over_time():
    graph = attention("a window and padding")
    graph.graph.node[-1].output[0] = "mixed_tokens"
    tail = model("over_time = ReduceMean(mixed_tokens, axis1) y = Sub(mixed_tokens, over_time)")
    graph.graph.node.extend(tail.graph.node)
    held = feeds(graph, 2, 24)
    held["mask"][0, 8:] = 0
    result = converted(graph, target="cuda", data=[feeds(graph, 2, 6)])
    assert relative_error(run(graph, held)[0][0, :8], run(amp.twin(result.model), held)[0][0, :8]) < 0.005


@pytest.mark.parametrize(
    ("mask", "shape", "padding", "broken"),
    [
        ("padding, by arithmetic", {}, "right", ["left", "holes", "whole"]),
        ("padding, by arithmetic", {"cross": True}, "right", ["left", "holes", "whole"]),
        ("padding, by arithmetic", {}, "none", ["right", "left"]),
        ("causal and padding", DECODER, "none", ["right", "left", "positions"]),
    ],
)
def test_an_input_that_breaks_the_stated_padding_gives_nan(mask, shape, padding, broken):
    graph = attention(mask, **shape)
    result = converted(graph, target="cuda", padding=padding, data=[feeds(graph, 1, 5)], steps=0)
    assert (result.report.verdict, "If" in ops(result.model)) == ("passed", False)
    for way in broken:
        sample = feeds(graph, 1, 5, way.replace("positions", "none"))
        if way == "positions":
            sample["position_ids"] += 1
        first, *caches = run(amp.twin(result.model), sample)
        assert np.isnan(first).all() and all(np.isnan(cache[:, :, -1]).all() for cache in caches)


def test_the_stated_padding_is_not_relied_on_where_nan_would_be_hidden():
    graph = attention("padding, by arithmetic")
    graph.graph.node[-1].output[0] = "signed"
    graph.graph.node.append(onnx.helper.make_node("Relu", ["signed"], ["y"]))
    assert_same_results(graph, run_passes(graph, target="cuda", padding="none"), feeds(graph, 2, 5, "left"))
