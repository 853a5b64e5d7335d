"""Where the Casts go, and what survives a conversion."""

import numpy as np
import onnx
import pytest
from graphs import LOW, W, case, converted, low_ops, mlp, model, ops, reasons, run, samples, weights
from onnx import TensorProto, helper, numpy_helper

import amp


def test_fallback_ops_follow_their_neighbours():
    result = converted(model("a = MatMul(x, w) b = Relu(a) c = MatMul(b, w) d = Exp(c) e = Neg(d) y = Sin(e)"))
    assert ops(result.model) == ["Cast", "MatMul", "Relu", "MatMul", "Cast", "Exp", "Neg", "Sin"]
    assert reasons(result)["d"] == "deny list: Exp is on the deny list"


def test_a_value_is_cast_once_however_many_read_it():
    result = converted(model("a = MatMul(x, w) b = Exp(a) c = Sin(a) d = Cos(a) y = Sum(b, c, d)"))
    assert ops(result.model).count("Cast") == 2


def test_a_long_run_of_fallback_ops_between_fp32_nodes_makes_no_round_trip():
    chain = " ".join(f"t{k + 1} = Tanh(t{k})" for k in range(12))
    result = converted(model(f"t0 = Exp(x) {chain} y = Exp(t12)", "(float[64,512] x) => (float[64,512] y)"))
    assert "Cast" not in ops(result.model)
    assert "nothing was converted to fp16" in result.report.notes


def test_an_embedding_table_is_stored_in_16_bits():
    table = np.random.default_rng(0).standard_normal((1000, 16))
    graph = model("e = Gather(table, ids) y = Exp(e)", "(int64[2,3] ids) => (float[2,3,16] y)", table=table)
    assert weights(amp.convert(graph).model)["table"].dtype == np.float16


@pytest.mark.parametrize(
    ("dtype", "given", "rounded"),
    [
        ("fp16", [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-11 + 2**-20, 20000], [1, 1 + 2**-9, 1 + 2**-10, 20000]),
        ("bf16", [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, 20000], [1, 1 + 2**-6, 1 + 2**-7, 19968]),
    ],
)
@pytest.mark.parametrize("rows", [4, 400, 40_000])
def test_weights_round_to_nearest_even_and_are_not_clamped(dtype, given, rounded, rows):
    graph = model("y = MatMul(x, w)", f"(float[2,{rows}] x) => (float[2,4] y)", w=np.tile(given, (rows, 1)))
    assert weights(converted(graph, dtype=dtype, verify=False).model)["w"][-1].astype(float).tolist() == rounded


@pytest.mark.parametrize("read", ["y = Pow(v, a)", "t = Transpose(v) y = Pow(t, a)"])
def test_a_weight_that_an_fp32_node_reads_keeps_its_values(read):
    exact = np.abs(W) + 1 / 3
    result = converted(model(f"a = MatMul(x, v) {read}", "(float[4,4] x) => (float[4,4] y)", v=exact))
    stored = weights(result.model)
    np.testing.assert_array_equal(stored["v"], exact)
    assert stored["v_fp16"].dtype == np.float16
    assert low_ops(result.model) == ["MatMul"]


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        ("conservative", ["MatMul", "MatMul"]),
        ("balanced", ["MatMul", "Tanh", "MatMul"]),
        ("aggressive", ["MatMul", "Tanh", "MatMul", "Exp"]),
        ("weights", []),
    ],
)
def test_levels(level, expected):
    graph = model("a = MatMul(x, w) b = Tanh(a) c = MatMul(b, w) y = Exp(c)")
    assert low_ops(converted(graph, level=level).model) == expected


def test_node_patterns_match_names_and_outputs_and_beat_the_lists():
    graph = model("[first] a = MatMul(x, w) b = MatMul(a, w) c = Exp(b) y = MatMul(c, w)")
    result = converted(graph, keep_fp32=["fir*", "y"], force_low="c", deny=["Exp"])
    assert low_ops(result.model) == ["MatMul", "Exp"]
    assert reasons(result)["first"] == "--keep-fp32: matches 'fir*'"


