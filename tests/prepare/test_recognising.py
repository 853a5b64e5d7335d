"""Attention is recognised however an exporter spells it, and what is not fused is listed with its reason."""

import numpy as np
import pytest
from graphs import model, ops
from transformers_in_text import assert_same_results, run_passes

TARGETS = {"cuda": {"target": "cuda"}, "portable": {"opset": 23}}
CONSTANTS = {
    **{"by_head": [0, 0, 4, 8], "heads_unsaid": [-1, 8], "merged": [0, 0, 32], "folded": [-1, 8], "four": [4]},
    **{"i0": [0], "i1": [1], "i2": [2], "i3": [3], "i4": [4], "last": [-1], "one_two": [1, 2], "size": [8]},
    **{"root": 8**0.5, "boxed": np.full((1, 1, 1, 1), 0.3), "cap": 1.5, "lowest": -3e38, "zero": 0.0},
    **{"by_heads": np.arange(1.0, 5).reshape(4, 1, 1), "matrix": np.eye(8), "first": 0},
    "learned": np.sin(np.arange(96.0)).reshape(1, 4, 3, 8),
}
INPUTS = "float[?,?,32] x, float[?,?,32] memory, int64[?,?] mask"

APART = "qr = Reshape(x, by_head) kr = Reshape(memory, by_head) vr = Sin(kr) "
SPLIT = APART + "".join(f"{name} = Transpose<perm = [0, 2, 1, 3]>({name}r) " for name in "qkv")
PRODUCT = "kt = Transpose<perm = [0, 1, 3, 2]>(k) p = MatMul(q, kt) "
MASK = "flags = Unsqueeze(mask, one_two) kept = Cast<to = 9>(flags) added = Where(kept, zero, lowest) "
WEIGHTS = MASK + "m = Add(s, added) a = Softmax(m) "
JOIN = "t = Transpose<perm = [0, 2, 1, 3]>(o) y = Reshape(t, merged)"
REST = WEIGHTS + "o = MatMul(a, v) " + JOIN
PLAIN = SPLIT + PRODUCT + "s = Div(p, root) "

SPELLINGS = {
    "plain": PLAIN + REST,
    "a scale from a shape": SPLIT + PRODUCT + "shape = Shape(q) d = Slice(shape, i3, i4) f = Cast<to = 1>(d) "
    "r = Sqrt(f) s = Div(p, r) " + REST,
    "a scale with four axes": SPLIT + PRODUCT + "s = Mul(boxed, p) " + REST,
    "the maximum taken off": PLAIN + MASK + "m = Add(s, added) top = ReduceMax(m, last) z = Sub(m, top) "
    "a = Softmax(z) o = MatMul(a, v) " + JOIN,
    "einsum": SPLIT + 's = Einsum<equation = "bhid,bhjd->bhij">(q, k) ' + WEIGHTS
    + 'o = Einsum<equation = "bhij,bhjd->bhid">(a, v) ' + JOIN,
    "einsum with dots": SPLIT + 's = Einsum<equation = "...id, ...jd">(q, k) ' + WEIGHTS
    + 'o = Einsum<equation = "...jd,...ij->...id">(v, a) ' + JOIN,
    "einsum with the keys first": APART + 's = Einsum<equation = "aecd,abcd->acbe">(kr, qr) ' + WEIGHTS
    + 'o = Einsum<equation = "acbe,aecd->abcd">(a, vr) y = Reshape(o, merged)',
    "one head of keys": SPLIT + "k1 = Slice(k, i0, i1, i1) v1 = Slice(v, i0, i1, i1) "
    "kt = Transpose<perm = [0, 1, 3, 2]>(k1) s = MatMul(q, kt) " + WEIGHTS + "o = MatMul(a, v1) " + JOIN,
    "one head of keys, by einsum": SPLIT + "k1 = Gather<axis = 1>(k, first) v1 = Gather<axis = 1>(v, first) "
    's = Einsum<equation = "bhid,bjd->bhij">(q, k1) ' + WEIGHTS + 'o = Einsum<equation = "bhij,bjd->bhid">(a, v1) '
    + JOIN,
    "learned queries": SPLIT + "kt = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(learned, kt) " + REST,
    "a soft cap": PLAIN.replace("s = ", "u = ") + "c = Div(u, cap) h = Tanh(c) s = Mul(h, cap) " + REST,
}  # fmt: skip


def graph(body):
    words = set(body.translate(str.maketrans("(),", "   ")).split())
    used = {name: value for name, value in CONSTANTS.items() if name in words}
    return model(body, f"({INPUTS}) => (float[?,?,32] y)", **used)


def sample(queries, keys):
    """Each is a batch and a length. The first row's last key is padding."""
    random, mask = np.random.default_rng(0), np.ones(keys, np.int64)
    mask[0, -1] = 0
    x, memory = (random.standard_normal((*sizes, 32), np.float32) for sizes in (queries, keys))
    return {"x": x, "memory": memory, "mask": mask}


