"""The symbolic shapes and the evaluator decide which nodes are deleted, so they are held against onnxruntime."""

import os
from collections import Counter
from functools import cache

import numpy as np
from grown_graphs import END, Grower, runs, with_sizes

from amp.graph.shapes.evaluate import EVALUATED, evaluate
from amp.graph.shapes.symbolic import symbolic

GRAPHS = int(os.environ.get("AMP_RANDOM_GRAPHS", 60))
EQUATIONS = ("...ij,...kj->...ik", "bi,bj->bij", "...kj,...ij")
RANKS = {"a": 2, "b": 2, "c": 3, "d": 4}


def axis(g):
    return g.pick(0, 1, -1, -2)


def bound(g):
    return g.pick(lambda: [g.pick(0, 0, 1, 2, -1, -2, END)], g.size, lambda: g.value("i", [1]))()


def sizes(g, *others):
    parts = [g.pick(g.size, g.size, lambda: bound(g), lambda: [g.pick(*others)])() for _ in range(g.pick(1, 2, 3))]
    return g.add("Concat", *parts, axis=0)


def window(g):
    padding = g.pick({"pads": [g.pick(0, 1, 2) for _ in range(4)]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "VALID"})
    return {"strides": [g.pick(1, 2), g.pick(1, 3)], **padding}


STEPS = [
    lambda g: g.add(g.pick("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min"), g.value("f"), g.value("f")),
    lambda g: g.add(g.pick("Add", "Sub", "Mul", "Min", "Max"), bound(g), g.size()),
    lambda g: g.add(g.pick("Div", "Mod"), g.add("Sub", g.size(), bound(g)), [g.pick(2, 3, -2)]),
    lambda g: g.add("Neg", g.size()),
    lambda g: g.add(g.pick("Sqrt", "Reciprocal", "Identity", "Softmax"), g.value("f")),
    lambda g: g.add(g.pick("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"), bound(g), bound(g)),
    lambda g: g.add(g.pick("And", "Or"), g.add("Not", g.value("b")), g.value("b")),
    lambda g: g.add("Where", g.add("Equal", g.size(), bound(g)), bound(g), g.size()),
    lambda g: g.add("Cast", g.value("ib"), to=g.pick(1, 7, 9)),
    lambda g: g.add("MatMul", g.value("f"), g.value("f")),
    lambda g: g.add("Gemm", g.value("f", [2]), g.value("f", [2]), transA=g.pick(0, 1), transB=g.pick(0, 1)),
    lambda g: g.add("com.microsoft.FusedMatMul", "d", "d", transB=g.pick(0, 1), transBatchA=g.pick(0, 1)),
    lambda g: g.add("Einsum", g.value("f"), g.value("f"), equation=g.pick(*EQUATIONS)),
    lambda g: g.add("Concat", g.value("f"), g.value("f"), axis=axis(g)),
    lambda g: g.add("Reshape", g.value("f"), sizes(g, 0, -1, -1, 1)),
    lambda g: g.add("Reshape", g.value("f"), g.add("Concat", g.size(), [-1], axis=0)),
    lambda g: g.add("Expand", g.value("fi"), sizes(g, 1)),
    lambda g: g.add("Tile", g.value("f", [1, 2]), sizes(g, 2)),
    lambda g: g.add("ConstantOfShape", sizes(g, 2)),
    lambda g: g.add("Slice", g.value("fi"), bound(g), bound(g), [axis(g)], [g.pick(1, 1, 1, 2, -1)]),
    lambda g: g.add("Slice", g.value("f"), g.pick([0], g.add("Neg", g.size())), g.pick(g.size(), [END]), [axis(g)]),
    lambda g: g.add("Range", g.add("Squeeze", g.pick([0], g.size())), g.add("Squeeze", g.size()), g.pick(1, 1, 2)),
    lambda g: g.add("Gather", g.value("fi"), g.pick(0, [-1], [[0, 0]]), axis=axis(g)),
    lambda g: g.add("GatherND", g.value("f"), g.pick([[0]], [[0, 0], [0, 0]])),
    lambda g: g.add("Transpose", g.value("f"), **g.pick({}, {"perm": [1, 0, 2]}, {"perm": [0, 2, 3, 1]})),
    lambda g: g.add("Flatten", g.value("f"), axis=axis(g)),
    lambda g: g.add("Unsqueeze", g.value("fi"), g.pick([0], [-1], [2, 0])),
    lambda g: g.add("com.microsoft.ExpandDims", g.value("f"), np.int32(axis(g))),
    lambda g: g.add("Squeeze", g.value("fi"), *g.pick([], [[axis(g)]])),
    lambda g: g.add(g.pick("ReduceSum", "ReduceL2", "ReduceMean"), g.value("f"), [axis(g)], keepdims=g.pick(0, 1)),
    lambda g: g.add("ReduceProd", g.add("Shape", g.value("f"), start=g.pick(0, 1, -1)), keepdims=g.pick(0, 1)),
    lambda g: g.add("Split", g.value("f"), outputs=2, axis=axis(g), num_outputs=2),
    lambda g: g.add("Pad", g.value("f"), g.add("Concat", bound(g), [1], axis=0), "", [axis(g)]),
    lambda g: g.add("Conv", g.add("ReduceMean", "d", [1]), np.ones((2, 1, g.pick(1, 3), 2)), **window(g)),
    lambda g: g.add("MaxPool", g.value("f", [4]), kernel_shape=[3, 2], **window(g)),
    lambda g: g.add("Resize", g.value("f", [2]), "", "", g.add("Concat", g.size(), g.size(), axis=0)),
]


