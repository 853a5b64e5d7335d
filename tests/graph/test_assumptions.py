"""Which sizes are equal, which inputs are flags, and what is assumed for that."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import model

from amp.graph.assumptions import Assumed, Assumption
from amp.graph.granted import assumptions
from amp.graph.masks.flags import flag_inputs
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.model.load import load

WEIGHTS = {"table": np.eye(4), "one": 1.0, "two": 2, "zero": 0, "second": [1], "flat": [-1]}
EMBED = "x = Gather(table, ids) "
MASK = "f = Cast<to = 1>(mask) off = Sub(one, f) row = Unsqueeze(off, second) "
ATTEND = "t = Transpose<perm = [0, 2, 1]>(keys) s = MatMul(x, t) m = Add(s, row) y = Softmax(m)"


def view_of(inputs, body, refuted=()):
    graph = model(
        body, f"({inputs}) => (float[] y)", **{name: value for name, value in WEIGHTS.items() if name in body}
    )
    return View(replace(load(graph), refuted=frozenset(refuted)))


def spelt(view):
    sizes = [found for found in assumptions(view) if found.kind is not Assumed.FLAGS]
    return {" ".join(f"{name}{axis}" for name, axis in zip(found.inputs, found.axes, strict=True)) for found in sizes}


@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("int64[a,b] mask", "keys = Identity(x) ", {"mask0 ids0", "mask1 ids1"}),
        ("int64[n,n] mask, float[n,n,4] past", "keys = Concat<axis = 1>(past, x) ", {"mask0 ids0", "mask1 past1 ids1"}),
        ("int64[n,n] mask, float[n,n,4] keys", "", {"mask0 keys0", "mask1 keys1"}),
    ],
    ids=["its own sequence", "a cache and the ids", "an encoder's"],
)
def test_a_mask_has_the_sizes_of_the_keys_that_it_masks(inputs, body, expected):
    assert spelt(view_of(f"int64[n,n] ids, {inputs}", EMBED + MASK + body + ATTEND)) == expected


def test_a_mask_covers_the_cache_and_a_step_of_one_token():
    inputs = "int64[a,1] ids, int64[b,c] mask, float[d,e,4] past"
    view = view_of(inputs, EMBED + MASK + "keys = Concat<axis = 1>(past, x) " + ATTEND)
    assert spelt(view) == {"mask0 ids0", "mask1 past1 ids1"}


def test_a_mask_of_a_fixed_length_has_the_batch_of_its_ids():
    view = view_of("int64[a,6] ids, int64[b,6] mask", EMBED + MASK + "keys = Identity(x) " + ATTEND)
    assert spelt(view) == {"mask0 ids0"}


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[n,n,4] a, float[n,n,4] b", "y = Add(a, b)"),
        ("int64[n,n] a, int64[n,n] b", "e = Gather(table, a) f = Gather(table, b) p = MatMul(e, w) q = MatMul(f, w) "),
        ("int64[n,6] a, float[n,4] b", "e = Gather(table, a) p = ReduceSum<keepdims = 0>(e, second) q = Identity(b) "),
        ("int64[n,6] a, float[n,1,4] b", "p = Gather(table, a) q = MatMul(b, w) "),
        ("int64[n,1] a, int64[n,1] b", "p = Gather(table, a) q = Gather(table, b) "),
    ],
    ids=[
        "floats",
        "two texts after their layers",
        "a text and an image",
        "an image that conditions each token",
        "a user and items",
    ],
)
def test_one_name_does_not_join_separate_sequences(inputs, body):
    view = view_of(inputs, body if "y =" in body else body + "y = Mul(p, q)")
    assert spelt(view) == set()
    assert symbolic(view).shapes["a"][0] != symbolic(view).shapes["b"][0]


def test_the_graph_forces_sizes_to_be_equal_but_a_branch_does_not():
    shapes = symbolic(view_of("float[a,b] p, float[c,d] q", "y = MatMul(p, q)")).shapes
    assert shapes["p"][1] == shapes["q"][0]
    branches = "then_branch = a () => (float[] r) {r = MatMul(p, q)}, else_branch = b () => (float[] e) {e = Neg(p)}"
    shapes = symbolic(view_of("float[a,b] p, float[c,d] q, bool flag", f"y = If<{branches}>(flag)")).shapes
    assert shapes["p"][1] != shapes["q"][0]


def test_what_a_sample_refutes_is_not_assumed():
    refuted = [Assumption(Assumed.SAME_SIZE, ("mask", "ids"), (0, 0)), Assumption(Assumed.FLAGS, ("mask",))]
    view = view_of("int64[n,n] ids, int64[n,n] mask", EMBED + MASK + "keys = Identity(x) " + ATTEND, refuted)
    assert assumptions(view) == (Assumption(Assumed.SAME_SIZE, ("mask", "ids"), (1, 1)),)
    assert symbolic(view).shapes["mask"][0] != symbolic(view).shapes["ids"][0]


@pytest.mark.parametrize(
    ("body", "is_mask"),
    [
        ("f = Cast<to = 1>(m) y = Sub(one, f)", True),
        ("b = Cast<to = 9>(m) y = Where(b, one, one)", True),
        ("b = Cast<to = 9>(m) y = Gather(table, m)", False),
        ("t = Transpose(m) gap = Sub(m, t) far = Cast<to = 9>(gap) y = Where(far, one, one)", False),
        ("b = Cast<to = 9>(m) t = Transpose(m) same = Equal(m, t) c = And(b, same) y = Where(c, one, one)", False),
        ("b = Cast<to = 9>(m) late = Greater(m, two) c = And(b, late) y = Where(c, one, one)", False),
        ("y = Cast<to = 1>(m)", False),
    ],
    ids=["1 - mask", "as flags", "ids", "positions", "segments", "compared with 2", "numbers"],
)
def test_integers_are_flags_only_where_they_are_used_as_a_mask(body, is_mask):
    assert flag_inputs(view_of("int64[n,n] m", body)) == ["m"] * is_mask
