"""Attention is fused by structure, and then holds for inputs that no sample showed."""

import numpy as np
import onnx
import pytest
from graphs import converted, low_ops, model, ops, weights
from transformers_in_text import LOWEST, MASKS, assert_same_results, attention, feeds, run_passes

from amp.graph.assumptions import Assumed, Assumption
from amp.graph.patterns.fused_attention import GROUPED, MULTI_HEAD

TARGETS = {
    "cuda": {"target": "cuda"},
    "cuda bf16": {"target": "cuda", "dtype": "bf16"},
    "cuda at its own opset": {"target": "cuda", "opset": 18},
    "four axes": {"opset": 23, "kernels": {"split_heads": True}},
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


def forms(prepared):
    return [fused.form for fused in prepared.fused if fused.kind == "attention"]


@pytest.mark.parametrize(
    ("shape", "target"),
    [
        *((shape, "cuda") for shape in SHAPES),
        ("self", "cuda bf16"),
        ("past", "cuda at its own opset"),
        ("decoder", "cuda at its own opset"),
        ("decoder", "four axes"),
        ("split scale", "portable"),
    ],
)
def test_every_mask_is_fused_and_gives_the_same_results(shape, target):
    for mask in MASKS:
        graph = attention(mask, **SHAPES[shape])
        prepared = run_passes(graph, **TARGETS[target])
        assert "Softmax" not in ops(prepared.view.model.proto), (mask, prepared.unfused)
        assert_same_results(graph, prepared, feeds(graph, 1, 1))
        assert_same_results(graph, prepared, feeds(graph, 3, 6, "right"))


@pytest.mark.parametrize("options", [{}, TARGETS["cuda"], TARGETS["cuda bf16"], TARGETS["portable"]], ids=str)
@pytest.mark.parametrize("shape", ["self", "cross", "decoder"])
def test_every_position_is_the_originals_even_in_a_row_that_is_masked_whole(shape, options):
    for mask in [mask for mask in MASKS if "mask," in MASKS[mask]]:
        graph = attention(mask, **SHAPES[shape])
        prepared = run_passes(graph, **options)
        for padding, before in (("whole", 3), ("left", 0), ("holes", 2)):
            # -1e4 itself leaves a score only three decimals
            assert_same_results(graph, prepared, feeds(graph, 2, 5, padding, before), 2e-3)


@pytest.mark.parametrize(
    ("mask", "shape", "padding", "form"),
    [
        ("none", "self", "any", "com.microsoft.Attention"),
        ("causal", "self", "any", "com.microsoft.Attention (causal)"),
        ("padding, by arithmetic", "self", "any", "com.microsoft.Attention (lengths, with a fallback)"),
        ("padding, by arithmetic", "self", "right", "com.microsoft.Attention (lengths)"),
        ("padding, filled", "self", "none", "com.microsoft.Attention (unpadded)"),
        ("causal and padding", "self", "any", "com.microsoft.Attention (causal, unpadded, with a fallback)"),
        ("causal and padding", "self", "right", "Attention (bias, aligned)"),
        ("causal and padding", "self", "none", "com.microsoft.Attention (causal, unpadded)"),
        ("padding, by arithmetic", "cross", "any", f"{MULTI_HEAD} (biases, lengths, with a fallback)"),
        ("padding, by arithmetic", "cross", "right", f"{MULTI_HEAD} (biases, lengths)"),
        ("causal", "past", "any", f"{MULTI_HEAD} (packed, biases, cache, causal)"),
        ("two triangles", "past", "any", f"{MULTI_HEAD} (packed, biases, cache, causal)"),
        (
            "causal and padding",
            "decoder",
            "any",
            f"{GROUPED} (packed, rotary, cache, causal, unpadded, with a fallback)",
        ),
        ("position bias and padding", "decoder", "none", "Attention (packed, rotary, cache, bias, aligned)"),
    ],
)
def test_the_lowering_follows_the_mask_and_the_padding(mask, shape, padding, form):
    graph = attention(mask, **SHAPES[shape])
    prepared = run_passes(graph, target="cuda", padding=padding)
    assert forms(prepared) == [form]
    assert_same_results(graph, prepared, feeds(graph, 1, 6, "none" if padding == "none" else "right"))


@pytest.mark.parametrize("mask", ["causal and padding", "a window and padding"])
@pytest.mark.parametrize("rotary", ["computed", "stored"])
@pytest.mark.parametrize("past", [True, False])
def test_an_unpadded_decoder_is_one_product_and_one_op(mask, rotary, past):
    graph = attention(mask, kv_heads=2, rotary=rotary, past=past)
    prepared = run_passes(graph, target="cuda", padding="none")
    made = ops(prepared.view.model.proto)
    assert (made.count("MatMul"), made.count("GroupQueryAttention")) == (2, 1)
    assert not {"Transpose", "RotaryEmbedding", "If"} & set(made)
    for batch, length, before in ((2, 5, 0), (2, 1, 7), (1, 4, 3)):
        assert_same_results(graph, prepared, feeds(graph, batch, length, before=before))


@pytest.mark.parametrize(
    "cut",
    [
        "q_f, k_f, v_f = Split<axis = 2>(qkv, widths)",
        "q_f = Slice(qkv, axis0, at64, axis2) k_f = Slice(qkv, at64, at96, axis2) v_f = Slice(qkv, at96, at128, axis2)",
        "q_f = Slice(qkv, axis0, at64, axis2) v_f = Slice(qkv, at64, at96, axis2) k_f = Slice(qkv, at96, at128, axis2)",
    ],
    ids=["Split", "Slices", "values first"],
)
def test_a_product_that_the_model_has_packed_goes_to_the_op_uncut_if_it_is_in_order(cut):
    graph = attention("causal", **SHAPES["decoder"])
    stored = {"wqkv": np.hstack([weights(graph)[name] for name in ("wq", "wk", "wv")]), "widths": [64, 32, 32]}
    front = model(f"qkv = MatMul(x, wqkv) {cut}", **stored, at64=[64], at96=[96], at128=[128]).graph
    nodes = [*front.node, *(node for node in graph.graph.node if node.output[0][1:] not in ("_p", "_f"))]
    graph.graph.ClearField("node")
    graph.graph.node.extend(nodes)
    graph.graph.initializer.extend(front.initializer)
    prepared = run_passes(graph, target="cuda", padding="none")
    fused = next(node for node in prepared.view.nodes if node.op.endswith("GroupQueryAttention"))
    assert (fused.inputs[0] == "qkv") == (cut.index("k_f") < cut.index("v_f"))
    assert_same_results(graph, prepared, feeds(graph, 1, 4))


@pytest.mark.parametrize(("padding", "op"), [("right", "Attention"), ("none", "GroupQueryAttention")])
def test_a_soft_cap_goes_into_an_op_that_has_one(padding, op):
    graph = attention("causal and padding", softcap=True)
    prepared = run_passes(graph, target="cuda", padding=padding)
    assert [node.op_type for node in prepared.view.model.proto.graph.node if "Attention" in node.op_type] == [op]
    assert_same_results(graph, prepared, feeds(graph, 2, 6))


def test_the_opset_is_raised_only_where_attention_gains_by_it():
    def opset(shape, **options):
        return run_passes(attention("causal and padding", **SHAPES[shape]), **options).view.model.opset

    assert opset("decoder", target="cuda") == 23
    assert opset("decoder", target="cuda", padding="none") == 18
    assert opset("decoder", target="cuda", opset=18) == 18
    assert opset("self", target="cuda") == 18
    assert opset("decoder") == 18


@pytest.mark.parametrize("options", [TARGETS["cuda"], TARGETS["portable"]], ids=str)
def test_a_mask_may_broadcast_along_any_axis(options):
    body = "t = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(x, t) m = Add(s, mask) a = Softmax(m) y = MatMul(a, x)"
    graph = model(body, "(float[batch,2,length,8] x, float[a,b,c,d] mask) => (float[batch,2,length,8] y)")
    prepared, random = run_passes(graph, **options), np.random.default_rng(0)
    assert "Softmax" not in ops(prepared.view.model.proto)
    for shape in ((1, 1, 1, 1), (3, 1, 1, 5), (1, 2, 5, 1), (3, 2, 5, 5)):
        sample = {"x": random.standard_normal((3, 2, 5, 8), np.float32), "mask": random.random(shape, np.float32)}
        assert_same_results(graph, prepared, sample)


@pytest.mark.parametrize("queries", [100, 96])
def test_a_bias_is_aligned_for_the_kernel_that_the_queries_select(queries):
    graph = attention("position bias and padding", cross=True)
    for value in (graph.graph.input[0], graph.graph.output[0]):
        value.type.tensor_type.shape.dim[1].dim_value = queries
    prepared = run_passes(graph, target="cuda", opset=18)
    assert forms(prepared) == [f"{MULTI_HEAD} (bias, aligned)"]
    assert ops(prepared.view.model.proto).count("Pad") == 3 + (queries == 100)
    assert_same_results(graph, prepared, feeds(graph, 2, 5, "whole"), 1e-4)


def test_fused_attention_states_that_it_takes_no_empty_input():
    assert Assumption(Assumed.NOT_EMPTY) in run_passes(attention(), opset=23).record.assumes


def test_a_fill_that_is_scaled_afterwards_still_gives_an_empty_row_equal_weights():
    graph = attention("padding, filled")
    fill = next(node for node in graph.graph.node if node.op_type == "Where")
    scaling = next(node for node in graph.graph.node if node.op_type == "Div")
    fill.input[1:], fill.output[0] = ["product", "mild"], "filled"
    scaling.input[0], scaling.output[0] = "filled", "masked"
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(-1e4), "mild"))
    assert_same_results(graph, run_passes(graph, target="cuda"), feeds(graph, 2, 5, "whole"))


