"""An op's record is whole, and says what onnxruntime does."""

import numpy as np
import pytest
from graphs import model, run
from onnx import TensorProto, defs

from amp.graph.ops import OPS
from amp.graph.ops.record import Flow, Holds
from amp.graph.schemas import known_ops
from amp.graph.shapes.dims import estimated
from amp.graph.shapes.symbolic import symbolic
from amp.graph.view import View
from amp.graph.work.census import take_census
from amp.graph.work.costs import Costs, Measures
from amp.model.load import load


def missing_parts(name, op):
    """What the rest of the record promises, and it does not have."""
    needs = {
        "a schema": name in known_ops(),
        "a shape rule, as onnx has none": op.shape or defs.has(name),
        "its work": bool(op.work) == bool(op.flow & (Flow.PRODUCT | Flow.INTEGER_PRODUCT)),
        "the scores inside it": (Flow.ATTENTION in op.flow) == (Holds.SCORES in op.holds),
        "the state inside it": (Flow.RECURRENT in op.flow) == (Holds.STATE in op.holds),
        "the total inside it": Holds.TOTAL in op.holds or not op.flow & (Flow.NORM | Flow.MEAN),
        "the sum inside it": Holds.SUM in op.holds or not op.terms,
        "that it is elementwise": Flow.ELEMENTWISE in op.flow or not op.formula,
        "a shape for its value": op.shape or not op.evaluate,
    }
    return [part for part, is_there in needs.items() if not is_there]


def test_no_record_lacks_a_part():
    assert {name: missing_parts(name, op) for name, op in OPS.items() if missing_parts(name, op)} == {}


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


_CACHE = "float[b,2,p,8] pk, float[b,2,p,8] pv"
_FEEDS = {"pk": ones(1, 2, 4, 8), "pv": ones(1, 2, 4, 8), "last": np.int32([6]), "total": np.array(7, np.int32)}
_GROUPED = "com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>"


@pytest.mark.parametrize(
    ("body", "inputs", "width", "work"),
    [
        ("y = com.microsoft.MatMulNBits<K = 32, N = 6, block_size = 32>(x, packed, scales)", "", 32, 3 * 32 * 6),
        (
            f"y, k, v = {_GROUPED}(x, , , pk, pv, last, total)",
            f", {_CACHE}, int32[b] last, int32 total",
            64,
            2 * 96 * 7,
        ),
        ("y, k, v = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, , , , pk, pv)", f", {_CACHE}", 16, 288),
        ("y = com.microsoft.Attention<num_heads = 2>(x, joined, bias)", "", 16, 3 * 16 * 48 + 2 * 48 * 3),
        ("y, , , k = com.microsoft.SkipLayerNormalization(x, x, bias)", "", 48, 0),
    ],
)
def test_the_shapes_and_the_work_of_onnxruntimes_ops(body, inputs, width, work):
    weights = {"packed": ones(6, 1, 16, dtype=np.uint8), "scales": ones(6), "joined": ones(16, 48), "bias": ones(48)}
    results = [name for name in body.split(" =")[0].split(", ") if name]
    io = f"(float[b,s,{width}] x{inputs}) => ({', '.join(f'float[] {name}' for name in results)})"
    graph = model(body, io, **{name: value for name, value in weights.items() if name in body})
    feeds = {"x": ones(1, 3, width)} | {name: value for name, value in _FEEDS.items() if name in inputs}
    view, input_shapes = View(load(graph)), {name: value.shape for name, value in feeds.items()}
    known = symbolic(view)
    for name, actual in zip(results, run(graph, feeds), strict=True):
        assert tuple(estimated(dim, known.lengths(input_shapes), 7) for dim in known.shapes[name]) == actual.shape
    assert Costs(view, Measures(input_shapes=input_shapes)).work(view.nodes[0]) == work


@pytest.mark.parametrize(("elem", "word"), [(TensorProto.UINT8, "int8"), (TensorProto.FLOAT8E4M3FN, "fp8")])
def test_quantised_work_is_reported_in_its_own_type(elem, word):
    body = f"q = QuantizeLinear<output_dtype = {elem}>(x, s) d = DequantizeLinear(q, s) y = MatMul(d, d)"
    census = take_census(View(load(model(body, "(float[4,4] x) => (float[4,4] y)", 21, s=0.1))), Measures())
    assert (census.quantised_share, census.quantised_to) == (1, (word,))