def fused(body, **options):
    original = graph(body)
    prepared = run_passes(original, **options)
    assert "Softmax" not in ops(prepared.view.model.proto), prepared.unfused
    return original, prepared


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_fused_for_batches_that_agree_or_only_broadcast(spelling, target):
    original, prepared = fused(SPELLINGS[spelling], **TARGETS[target])
    for queries, keys in [((2, 3), (2, 5)), ((3, 1), (1, 4)), ((1, 4), (3, 4))]:
        assert_same_results(original, prepared, sample(queries, keys))


@pytest.mark.parametrize("target", TARGETS)
def test_heads_that_are_folded_into_the_batch(target):
    body = SPLIT + "xs = Shape(x) b = Slice(xs, i0, i1) n = Slice(xs, i1, i2) both = Mul(b, four) "
    body += "three = Concat<axis = 0>(both, folded) q3 = Reshape(q, three) k3 = Reshape(k, three) "
    body += "v3 = Reshape(v, three) kt = Transpose<perm = [0, 2, 1]>(k3) p = MatMul(q3, kt) "
    body += (
        "ks = Shape(k3) length = Slice(ks, i1, i2) apart = Concat<axis = 0>(b, four, n, length) s = Reshape(p, apart) "
        + MASK
        + "m = Add(s, added) "
    )
    body += "together = Concat<axis = 0>(both, n, length) m3 = Reshape(m, together) a = Softmax(m3) o3 = MatMul(a, v3) "
    original, prepared = fused(
        body + "back = Concat<axis = 0>(b, four, n, size) o = Reshape(o3, back) " + JOIN, **TARGETS[target]
    )
    for queries, keys in [((2, 3), (2, 5)), ((1, 1), (1, 4))]:
        assert_same_results(original, prepared, sample(queries, keys))


def test_keys_whose_heads_a_reshape_works_out():
    """With one row of memory under four of queries, the original takes its heads for a batch."""
    body = "xs = Shape(x) b = Slice(xs, i0, i1) ms = Shape(memory) n = Slice(ms, i1, i2) "
    body += "sizes = Concat<axis = 0>(b, n, heads_unsaid) " + SPELLINGS["plain"].replace(
        "memory, by_head", "memory, sizes"
    )
    original, prepared = fused(body, target="cuda")
    for queries, keys in [((2, 3), (2, 5)), ((4, 2), (1, 5))]:
        assert_same_results(original, prepared, sample(queries, keys))


@pytest.mark.parametrize("target", TARGETS)
def test_keys_and_values_that_beams_share_are_not_copied(target):
    body = "qr = Reshape(x, by_head) q = Transpose<perm = [0, 2, 1, 3]>(qr) " + PRODUCT + "a = Softmax(p) "
    body += "o = MatMul(a, k) " + JOIN
    sizes = {name: CONSTANTS[name] for name in ("by_head", "merged")}
    original = model(body, "(float[?,?,32] x, float[?,4,?,8] k) => (float[?,?,32] y)", **sizes)
    prepared = run_passes(original, **TARGETS[target])
    assert not {"Softmax", "Tile"} & set(ops(prepared.view.model.proto))
    assert "Expand" not in [reader.op for reader in prepared.view.readers["k"]]
    random = np.random.default_rng(0)
    for beams, rows in [(3, 1), (2, 2), (1, 3)]:
        x, keys = (random.standard_normal(shape, np.float32) for shape in ((beams, 2, 32), (rows, 4, 5, 8)))
        assert_same_results(original, prepared, {"x": x, "k": keys})


def test_self_attention_repeats_nothing():
    _, prepared = fused(
        SPELLINGS["plain"].replace("memory", "x").replace("Add(s, added)", "Identity(s)"), target="cuda"
    )
    assert "Expand" not in ops(prepared.view.model.proto)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (SPLIT + PRODUCT + "s = Mul(p, by_heads) " + REST, "the Mul between its first matmul and its Softmax"),
        (
            PLAIN + WEIGHTS + "g = Mul(a, by_heads) o = MatMul(g, v) " + JOIN,
            "the Mul between its Softmax and its second",
        ),
        (PLAIN + MASK + "m = Add(s, added) c = Tanh(m) a = Softmax(c) o = MatMul(a, v) " + JOIN, "the Tanh between"),
        (PLAIN + "a = Softmax<axis = 2>(s) o = MatMul(a, v) " + JOIN, "the last axis"),
        (PLAIN + 'a = Softmax(s) o = Einsum<equation = "bhji,bhjd->bhid">(a, q) ' + JOIN, "do not pair the axes"),
        (PLAIN + "a = Softmax(s) at = Transpose<perm = [0, 1, 3, 2]>(a) o = MatMul(at, q) " + JOIN, "the Transpose"),
    ],
)
def test_what_stays_between_two_products_is_listed(body, reason):
    prepared = run_passes(graph(body), target="cuda")
    assert "Softmax" in ops(prepared.view.model.proto)
    assert [reason in unfused.reason for unfused in prepared.unfused] == [True]


def test_a_softmax_between_two_layers_of_weights_is_no_attention():
    body = SPLIT + "s = MatMul(q, matrix) a = Softmax(s) o = MatMul(a, matrix) " + JOIN
    assert run_passes(graph(body), target="cuda").unfused == ()
