"""The kernel that an attention op gets on CUDA: what the report says of it, and what the twin makes of it."""

import numpy as np
import pytest
from graphs import LOW, converted, error, low_ops, model, reasons
from onnx import TensorProto
from transformers_in_text import attention, feeds

import amp
from amp.graph.view import View
from amp.model.load import load
from amp.policy.targets import load_target, shipped_targets

MULTI_HEAD = "com.microsoft.MultiHeadAttention"


@pytest.mark.parametrize(
    ("mask", "shape", "options", "lines"),
    [
        (
            "padding, by arithmetic",
            {},
            {},
            (
                "1 com.microsoft.Attention with lengths and starts, where the padding allows: "
                "from SM 75, memory-efficient",
                f"1 {MULTI_HEAD} with a bias, elsewhere: on SM 75 to 89, memory-efficient; from SM 90, cuDNN",
            ),
        ),
        (
            "causal and padding",
            {"kv_heads": 2, "past": True},
            {"padding": "right"},
            ("1 Attention with a bias: from SM 75, memory-efficient",),
        ),
        (
            "a window and padding",
            {"kv_heads": 2, "past": True},
            {"padding": "none"},
            ("1 com.microsoft.GroupQueryAttention: on SM 75 to 79, memory-efficient; from SM 80, flash",),
        ),
        (
            "none",
            {"cross": True},
            {"opset": 18},
            (
                f"1 {MULTI_HEAD}: on SM 75 to 79, TensorRT's cross-attention up to 128 keys (which throws from a batch "
                "of 12,288), otherwise memory-efficient; on SM 80 to 89, flash; from SM 90, cuDNN",
            ),
        ),
    ],
    ids=["guarded", "bias", "unpadded", "limited"],
)
def test_the_report_names_the_kernel_on_each_card(mask, shape, options, lines):
    assert converted(attention(mask, **shape), target="cuda", verify=False, **options).report.kernels == lines


def test_a_replay_does_without_an_op_that_now_stays_fp32_and_has_no_such_kernel(tmp_path):
    graph = attention("causal and padding", kv_heads=2, past=True)
    sample = feeds(graph, 1, 4)
    converted(graph, target="cuda", padding="none", data=[sample], steps=0, save_plan=tmp_path / "plan.json")
    sample["past_v"] *= 3e4
    [line] = converted(graph, plan=tmp_path / "plan.json", data=[sample], steps=0).report.kernels
    assert line.startswith("1 com.microsoft.MultiHeadAttention in fp32")


@pytest.mark.parametrize("past", [True, False])
def test_every_float_of_a_grouped_attention_has_the_type_of_its_queries(past):
    graph = attention("causal and padding", kv_heads=2, rotary="computed", past=past)
    result = converted(graph, target="cuda", padding="none", data=[feeds(graph, 1, 4)], steps=0)
    view = View(load(result.model))
    [node] = [node for node in view.nodes if node.op.endswith("GroupQueryAttention")]
    assert {view.elem(name) for name in (*node.inputs, *node.outputs) if name} == {LOW["fp16"], TensorProto.INT32}
    assert result.report.verdict == "passed"


def test_a_target_without_rules_names_no_kernel():
    assert converted(attention(), opset=23, verify=False).report.kernels == ()