def test_a_bias_that_grows_with_the_length_keeps_its_digits():
    """As in MPT, every query gets the last one's bias, so an early query sees only large values."""
    graph = attention("alibi from the end")
    long = feeds(graph, 1, 600)
    result = converted(graph, target="cuda", data=[feeds(graph, 2, 5)], eval_data=[long], tolerance=0.003)
    assert result.report.verdict == "passed"
    assert "Attention" in [op.rpartition(".")[2] for op in low_ops(result.model)]


def encoder_and_decoder(layers):
    """Self-attention over `memory`, whose result every layer of cross-attention reads."""
    random, weights = np.random.default_rng(1), {"heads": [0, 0, 2, 8], "flat": [0, 0, 16], "axes": [1, 2]}
    body = "u = Unsqueeze(mask, axes) f = Cast<to = 1>(u) off = Sub(one, f) added = Mul(off, lowest) "
    wiring = [("memory", "memory", "encoded"), *((f"x{n or ''}", "encoded", f"x{n + 1}") for n in range(layers))]
    for queries, keys, result in wiring:
        for part, source, order in (("q", queries, "2, 1, 3"), ("k", keys, "2, 3, 1"), ("v", keys, "2, 1, 3")):
            name = f"{result}_{part}"
            weights |= {f"{name}w": random.standard_normal((16, 16)) / 4, f"{name}b": random.standard_normal(16)}
            body += f"{name}p = MatMul({source}, {name}w) {name}a = Add({name}p, {name}b) "
            body += f"{name}r = Reshape({name}a, heads) {name} = Transpose<perm = [0, {order}]>({name}r) "
        body += "@s = MatMul(@_q, @_k) @m = Add(@s, added) @p = Softmax(@m) @o = MatMul(@p, @_v) ".replace("@", result)
        body += "@t = Transpose<perm = [0, 2, 1, 3]>(@o) @ = Reshape(@t, flat) ".replace("@", result)
    inputs = "float[batch,length,16] x, float[rows,keys,16] memory, int64[rows,keys] mask"
    return model(body, f"({inputs}) => (float[batch,length,16] x{layers})", **weights, one=1.0, lowest=LOWEST)


