"""Attention is fused by structure, and then holds for inputs that no sample showed."""

import numpy as np
import onnx
import pytest
from graphs import converted, low_ops, model, ops, run
from transformers_in_text import MASKS, assert_same_results, attention, feeds, prepared

TARGETS = {
    "cuda": {"target": "cuda"},
    "cuda bf16": {"target": "cuda", "dtype": "bf16"},
    "no integer masks": {"target": "cuda", "kernels": {"integer_masks": False, "square_bias": False}},
    "tensorrt": {"target": "tensorrt", "opset": 23},
    "portable": {"opset": 23},
}
SHAPES = {
    "self": {},
    "split scale": {"split_scale": True},
    "cross": {"cross": True},
    "grouped and rotary": {"kv_heads": 2, "rotary": True},
    "past": {"past": True},
    "decoder": {"kv_heads": 2, "rotary": True, "past": True},
}


def forms(draft):
    return [fused.form for fused in draft.fused if fused.kind == "attention"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_mask_is_fused_and_gives_the_same_results(shape, target):
    for mask in MASKS:
        graph = attention(mask, **SHAPES[shape])
        draft = prepared(graph, **TARGETS[target])
        assert "Softmax" not in ops(draft.view.model.proto), (mask, draft.unfused)
        assert_same_results(graph, draft, feeds(graph, 1, 1))
        assert_same_results(graph, draft, feeds(graph, 3, 6, "right"))


@pytest.mark.parametrize("options", [{}, TARGETS["cuda"], TARGETS["no integer masks"], TARGETS["portable"]], ids=str)
@pytest.mark.parametrize("shape", ["self", "cross", "decoder"])
def test_a_row_that_is_masked_whole_is_exact_or_reported(shape, options):
    for mask in [mask for mask in MASKS if "mask," in MASKS[mask]]:
        graph = attention(mask, **SHAPES[shape])
        quick, exact = prepared(graph, **options), prepared(graph, exact_rows=True, **options)
        for sample in (feeds(graph, 2, 5, "whole"), feeds(graph, 2, 5, "left", before=0)):
            assert_same_results(graph, exact, sample, 2e-3)  # -1e4 itself leaves a score only three decimals
            if any("whose keys are all masked" in note for note in quick.notes):
                assert np.isfinite(run(quick.view.model.to_proto(), sample)[0]).all()
            else:
                assert_same_results(graph, quick, sample, 2e-3)


@pytest.mark.parametrize(
    ("mask", "options", "form"),
    [
        ("none", {}, "com.microsoft.Attention"),
        ("padding, by arithmetic", {}, "com.microsoft.Attention (key mask)"),
        ("causal", {}, "com.microsoft.Attention (causal)"),
        ("causal and padding", {}, "com.microsoft.Attention (causal, key mask)"),
        ("a window", {}, "com.microsoft.Attention (bias)"),
        ("padding, filled", {"cross": True}, "com.microsoft.MultiHeadAttention (biases, key mask)"),
        ("causal", {"past": True}, "com.microsoft.MultiHeadAttention (biases, cache, causal)"),
    ],
)
def test_a_mask_stays_as_small_as_it_can(mask, options, form):
    assert forms(prepared(attention(mask, **options), target="cuda")) == [form]


@pytest.mark.parametrize("mask", MASKS)
def test_the_default_target_stays_portable_with_its_scores_in_16_bits(mask):
    graph = attention(mask)
    held_out = [feeds(graph, 2, 7, padding) for padding in ("right", "left", "whole")]
    result = converted(graph, data=feeds(graph, 2, 4), eval_data=held_out)
    assert result.report.verdict == "passed"
    assert [(entry.domain, entry.version) for entry in result.model.opset_import] == [("", 18)]
    assert "Softmax" in low_ops(result.model)
    assert "--opset 23" in result.report.unfused[0].reason


def test_tensorrt_gets_standard_ops_only():
    draft = prepared(attention("causal and padding", **SHAPES["decoder"]), **TARGETS["tensorrt"])
    assert {node.domain for node in draft.view.model.proto.graph.node} == {""}
    assert forms(draft) == ["Attention (four axes, bias)"]


def test_weights_that_are_an_output_stay_computed():
    graph = attention()
    graph.graph.output.append(onnx.helper.make_tensor_value_info("shares", onnx.TensorProto.FLOAT, [None] * 4))
    draft = prepared(graph, target="cuda")
    assert [unfused.reason for unfused in draft.unfused] == ["its inner tensor 'shares' is read elsewhere"]
    assert_same_results(graph, draft, feeds(graph, 2, 5))


def test_attention_inside_a_branch_is_fused():
    graph = attention("causal and padding")
    nodes = list(graph.graph.node)
    nodes[-1].output[0] = "inner"
    result = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ("inner", "other")]
    branches = {
        "then_branch": onnx.helper.make_graph(nodes, "then", [], result[:1]),
        "else_branch": onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["other"])], "else", [], result[1:]),
    }
    choice = onnx.helper.make_node("If", ["use"], ["y"], **branches)
    graph.graph.ClearField("node")
    graph.graph.node.append(choice)
    sample = feeds(graph, 2, 5, "right") | {"use": np.array(True)}
    graph.graph.input.append(onnx.helper.make_tensor_value_info("use", onnx.TensorProto.BOOL, []))
    draft = prepared(graph, target="cuda")
    assert "Softmax" not in ops(draft.view.model.proto)
    assert_same_results(graph, draft, sample)


def test_samples_with_rows_masked_whole_get_the_exact_form():
    graph = attention("causal and padding")
    result = converted(graph, target="cuda", data=[feeds(graph, 2, 6, "left")])
    assert result.report.verdict == "passed"
    assert ["exact rows" in form for form in forms(result.report)] == [True]


def test_no_fuse_leaves_every_node():
    graph = attention("causal and padding")
    result = converted(graph, target="cuda", fuse=False, verify=False)
    assert [op for op in ops(result.model) if op != "Cast"] == [op for op in ops(graph) if op != "Cast"]


def test_a_plan_replays_its_fusions(tmp_path):
    graph = attention("causal and padding", **SHAPES["decoder"])
    first = converted(graph, target="cuda", verify=False, save_plan=tmp_path / "plan.json")
    assert "MultiHeadAttention" in ops(first.model)
    assert converted(graph, plan=tmp_path / "plan.json", verify=False).model == first.model


def test_attention_is_still_found_after_the_opset_was_raised_past_12():
    body = "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) a = Softmax<axis = 3>(s) y = MatMul(a, k)"
    graph = model(body, "(float[batch,2,length,8] q, float[batch,2,keys,8] k) => (float[batch,2,length,8] y)", 11)
    draft = prepared(graph, opset=23)
    assert ops(draft.view.model.proto) == ["Attention"]
    assert_same_results(graph, draft, feeds(graph, 2, 5))