@cache
def grown(seed):
    random = np.random.default_rng(seed)

    def sample(*lengths):
        return {name: random.random(random.choice(lengths, rank), np.float32) + 1 for name, rank in RANKS.items()}

    model = Grower(seed, sample(4)).grow(STEPS, 14)
    choices = [(4,), (2,), (1,), (5,), *[(1, 3), (3, 3, 3, 3, 1), (2, 2, 2, 5), (1, 2, 3, 6)] * 8]
    return runs(model, [sample(*lengths) for lengths in choices])


def test_what_is_claimed_of_sizes_holds_whenever_the_graph_runs():
    checked = unequal = 0
    for seed in range(GRAPHS):
        view, found = grown(seed)
        claims = symbolic(view)
        for values in found:
            if any(node.op == "Reshape" and not values[node.inputs[0]].size for node in view.nodes):
                continue
            known = with_sizes(view, values)
            unequal += len({size for name in RANKS for size in values[name].shape}) > 1
            for name, array in values.items():
                pairs = list(zip(claims.shapes.get(name, array.shape), array.shape, strict=True))
                if claims.value(name) is not None:
                    pairs += zip(claims.value(name).flat, array.ravel().tolist(), strict=True)
                for claimed, actual in pairs:
                    if isinstance(claimed, int) or (claimed and isinstance(known.resolved(claimed), int)):
                        assert known.resolved(claimed) == actual, (seed, name, str(claimed))
                        checked += not isinstance(claimed, int)
                    elif claimed:  # a size of its own is whatever it is at first, and stays so
                        known.equate((claimed,), (actual,))
    assert checked > 200 * GRAPHS
    assert unequal > 4 * GRAPHS


def test_the_evaluator_gives_what_onnxruntime_gives():
    seen = Counter()
    for seed in range(GRAPHS):
        view, found = grown(seed)
        for values in found[:3]:
            for node in view.nodes:
                if node.op in EVALUATED:
                    result, expected = evaluate(node, list(map(values.get, node.inputs))), values[node.outputs[0]]
                    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), (seed, node.op)
                    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5, err_msg=f"{seed} {node.op}")
                    seen[node.op] += 1
    assert seen.keys() == EVALUATED.keys()