@pytest.mark.parametrize("layers", [1, 3])
def test_an_empty_encoder_input_changes_no_token_of_the_decoder(layers):
    graph = encoder_and_decoder(layers)
    prepared = run_passes(graph, target="cuda")
    assert ops(prepared.view.model.proto).count("Split") == 1 + 2 * (layers > 1)  # for the fast way and the fallback
    sample = feeds(graph, 3, 4, "whole")
    assert_same_results(graph, prepared, sample, 1e-4)
    for row in (0, 1):  # one encoder row under three beams
        assert_same_results(graph, prepared, sample | {name: sample[name][[row]] for name in ("memory", "mask")}, 1e-4)


def test_cached_encoder_keys_are_not_copied_for_the_sake_of_a_mask_that_is_only_expanded():
    body = """u = Unsqueeze(mask, axes) size = Shape<start = 2, end = 3>(q) shape = Concat<axis = 0>(size, ones)
        wide = Expand(u, shape) kept = Cast<to = 9>(wide) added = Where(kept, zero, lowest)
        t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) m = Add(s, added) a = Softmax(m) y = MatMul(a, k)"""
    inputs = "float[batch,2,length,8] q, float[rows,2,keys,8] k, int64[rows,keys] mask"
    graph = model(body, f"({inputs}) => (float[batch,2,length,8] y)", axes=[1, 2], ones=[1], zero=0.0, lowest=LOWEST)
    prepared, sample = run_passes(graph, target="cuda"), feeds(graph, 3, 4, "whole")
    assert {node.op for node in prepared.view.readers["k"]} <= {MULTI_HEAD, "Shape", "Pad"}  # the fallback pads
    for rows in ([0, 1, 2], [0], [1]):
        assert_same_results(graph, prepared, sample | {name: sample[name][rows] for name in ("k", "mask")})