@pytest.mark.parametrize(("root", "expected"), [(4, [MULTI_HEAD]), (2, ["Attention"])])
def test_no_lowering_can_reach_the_kernel_that_ignores_the_scale(root, expected):
    graph = attention(cross=True)
    for value in (*graph.graph.input, *graph.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 2
    next(tensor for tensor in graph.graph.initializer if tensor.name == "root").raw_data = np.float32(root).tobytes()
    result = converted(graph, target="cuda", data=[feeds(graph, 2, 5)])
    assert [op for op in low_ops(result.model) if "Attention" in op] == expected


def test_a_target_of_version_3_still_names_a_kernel_that_ignores_the_scale(tmp_path):
    rule = f'[[fusion.kernels]]\nname = "old"\nops = ["{MULTI_HEAD}"]\nignores_scale = true'
    (tmp_path / "old.toml").write_text(f"format = 3\n{rule}")
    assert load_target(tmp_path / "old.toml").fusion.kernels[0].wrong_with == {"own scale"}


@pytest.mark.parametrize(
    ("node", "dtype", "release"), [("Pad(a, pads)", "fp16", "1.23"), ("Pad(a, pads)", "bf16", "1.32")]
)
def test_the_oldest_runtime_follows_from_the_kernels_that_each_release_has(node, dtype, release):
    graph = model(f"a = MatMul(x, w) b = {node} y = MatMul(b, w)", pads=[0, 1, 0, -1])
    assert converted(graph, target="cuda", dtype=dtype).report.oldest_onnxruntime == release


def test_a_node_that_the_kernel_refuses_stays_fp32():
    body = 'a = MatMul(x, w) s = ScatterND<reduction = "max">(a, rows, a) y = MatMul(s, w)'
    graph = model(body, rows=[[1], [1]])
    assert "refuses reduction = max" in reasons(converted(graph, target="cuda", dtype="bf16", allow="ScatterND"))["s"]
    assert "ScatterND" in low_ops(converted(graph, target="cuda", allow="ScatterND").model)


def large_scores(node, opset=17):
    """The product of queries and keys is 82,944, and 10,368 after its scale."""
    inputs = "float[1,8,64] q, float[1,8,64] k, float[1,8,64] v, int32[1,8] mask"
    random = np.random.default_rng(0)
    sample = {"q": np.full((1, 8, 64), 36, np.float32), "v": random.standard_normal((1, 8, 64), np.float32)}
    sample |= {"k": sample["q"], "mask": np.ones((1, 8), np.int32)}
    return model(node, f"({inputs}) => (float[1,8,64] y)", opset), sample


@pytest.mark.parametrize(
    ("node", "overflows"),
    [
        (f'y = {MULTI_HEAD}<num_heads = 1>(q, k, v, "", mask)', True),
        (f"y = {MULTI_HEAD}<num_heads = 1>(q, k, v)", True),
        (f"y = {MULTI_HEAD}<num_heads = 1, unidirectional = 1>(q, k, v)", False),
        ("y = Attention<q_num_heads = 1, kv_num_heads = 1>(q, k, v)", False),
    ],
    ids=["unfused", "TensorRT's", "flash", "standard"],
)
def test_scores_before_their_scale_count_only_where_a_kernel_stores_them(node, overflows):
    graph, sample = large_scores(node, 23)
    result = converted(graph, target="cuda", data=[sample], level="aggressive")
    assert result.report.verdict == "passed"
    assert ("inside it reaches 8.3e4" in reasons(result).get("y", "")) == overflows


def test_the_twin_sums_in_fp16_where_an_older_card_does():
    random = np.random.default_rng(0)
    sample = {name: 2 * random.standard_normal((1, 64, 64), np.float32) for name in "qkv"}
    io = "(float[1,64,64] q, float[1,64,64] k, float[1,64,64] v) => (float[1,64,64] y)"
    nodes = (f"y = {MULTI_HEAD}<num_heads = 1>(q, k, v)", "y = Attention<q_num_heads = 1, kv_num_heads = 1>(q, k, v)")
    in_fp16, in_fp32 = (
        error(converted(model(node, io, 23), target="cuda", data=[sample], level="aggressive").report) for node in nodes
    )
    assert in_fp16 > 1.3 * in_fp32


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('refuses = ["bias"]', 'refuses = ["mask"]', "unknown word in refuses 'mask'"),
        ("head_multiple = 8", "head_multiple = 0", "must be positive"),
        ('scores = "16-bit"', 'scores = "half"', "unknown scores 'half'"),
        ('name = "cuDNN"', "", "a table with a name and ops"),
    ],
)
def test_a_faulty_rule_is_named(tmp_path, old, new, cause):
    (tmp_path / "own.toml").write_text(shipped_targets()["cuda"].read_text().replace(old, new, 1))
    with pytest.raises(amp.InputError, match=cause):
        load_target(tmp_path / "own.toml")