def test_force_low_cannot_beat_the_schema_and_says_so():
    result = converted(case("quantize_dequantize"), force_low="q")
    assert any("--force-low cannot move 'q'" in note for note in result.report.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_fp32": "nothing*"}, "'nothing\\*' matches no node"),
        ({"force_low": "MatMul"}, "for an op type, use --allow"),
        ({"keep_fp32": "y", "force_low": "*"}, "matches both"),
        ({"io": {"z": "low"}}, "unknown fp32 input or output 'z'"),
        ({"io": "half"}, "choose from keep, low"),
        ({"dtype": "fp8"}, "choose from fp16, bf16"),
        ({"level": "high"}, "choose from conservative"),
        ({"keep_fp23": "y"}, "did you mean 'keep_fp32'"),
        ({"tolerance": {"yy": 1}}, "did you mean 'y'"),
        ({"tolerance": float("nan")}, "finite number"),
        ({"verify": False, "strict": True}, "--strict needs verification"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(amp.InputError, match=message):
        amp.convert(model("y = MatMul(x, w)"), **options)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_io_can_be_low_by_name(dtype):
    graph = model(
        "present = Concat<axis = 0>(past, x) y = MatMul(present, w)",
        "(float[2,4] x, float[3,4] past) => (float[5,4] y, float[5,4] present)",
    )
    result = converted(graph, dtype=dtype, io=["past=low", "pres*=low"])
    types = {v.name: v.type.tensor_type.elem_type for v in (*result.model.graph.input, *result.model.graph.output)}
    assert types == {"x": TensorProto.FLOAT, "past": LOW[dtype], "y": TensorProto.FLOAT, "present": LOW[dtype]}
    assert "Cast" not in ops(converted(graph, dtype=dtype, io="low").model)


def test_a_weight_that_is_an_input_can_still_be_overridden_unless_frozen():
    graph = model("y = MatMul(x, w)", "(float[2,4] x, float[4,4] w) => (float[2,4] y)")
    result = converted(graph)
    feeds = {"x": np.ones((2, 4), np.float32), "w": np.eye(4, dtype=np.float32)}
    np.testing.assert_array_equal(run(result.model, feeds)[0], feeds["x"])
    assert low_ops(result.model) == ["MatMul"]
    assert any("--freeze-initializers" in note for note in result.report.notes)
    frozen = converted(graph, freeze_initializers=True).model
    assert [value.name for value in frozen.graph.input] == ["x"]
    assert weights(frozen)["w"].dtype == np.float16


def test_before_ir_version_4_listed_weights_are_plain_weights():
    graph = model("y = MatMul(x, w)", "(float[2,4] x, float[4,4] w) => (float[2,4] y)", opset=8)
    graph.ir_version = 3
    assert weights(converted(graph).model)["w"].dtype == np.float16


def test_fp64_and_fp16_parts_stay_as_they_are():
    graph = model(
        "d = Cast<to = 11>(x) e = MatMul(d, wd) f = Cast<to = 1>(e) g = MatMul(f, w) "
        "h = Cast<to = 10>(g) i = Relu(h) j = Cast<to = 1>(i) y = MatMul(j, w)"
    )
    graph.graph.initializer.append(numpy_helper.from_array(W.astype(np.float64), "wd"))
    result = converted(graph).model
    assert weights(result)["wd"].dtype == np.float64
    assert ops(result) == ["Cast", "MatMul", "Cast", "MatMul", "Relu", "MatMul", "Cast"]


SCAN = """y, rows = Scan<num_scan_inputs = 1, scan_output_axes = [0],
    body = b (float[4] s, float[4] r) => (float[4] s2, float[4] o) {
    m = MatMul(s, w) s2 = Add(m, r) o = MatMul(r, w) }>(start, x)"""
MAP = """parts = SplitToSequence(x)
    mapped = SequenceMap<body = b (float[1,4] p) => (float[1,4] q) { q = MatMul(p, w) }>(parts)
    y = ConcatFromSequence<axis = 0>(mapped)"""


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "graph",
    [model(SCAN, "(float[2,4] x, float[4] start) => (float[4] y, float[2,4] rows)"), model(MAP)],
    ids=["Scan", "SequenceMap"],
)
def test_products_inside_bodies_become_16_bit(graph, dtype):
    result = converted(graph, dtype=dtype)
    assert (result.report.verdict, result.report.census.work_share) == ("passed", 1)


def test_branches_that_share_names_keep_them():
    branch = "{} = b () => (float[2,4] out) {{ t = MatMul(x, w) out = {}(t) }}"
    graph = model(
        f"s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero) "
        f"y = If(c) <{branch.format('then_branch', 'Exp')}, {branch.format('else_branch', 'Relu')}>",
        zero=0.0,
    )
    result = converted(graph, data=samples(graph, 8))
    bodies = [given.g for node in result.model.graph.node for given in node.attribute if given.g.node]
    assert [body.node[0].output[0] for body in bodies] == ["t", "t"]
    assert result.report.verdict == "passed"
    assert "MatMul" not in low_ops(converted(graph, keep_fp32="t").model)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_names_metadata_and_what_amp_does_not_understand_survive(dtype):
    graph = model("[conv] y = Conv(x, k)", "(float[1,1,5,5] x) => (float[1,1,2,2] y)", 13, k=W.reshape(1, 1, 4, 4))
    graph.producer_name, graph.doc_string, graph.model_version = "trainer", "about", 7
    graph.graph.doc_string = graph.graph.node[0].doc_string = graph.graph.initializer[0].doc_string = "kept"
    graph.graph.node[0].metadata_props.add(key="source", value="line 3")
    helper.set_model_props(graph, {"licence": "MIT"})
    unknown_field = b"\xba\x3e\x02hi"
    graph.MergeFromString(unknown_field)
    result = converted(graph, dtype=dtype).model
    conv = next(node for node in result.graph.node if node.op_type == "Conv")
    assert (result.producer_name, result.doc_string, result.model_version) == ("trainer", "about", 7)
    assert {result.graph.doc_string, conv.doc_string, result.graph.initializer[0].doc_string} == {"kept"}
    assert (conv.name, conv.metadata_props[0].value) == ("conv", "line 3")
    assert [entry.key for entry in result.metadata_props] == ["licence", "amp.version", "amp.plan"]
    assert unknown_field in result.SerializeToString()


def test_new_names_collide_with_none():
    graph = model("x_fp16 = Exp(x) y_fp16 = MatMul(x, w) z = Add(x_fp16, y_fp16) y = MatMul(z, w)")
    assert converted(graph).report.verdict == "passed"


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_sparse_initializer_survives(dtype):
    graph = model("a = Add(x, s) y = MatMul(a, w)", opset=11)
    values, places = numpy_helper.from_array(np.float32([1, 2]), "s"), numpy_helper.from_array(np.int64([0, 5]))
    graph.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 4]))
    result = amp.convert(graph, dtype=dtype, data=samples(graph))
    assert (result.report.verdict, len(result.model.graph.sparse_initializer)) == ("passed", 1)
    assert "MatMul" in low_ops(result.model)


