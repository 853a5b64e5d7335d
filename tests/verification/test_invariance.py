"""Names, and the order of the samples, change no verdict and no precision."""

import numpy as np
import onnx
import pytest
from graphs import mlp, model, samples

import amp
from amp.graph.roles import roles_of
from amp.model import walk
from amp.prepare.inlining import open_model

MISLEADING = ["mask", "position_ids", "past", "present", "logits", "audio", "encoder_out", "input_ids", "seq_len", "n"]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def decoder(time_axis):
    """Its cache is [batch, heads, time, size] or [batch, time, heads, size]."""
    cache, to_heads = ("B,1,{},8", "0, 1, 2, 3") if time_axis == 2 else ("B,{},1,8", "0, 2, 1, 3")
    body = f"""e = Gather(table, ids) p = Gather(places, at) x = Add(e, p) k = MatMul(x, wk) u = Unsqueeze(k, axis)
        new = Concat<axis = {time_axis}>(old, u) c = Transpose<perm = [{to_heads}]>(new) keys = Squeeze(c, one)
        t = Transpose<perm = [0, 2, 1]>(keys) s = MatMul(x, t) b = Cast<to = 9>(valid) m = Unsqueeze(b, one)
        masked = Where(m, s, low) a = Softmax(masked) v = MatMul(a, keys) h = Add(v, x) y = MatMul(h, head)"""
    io = f"""(int64[B,S] ids, int64[B,T] valid, int64[B,S] at, float[{cache.format("P")}] old)
        => (float[B,S,40] y, float[{cache.format("T")}] new)"""
    shapes = {"table": (40, 8), "places": (64, 8), "wk": (8, 8), "head": (8, 40)}
    stored = {name: normal(*shape) / 2 for name, shape in shapes.items()}
    graph = model(body, io, one=[1], axis=[3 - time_axis], low=-1e4, **stored)
    data = []
    for past, new in ((0, 3), (0, 5), (4, 1)):
        old = normal(1, 1, past, 8) if time_axis == 2 else normal(1, past, 1, 8)
        ids, at = np.arange(new)[None] * 7, past + np.arange(new)[None]
        data.append({"ids": ids, "valid": np.ones((1, past + new), np.int64), "at": at, "old": old})
    return graph, data


def averager():
    body = "h = MatMul(x, w) a = Mul(old, keep) b = Mul(h, take) new = Add(a, b) d = Sub(h, new) y = MatMul(d, w)"
    graph = model(body, "(float[1,4] x, float[1,4] old) => (float[1,4] y, float[1,4] new)", keep=0.999, take=0.001)
    return graph, samples(graph, 3)


def spectra():
    graph = model("c = Conv(x, k) y = Sigmoid(c)", "(float[1,4,T] x) => (float[1,80,T] y)", k=normal(80, 4, 1))
    return graph, [{"x": normal(1, 4, length)} for length in (50, 200, 80)]


def cancelling():
    graph = mlp(b0=np.full(64, 300.0), b1=-300 * np.ones(64), w1=np.eye(64))
    return graph, samples(graph, 5)


CASES = {
    "decoder": lambda: decoder(2),
    "decoder with time first": lambda: decoder(1),
    "averager": averager,
    "spectra": spectra,
    "tuned": cancelling,
}


def disguised(graph, data, seed):
    random, copy = np.random.default_rng(seed), onnx.ModelProto.FromString(graph.SerializeToString())
    ends = [*copy.graph.input, *copy.graph.output]
    names = dict(zip((value.name for value in ends), map(str, random.permutation(MISLEADING)), strict=False))
    axes = {}
    for value in ends:
        value.name = names[value.name]
        for dim in (dim for dim in value.type.tensor_type.shape.dim if dim.dim_param):
            dim.dim_param = axes.setdefault(dim.dim_param, f"{random.choice(MISLEADING)}_{len(axes)}")
    for node in walk.nodes(copy.graph):
        node.input[:], node.output[:] = ([names.get(n, n) for n in ports] for ports in (node.input, node.output))
    shuffled = [data[index] for index in random.permutation(len(data))]
    return copy, [{names[name]: value for name, value in sample.items()} for sample in shuffled], names


def decided(graph, data, names, **options):
    report = amp.convert(graph, data=data, steps=200 if len(data[0]) == 2 else 6, **options).report
    state = report.verification.state
    fp32 = sorted(names.get(node.name, node.name) for node in report.fp32_nodes)
    return report.verdict, fp32, state and state.steps, [check.kind for check in report.verification.outputs]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_renaming_and_reordering_change_nothing(case, dtype):
    graph, data = CASES[case]()
    for seed in range(2):
        other, other_data, names = disguised(graph, data, seed)
        expected = decided(graph, data, names, dtype=dtype)
        assert (expected[0], decided(other, other_data, {}, dtype=dtype)) == ("passed", expected)


@pytest.mark.parametrize("time_axis", [1, 2])
def test_roles_follow_from_the_graph(time_axis):
    graph, data = decoder(time_axis)
    roles = roles_of(open_model(graph))
    found = roles.caches, roles.padding_masks, roles.positions, roles.tokens
    assert found == ({"old": time_axis}, ("valid",), ("at",), "ids")
    report = amp.convert(graph, data=data, target="cuda", padding="none", steps=6).report
    assert (report.verdict, report.verification.state.tokens) == ("passed", 6)
