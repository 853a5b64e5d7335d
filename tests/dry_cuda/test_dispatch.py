"""The rules in cuda.toml name the kernel that the provider picks."""

from itertools import product

import numpy as np
import pytest
from graphs import LOW, model

from amp.graph.patterns.fused_attention import GROUPED, JOINED, MULTI_HEAD, STANDARD, Trait, read_call
from amp.graph.view import View
from amp.model.load import load
from amp.policy.dispatch import routes
from amp.policy.targets import load_target

pytestmark = pytest.mark.own_environment

KERNELS = load_target("cuda").fusion.kernels
PROVIDERS_NAMES = {
    "cuDNN": {"CUDNN_FLASH_ATTENTION"},
    "flash": {"FLASH_ATTENTION"},
    "TensorRT's cross-attention": {"TRT_CROSS_ATTENTION"},
    "TensorRT's": {"TRT_FUSED_ATTENTION", "TRT_FLASH_ATTENTION"},
    "memory-efficient": {"EFFICIENT_ATTENTION"},
    "unfused": {"MATH"},
}
CONDITIONS = {
    "": lambda queries, keys: True,
    "above 512 tokens": lambda queries, keys: queries > 512,
    "above 384 tokens": lambda queries, keys: queries > 384,
    "up to 128 keys": lambda queries, keys: keys <= 128,
    "from 256 tokens": lambda queries, keys: max(queries, keys) >= 256,
    "from 256 tokens, if they are a multiple of 8": lambda queries, keys: (
        max(queries, keys) >= 256 and queries % 8 == 0
    ),
    "if the tokens are a multiple of 8": lambda queries, keys: queries % 8 == 0,
    "if the keys are a multiple of 4": lambda queries, keys: keys % 4 == 0,
}
MASKS = {
    JOINED: ["none", "causal", "bias", "lengths", "starts", "flags"],
    MULTI_HEAD: ["none", "causal", "bias", "lengths", "starts", "flags"],
    STANDARD: ["none", "causal", "bias"],
    GROUPED: ["causal", "window"],
}


def one_op(op, dtype, mask, head, queries, keys, batch=2):
    """With fixed shapes, so that amp sees all that the provider does."""
    width, integers = 2 * head, mask if mask in ("lengths", "starts", "flags") else '""'
    bias, causal = "bias" if mask == "bias" else '""', int(mask == "causal")
    node = {
        JOINED: f'<num_heads = 2, unidirectional = {causal}>(q, weight, "", {integers}, "", {bias})',
        MULTI_HEAD: f'<num_heads = 2, unidirectional = {causal}>(q, k, k, "", {integers}, {bias})',
        STANDARD: f"<q_num_heads = 2, kv_num_heads = 2, is_causal = {causal}>(q, k, k, {bias})",
        GROUPED: f"<num_heads = 2, kv_num_heads = 2, local_window_size = {4 if mask == 'window' else -1}>"
        '(q, k, k, "", "", last, count)',
    }[op]
    shapes = {"q": (batch, queries, width), "k": (batch, keys, width), "weight": (width, 3 * width)}
    shapes |= {"bias": (batch, 1, queries, keys)} if mask == "bias" else {}
    feeds = {f"{name}32": np.zeros(shape, np.float32) for name, shape in shapes.items()}
    body = "".join(f"{name} = Cast<to = {LOW[dtype]}>({name}32) " for name in shapes)
    feeds |= {"lengths": np.ones(batch, np.int32), "flags": np.ones((batch, keys), np.int32)}
    body += "r = Range(zero, end, one) joined = Concat<axis = 0>(ones, r, r) starts = Cast<to = 6>(joined) "
    body += f"{'o, present_k, present_v' if op == GROUPED else 'o'} = {op}{node} y = Cast<to = 1>(o)"
    inputs = [f"{'float' if '32' in name else 'int32'}{list(value.shape)} {name}" for name, value in feeds.items()]
    stored = {"zero": 0, "one": 1, "end": batch + 1, "ones": [1] * batch}
    stored |= {"last": np.full(batch, keys - 1, np.int32), "count": np.int32(keys)}
    return model(body, f"({', '.join(inputs)}) => (float[{batch},{queries},{width}] y)", 23, **stored), feeds


def predicted(proto, dtype, sm, queries, keys):
    view = View(load(proto))
    call = read_call(view, next(node.proto for node in view.nodes if node.op in MASKS))
    [route] = [route for route in routes(KERNELS, call, dtype) if route.from_sm <= sm <= route.to_sm]
    return call, next(kernel for kernel in route.kernels if CONDITIONS[kernel.condition(call)](queries, keys))


def calls():
    for op, dtype, head in product(MASKS, LOW, (16, 20, 64)):
        for mask, (queries, keys) in product(MASKS[op], [(9, 9), (16, 16), (520, 520), (8, 24), (9, 130)]):
            can_cross = op in (MULTI_HEAD, STANDARD) and mask != "causal"
            is_offered = (op, dtype) != (JOINED, "bf16") and (op, head) != (GROUPED, 20)
            if is_offered and (queries == keys or can_cross):
                yield op, dtype, mask, head, queries, keys


def test_each_call_gets_the_kernel_that_the_rules_name_and_each_rule_decides_a_call(cards):
    used, wrong = set(), []
    for op, dtype, mask, head, queries, keys in calls():
        proto, feeds = one_op(op, dtype, mask, head, queries, keys)
        for sm in [sm for sm in cards if dtype == "fp16" or sm >= 80]:
            _, kernel = predicted(proto, dtype, sm, queries, keys)
            used.add(kernel)
            run = cards[sm].run(proto, feeds)
            if run.throws or not set(run.attention) & PROVIDERS_NAMES[kernel.name.partition(" (")[0]]:
                wrong.append((op, dtype, mask, head, queries, keys, sm, kernel.name, run.attention, run.throws))
    assert wrong == []
    assert used == set(KERNELS)


@pytest.mark.parametrize(
    ("op", "mask", "head", "sm", "sizes"),
    [
        (JOINED, "none", 32, 86, (2, 2, 12288)),
        (MULTI_HEAD, "none", 32, 75, (2, 2, 12288)),
        (MULTI_HEAD, "flags", 16, 86, (1, 12300, 1)),
        (JOINED, "starts", 32, 86, (2, 2, 12288)),
        (MULTI_HEAD, "none", 32, 86, (2, 2, 12288)),
        (MULTI_HEAD, "bias", 16, 86, (1, 12300, 1)),
        (STANDARD, "bias", 20, 86, (1, 12301, 1)),
    ],
)
def test_a_kernel_throws_on_large_inputs_only_if_its_rule_says_so(cards, op, mask, head, sm, sizes):
    proto, feeds = one_op(op, "fp16", mask, head, *sizes)
    _, kernel = predicted(proto, "fp16", sm, *sizes[:2])
    assert bool(cards[sm].run(proto, feeds).throws) == bool(kernel.limit)


def test_odd_heads_reach_a_kernel_that_is_marked_as_wrong_for_them():
    call, kernel = predicted(one_op(MULTI_HEAD, "fp16", "none", 20, 9, 9)[0], "fp16", 86, 9, 9)
    assert Trait.ODD_HEADS in call.traits & kernel.wrong_with