def test_a_model_that_onnxruntime_optimised_converts_though_the_checker_rejects_it():
    graph = model("a = MatMul(x, w) b = SimplifiedLayerNormalization(a, g) y = MatMul(b, w)", g=np.ones(4))
    with pytest.raises(onnx.checker.ValidationError):
        onnx.checker.check_model(graph)
    result = amp.convert(graph, data=samples(graph))
    assert result.report.verdict == "passed"
    assert low_ops(result.model) == ["MatMul", "SimplifiedLayerNormalization", "MatMul"]


def test_outputs_without_a_rank_convert():
    graph = model("y = MatMul(x, w)", "(float[] x) => (float[] y)")
    assert amp.convert(graph, shape={"x": (2, 4)}).report.census.work_share == 1


@pytest.mark.parametrize(("body", "start", "needed"), [("y = MatMul(x, k)", 11, 13), ("y = Conv(x, k)", 11, 22)])
def test_bf16_raises_the_opset_only_as_far_as_needed(body, start, needed):
    graph = model(body, "(float[1,1,4,4] x) => (float[1,1,?,?] y)", start, k=W.reshape(1, 1, 4, 4))
    result = converted(graph, dtype="bf16")
    assert result.model.opset_import[0].version == needed
    assert f"opset raised from {start} to {needed}" in result.report.notes[0]
    assert converted(graph).model.opset_import[0].version == start


def test_bf16_stays_lower_where_onnxruntime_could_not_follow():
    graph = model(
        "n = RandomNormalLike(x) a = Add(x, n) b = MatMul(a, w) y = Conv(b, k)",
        "(float[1,1,4,4] x) => (float[1,1,1,1] y)",
        11,
        k=W.reshape(1, 1, 4, 4),
    )
    result = converted(graph, dtype="bf16")
    assert result.model.opset_import[0].version == 13
    assert reasons(result)["y"] == "schema: Conv takes no bf16 at opset 13"
    assert "MatMul" in low_ops(result.model)
    assert any("no kernel for RandomNormalLike" in note for note in result.report.notes)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_level_weights_halves_the_file_and_runs_in_plain_onnxruntime(dtype):
    graph = mlp(128)
    result = converted(graph, dtype=dtype, level="weights")
    assert result.model.ByteSize() < 0.52 * graph.ByteSize()
    assert (result.report.census.casts, low_ops(result.model)) == (0, [])
    sample = samples(graph, 1)[0]
    np.testing.assert_allclose(run(result.model, sample)[0], run(graph, sample)[0], atol=0.03)