def quantised(graph):
    """With random 4-bit weights in each product that has stored ones."""
    random, stored = np.random.default_rng(0), {tensor.name: tensor for tensor in graph.graph.initializer}
    for node in [node for node in graph.graph.node if node.op_type == "MatMul" and node.input[1] in stored]:
        rows, columns = stored[node.input[1]].dims
        parts = {
            "bits": random.integers(0, 256, (columns, rows // 16, 8), np.uint8),
            "scales": random.uniform(0.01, 0.04, columns * rows // 16).astype(np.float32),
            "zeros": random.integers(0, 256, (columns, rows // 32), np.uint8),
        }
        graph.graph.initializer.remove(stored[node.input[1]])
        node.input[1:] = [f"{node.input[1]}_{part}" for part in parts]
        graph.graph.initializer.extend(map(onnx.numpy_helper.from_array, parts.values(), node.input[1:]))
        made = onnx.helper.make_node("MatMulNBits", node.input, node.output, K=rows, N=columns, block_size=16)
        node.CopyFrom(made)
        node.domain = "com.microsoft"
    graph.opset_import.add(domain="com.microsoft", version=1)
    return graph


@pytest.mark.parametrize(("shape", "padding"), [("self", "any"), ("decoder", "any"), ("decoder", "none")])
def test_four_bit_projections_are_packed(shape, padding):
    graph = quantised(attention("causal and padding", **SHAPES[shape]))
    prepared = run_passes(graph, target="cuda", padding=padding)
    assert ops(prepared.view.model.proto).count("MatMulNBits") == 2
    assert_same_results(graph, prepared, feeds(graph, 1, 5))


def test_a_packed_weight_is_read_a_band_at_a_time(monkeypatch):
    monkeypatch.setattr("amp.prepare.fusions.attention.packing._BAND_BYTES", 3000)
    graph = attention("causal and padding", **SHAPES["decoder"])
    packed = run_passes(graph, target="cuda", padding="none").view.model
    tensor = next(tensor for tensor in packed.proto.graph.initializer if tensor.name == "wq_qkv")
    assert max(map(len, packed.blob(tensor).chunks())) <= 3000
    assert np.array_equal(packed.array(tensor), np.hstack([weights(graph)[name] for name in ("wq", "wk", "wv")]))


@pytest.mark.parametrize("padding", ["any", "none"])
def test_a_merged_decoder_stores_its_packed_weight_once(padding):
    graph = attention("causal and padding", **SHAPES["decoder"])
    branches = {}
    for key, layer in (("then_branch", graph), ("else_branch", attention("causal and padding", kv_heads=2))):
        nodes = layer.graph.node
        made = {name for node in nodes for name in node.output}
        for names in [names for node in nodes for names in (node.input, node.output)]:
            names[:] = [f"{key}_{name}" if name in made else name for name in names]
        result = onnx.helper.make_tensor_value_info(f"{key}_y", onnx.TensorProto.FLOAT, None)
        branches[key] = onnx.helper.make_graph(nodes, key, [], [result])
    graph.graph.ClearField("node")
    del graph.graph.output[1:]
    graph.graph.node.append(onnx.helper.make_node("If", ["use_cache"], ["y"], **branches))
    steps = [feeds(graph, 1, 4, before=3) | {"use_cache": np.array(True)}]
    steps.append(feeds(graph, 2, 4, before=0) | {"use_cache": np.array(False)})
    graph.graph.input.append(onnx.helper.make_tensor_value_info("use_cache", onnx.TensorProto.BOOL, []))
    prepared = run_passes(graph, target="cuda", padding=padding)
    assert "Softmax" not in ops(prepared.view.model.proto)
    assert sorted(name for name in weights(prepared.view.model.to_proto()) if name.startswith("w")) == ["wo", "wq_qkv"]
    for sample in steps:
        assert_same_results(graph, prepared, sample)


@pytest.mark.parametrize("mask", ["padding, mild", "padding, filled", "two that add up", "position bias and padding"])
def test_the_default_target_stays_portable_with_its_scores_in_16_bits(mask):
    graph = attention(mask)
    held_out = [feeds(graph, 2, 7, padding) for padding in ("right", "left", "whole")]
    result = converted(graph, data=feeds(graph, 2, 4), eval_data=held_out)
    assert result.report.verdict == "passed"
    assert [(entry.domain, entry.version) for entry in result.model.opset_import] == [("", 18)]
    assert "Softmax" in low_ops(result.model)
    assert "--opset 23" in result.report.unfused[0].reason


def test_a_target_may_want_four_axes_and_no_cache():
    prepared = run_passes(attention("causal and padding", **SHAPES["decoder"]), **TARGETS["four axes"])
    assert {node.domain for node in prepared.view.model.proto.graph.node} == {""}
    assert forms(prepared) == ["Attention (four axes, bias)"]


def test_weights_that_are_an_output_stay_computed():
    graph = attention()
    graph.graph.output.append(onnx.helper.make_tensor_value_info("shares", onnx.TensorProto.FLOAT, [None] * 4))
    prepared = run_passes(graph, target="cuda")
    assert [unfused.reason for unfused in prepared.unfused] == ["its inner tensor 'shares' is read elsewhere"]
    assert_same_results(graph, prepared, feeds(graph, 2, 5))


def test_no_fuse_leaves_every_node():
    graph = attention("causal and padding")
    result = converted(graph, target="cuda", fuse=False, verify=False)
    assert [op for op in ops(result.model) if op != "Cast"] == [op for op in ops(graph) if op != "Cast"]


def test_a_plan_replays_its_fusions(tmp_path):
    graph = attention("causal and padding", **SHAPES["decoder"])
    first = converted(graph, target="cuda", verify=False, save_plan=tmp_path / "plan.json")
    assert "Attention" in ops(first.model)
    assert converted(graph, plan=tmp_path / "plan.json", verify=False).model == first.model


def test_attention_is_still_found_after_the_opset_was_raised_past_12():
    body = "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) a = Softmax<axis = 3>(s) y = MatMul(a, k)"
    graph = model(body, "(float[batch,2,length,8] q, float[batch,2,keys,8] k) => (float[batch,2,length,8] y)", 11)
    prepared = run_passes(graph, opset=23)
    assert forms(prepared) == ["Attention"]
    assert_same_results(graph, prepared, feeds(graph, 2, 5))
