"""What amp makes for CUDA loads and runs on the real provider, and its attention reaches a fused kernel."""

import numpy as np
import onnx
import pytest
from graphs import CASES, case, low_ops, ops, samples
from prepare.test_attention import SHAPES
from prepare.test_random_transformers import ANY, Transformer
from prepare.test_random_transformers import CASES as TRANSFORMERS
from rewrite.test_operator_cases import ALL_CASES, feeds_of, loadable_cases
from transformers_in_text import MASKS, attention, feeds, two_layers

import amp
from amp.model import walk

pytestmark = pytest.mark.own_environment
DTYPES = pytest.mark.parametrize("dtype", ["fp16", "bf16"])


def for_cuda(graph, dtype="fp16", **options):
    return amp.convert(graph, target="cuda", dtype=dtype, **{"verify": False} | options).model


def assert_fused(run, context=None):
    assert not run.throws, context
    assert run.attention and "MATH" not in run.attention, context


@DTYPES
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != "split scale"])
def test_every_mask_reaches_a_fused_kernel_at_an_odd_length(cards, shape, dtype):
    for mask in MASKS:
        graph = attention(mask, **SHAPES[shape])
        result = for_cuda(graph if "past" in SHAPES[shape] else two_layers(attention(mask, **SHAPES[shape])), dtype)
        unpadded, padded = feeds(graph, 1, 1, before=6), feeds(graph, 2, 7, "right")
        for sm, sample in [(86, unpadded), (86, padded), (90, unpadded), (75 if dtype == "fp16" else 90, padded)]:
            assert_fused(cards[sm].run(result, sample), (mask, sm))


@DTYPES
@pytest.mark.parametrize("seed", range(len(TRANSFORMERS)))
def test_every_random_transformer_runs_fused_with_every_padding(cards, seed, dtype):
    transformer = Transformer(TRANSFORMERS[seed][0], np.random.default_rng(seed))
    result = for_cuda(transformer.proto, dtype)
    for sizes in ANY:
        assert_fused(cards[86].run(result, transformer.feeds(*sizes)), sizes)


@pytest.mark.parametrize(
    ("mask", "shape", "padding"),
    [
        ("padding, by arithmetic", {}, "right"),
        ("padding, by arithmetic", {"cross": True}, "right"),
        ("padding, by arithmetic", {}, "none"),
        ("causal and padding", {"kv_heads": 2, "rotary": "computed", "past": True}, "none"),
        ("causal and padding", {"kv_heads": 2, "rotary": "stored", "past": True}, "none"),
        ("causal and padding", {"kv_heads": 2, "rotary": "computed", "past": True}, "right"),
    ],
)
def test_with_a_stated_padding_a_cuda_graph_can_capture_the_run(cards, mask, shape, padding):
    graph = attention(mask, **shape)
    result = for_cuda(graph, padding=padding)
    run = cards[86].run(result, feeds(graph, 1, 7))
    assert_fused(run)
    assert (run.memcpy_nodes, "If" in ops(result)) == (0, False)


def test_deciding_at_run_time_takes_one_copy_to_the_host(cards):
    graph = two_layers(attention("padding, by arithmetic"))
    assert cards[86].run(for_cuda(graph), feeds(graph, 2, 7, "right")).copies == {"to the host": 1}


@pytest.mark.parametrize("sm", [75, 86])
def test_lengths_never_reach_the_kernel_that_cuts_the_queries_too(cards, sm):
    graph = attention("padding, by arithmetic", cross=True)
    sample = feeds(graph, 2, 6, "right")
    sample["x"] = np.zeros_like(sample["memory"])
    assert cards[sm].run(for_cuda(graph, padding="right"), sample).attention == {"EFFICIENT_ATTENTION": 1}


@pytest.mark.parametrize("options", [{}, {"opset": 18}], ids=str)
def test_odd_heads_never_reach_the_kernel_that_loads_8_numbers_at_a_time(cards, options):
    graph = attention(cross=True)
    for tensor in graph.graph.initializer:
        if tensor.name in ("q_shape", "kv_shape", "root"):
            value = np.float32(2) if tensor.name == "root" else np.array([0, 0, 16, 4])
            tensor.CopyFrom(onnx.numpy_helper.from_array(value, tensor.name))
    run = cards[86].run(for_cuda(graph, **options), feeds(graph, 2, 6))
    assert not run.throws and "TRT_CROSS_ATTENTION" not in run.attention


@pytest.mark.parametrize("options", [{"opset": 18}, {"dtype": "bf16"}], ids=str)
def test_a_decoder_takes_a_very_long_cache(cards, options):
    graph = attention("causal and padding", kv_heads=2, past=True)
    for padding in ("none", "left"):
        assert_fused(cards[86].run(for_cuda(graph, **options), feeds(graph, 1, 1, padding, before=13000)))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("mask", "shape"), [("padding, by arithmetic", "self"), ("causal and padding", "decoder")])
def test_attention_stays_fused_with_quantised_weights(cards, mask, shape, bits):
    graph = attention(mask, **SHAPES[shape])
    result = for_cuda(graph, bits=bits, verify=True, data=[feeds(graph, 1, 9)], tolerance=0.5, steps=0)
    assert any(tensor.data_type in (onnx.TensorProto.UINT8, onnx.TensorProto.INT8) for tensor in walk.tensors(result))
    for padding in ("none", "left"):
        assert_fused(cards[86].run(result, feeds(graph, 1, 7, padding)))


@DTYPES
@pytest.mark.parametrize("name", [path.stem for path in CASES])
def test_every_small_case_runs(cards, name, dtype):
    graph = case(name)
    assert not cards[86].run(for_cuda(graph, dtype), samples(graph)[0]).throws


def test_every_operator_case_runs_if_its_original_does(cards):
    ran, broken = 0, []
    for each in loadable_cases():
        inputs, allowed = feeds_of(each), sorted({walk.op_name(node) for node in walk.nodes(each.model.graph)})
        if not all(
            isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiub" for value in inputs.values()
        ):
            continue  # the dry run binds only plain tensors
        for dtype in ("fp16", "bf16"):
            result = for_cuda(each.model, dtype, allow=allowed)
            if low_ops(result):
                ran += 1
                if (error := cards[86].run(result, inputs).throws) and not cards[86].run(each.model, inputs).throws:
                    broken.append((each.name, dtype, error[-120:]))
    assert broken == []
    assert ran > (1500 if ALL_CASES else 150)