def test_low_weights_stores_those_of_fp32_nodes_unless_the_user_pinned_them():
    result = converted(mlp(), deny=["MatMul"], keep_fp32="m0", low_weights=True)
    assert {name for name, value in weights(result.model).items() if value.dtype == np.float16} == {
        "w1_fp16",
        "w2_fp16",
    }


NORM = (
    "h = MatMul(x, w) sq = {square} ms = ReduceMean(sq, last) e = Add(ms, eps) r = Sqrt(e) {divide} "
    "s = Mul(gamma, n) y = MatMul(s, w)"
)


@pytest.mark.parametrize("square", ["Pow(h, two)", "Mul(h, h)"])
@pytest.mark.parametrize(
    "divide", ["n = Div(h, r)", "i = Reciprocal(r) n = Mul(h, i)", "i = Div(one, r) n = Mul(i, h)"]
)
@pytest.mark.parametrize("opset", [18, 23])
def test_an_rms_norm_is_one_op_where_the_opset_has_it_and_one_fp32_unit_elsewhere(square, divide, opset):
    constants = {"last": [-1], "eps": 1e-6, "two": 2.0, "one": 1.0, "gamma": [1.0, 2, 3, 4]}
    result = converted(model(NORM.format(square=square, divide=divide), opset=opset, **constants))
    assert low_ops(result.model) == ["MatMul", *["RMSNormalization"] * (opset == 23), "MatMul"]
    assert result.report.census.casts == (2 if opset == 23 else 4)


def test_fusing_norms_can_be_switched_off_and_onnxruntime_still_fuses_them(tmp_path):
    import onnxruntime

    graph = case("layernorm_affine_opset17")
    assert "LayerNormalization" in ops(converted(graph).model)
    result = converted(graph, fuse_norms=False).model
    assert "LayerNormalization" not in ops(result)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
    onnxruntime.InferenceSession(result.SerializeToString(), options)
    assert "LayerNormalization" in ops(onnx.load(tmp_path / "optimised.onnx"))


@pytest.mark.parametrize(
    ("deny", "inside"), [(["Pow"], []), ([], ["Mul", "Pow", "Mul", "Add", "Mul", "Tanh", "Add", "Mul"])]
)
def test_no_cast_divides_a_spelled_out_gelu(deny, inside):
    graph = model(
        "h = MatMul(x, w) a = Mul(h, half) p = Pow(h, three) q = Mul(p, c) r = Add(h, q) s = Mul(r, k) t = Tanh(s) "
        "u = Add(t, one) g = Mul(a, u) y = MatMul(g, w)",
        "(float[512,4] x) => (float[512,4] y)",
        **{"half": 0.5, "three": 3.0, "c": 0.044715, "k": 0.7978846, "one": 1.0},
    )
    assert low_ops(converted(graph, deny=deny).model) == ["MatMul", *inside, "MatMul"]


def test_a_long_chain_meets_no_recursion_limit():
    chain = " ".join(f"t{k + 1} = Relu(t{k})" for k in range(5000))
    result = amp.convert(model(f"t0 = MatMul(x, w) {chain} y = MatMul(t5000, w)"), verify=False)
    assert result.report.census.casts == 2


@pytest.mark.parametrize(
    ("op", "opset", "scale", "reached"),
    [
        ('Resize<mode = "nearest">', 10, 0.6, 10),
        ('Resize<mode = "nearest">', 10, 1.7, 22),
        ('Resize<mode = "linear">', 10, 0.6, 22),
        ('Upsample<mode = "linear">', 9, 2, 22),
    ],
)
def test_an_upgrade_keeps_what_an_old_resize_computes(op, opset, scale, reached):
    io = "(float[1,1,13,13] x) => (float[1,1,?,?] y)"
    graph = model(f"c = Conv(x, k) y = {op}(c, s)", io, opset, k=W.reshape(1, 1, 4, 4), s=[1.0, 1, scale, scale])
    assert converted(graph, dtype="bf16", tune=False).model.opset_import[0].version == reached


def test_a_function_of_an_older_opset_takes_a_weight():
    graph = case("local_function")
    graph.functions[0].opset_import[0].version = 17
    assert converted(graph).report.census.work_share == 1


def test_aggressive_leaves_quantisation_in_fp32():
    graph = case("quantize_dequantize")
    graph.opset_import[0].version, graph.ir_version = 23, 11
    assert low_ops(converted(graph, level="aggressive").model) == ["MatMul", "MatMul"]
