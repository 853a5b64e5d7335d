import tomllib

import pytest
from graphs import converted, low_ops, model, reasons
from onnx import defs

import amp
from amp.graph.schemas import known_ops
from amp.policy.lists import KINDS
from amp.policy.printing import lists_as_toml
from amp.policy.tables import BUILT_IN
from amp.settings import OpLists

CHAIN = model("a = MatMul(x, w) b = Tanh(a) c = MatMul(b, w) y = Exp(c)")
COMMON = """Attention MultiHeadAttention GroupQueryAttention SkipLayerNormalization EmbedLayerNormalization
BiasGelu FastGelu Gelu QuickGelu FusedMatMul FusedConv MatMulNBits RotaryEmbedding GroupNorm"""


def listed(dtype):
    table = tomllib.loads(lists_as_toml(dtype, OpLists()))
    return {op: kind for kind in KINDS for op in table[kind] if isinstance(op, str)}


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_float_op_is_classified(dtype):
    def takes_floats(schema):
        return any("tensor(float)" in spelt for p in (*schema.inputs, *schema.outputs) for spelt in p.types)

    wanted = {schema.name for schema in defs.get_all_schemas() if not schema.domain and takes_floats(schema)}
    wanted |= {f"com.microsoft.{name}" for name in COMMON.split()}
    assert wanted - listed(dtype).keys() == set()


def test_the_built_in_lists_name_real_ops():
    unknown = listed("fp16").keys() - known_ops()
    assert not unknown or defs.onnx_opset_version() < 29  # older releases lack the newest ops
    assert {path.stem for path in BUILT_IN.glob("*.toml")} == set(KINDS)


def test_the_lists_differ_by_dtype_where_only_range_matters():
    assert (listed("fp16")["ReduceL2"], listed("bf16")["ReduceL2"]) == ("deny", "fallback")


@pytest.mark.parametrize(("mode", "low"), [("", True), ('<mode = "linear">', True), ('<mode = "cubic">', False)])
def test_conditions_on_attributes(mode, low):
    graph = model(
        f"a = MatMul(x, w) b = Resize{mode}(a, , s) y = MatMul(b, w)",
        "(float[1,1,2,4] x) => (float[1,1,4,4] y)",
        s=[1.0, 1, 2, 1],
    )
    assert ("Resize" in low_ops(converted(graph).model)) == low


def test_a_condition_holds_for_an_attributes_default(tmp_path):
    (tmp_path / "lists.toml").write_text('deny = [{ op = "LeakyRelu", when = { alpha = 0.01 } }]')
    graph = model("a = MatMul(x, w) b = LeakyRelu(a) c = LeakyRelu<alpha = 0.5>(b) y = MatMul(c, w)")
    assert reasons(converted(graph, lists=tmp_path / "lists.toml"))["b"].endswith("alpha = 0.01 is on your deny list")


def test_flags_move_ops():
    assert low_ops(converted(CHAIN, allow=["Exp"], deny="Tanh").model) == ["MatMul", "MatMul", "Exp"]
    assert low_ops(converted(CHAIN, deny="Tanh, MatMul").model) == []


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_extends_the_lists_and_flags_beat_it(tmp_path, encoding, newline):
    path = tmp_path / "mes listes é.toml"
    path.write_text('format = 1\ndeny = ["Tanh"]\n[bf16]\nallow = ["Exp"]\n', encoding=encoding, newline=newline)
    assert low_ops(converted(CHAIN, lists=path).model) == ["MatMul", "MatMul"]
    assert low_ops(converted(CHAIN, lists=path, dtype="bf16", allow="Tanh").model) == [
        "MatMul",
        "Tanh",
        "MatMul",
        "Exp",
    ]


def test_a_file_can_replace_the_lists(tmp_path):
    (tmp_path / "lists.toml").write_text('replace = true\nallow = ["Tanh"]')
    result = converted(CHAIN, lists=tmp_path / "lists.toml")
    assert low_ops(result.model) == ["Tanh"]
    assert reasons(result)["a"] == "unlisted: MatMul is in no list"


def test_what_amp_lists_prints_is_a_lists_file(cli, folder):
    printed = cli("lists", "--deny", "Tanh").out
    (folder / "all.toml").write_text(printed)
    assert "Tanh" in tomllib.loads(printed)["deny"]
    assert cli("lists", "--lists", "all.toml").out == printed


def test_hazards_beat_the_users_lists():
    graph = model("a = MatMul(x, w) y = Add(a, k)", k=1e9)
    assert reasons(converted(graph, allow="Add"))["y"].startswith("constant too large")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('allow = ["Softmax"]\ndeny = ["Softmax"]', "Softmax is in two lists, allow and deny"),
        ('allow = ["Sofmax"]', "did you mean 'Softmax'"),
        ('allow = ["matmul"]', "did you mean 'MatMul'"),
        ('allow = ["BiasGelu"]', "did you mean 'com.microsoft.BiasGelu'"),
        ('alow = ["Exp"]', "did you mean 'allow'"),
        ('[fp16]\ndenny = ["Exp"]', "did you mean 'deny'"),
        ('allow = "Exp"', "must be a list"),
        ("allow = [3]", "neither an op name"),
        ('deny = [{ op = "Resize", when = { mod = "cubic" } }]', "did you mean 'mode'"),
        ("format = 2", "format 2 is unknown"),
        ("allow = [", "lists.toml: "),
    ],
)
def test_mistakes_in_a_file_are_named(tmp_path, text, message):
    (tmp_path / "lists.toml").write_text(text)
    with pytest.raises(amp.InputError, match=message):
        amp.convert(CHAIN, lists=tmp_path / "lists.toml")


def test_one_op_in_two_flags_is_an_error():
    with pytest.raises(amp.InputError, match="Exp is in two lists"):
        amp.convert(CHAIN, allow="Exp", fallback="Exp")


MIXED = model(
    "a = MatMul(x, w) b = Tanh(a) c = MatMul(b, w) d = Exp(c) e = MatMul(d, w) n = ReduceL2(e) f = Mul(e, n) "
    "y = MatMul(f, w)"
)


@pytest.mark.parametrize("level", ["conservative", "balanced", "aggressive", "weights"])
@pytest.mark.parametrize(("printed_for", "dtype"), [("fp16", "fp16"), ("fp16", "bf16"), ("bf16", "fp16")])
@pytest.mark.parametrize("flags", [{}, {"fallback": ("Tanh",), "deny": ("Exp",)}, {"allow": ("Exp",)}])
def test_the_printed_lists_change_nothing(flags, printed_for, dtype, level, tmp_path):
    (tmp_path / "l.toml").write_text(lists_as_toml(printed_for, OpLists(**flags)))
    direct = converted(MIXED, dtype=dtype, level=level, verify=False, **flags)
    by_file = converted(MIXED, dtype=dtype, level=level, verify=False, lists=tmp_path / "l.toml")
    assert by_file.model.SerializeToString() == direct.model.SerializeToString()
    assert by_file.report.notes == direct.report.notes


def test_an_edit_of_the_printed_lists_is_the_users_own(tmp_path):
    text = lists_as_toml("fp16", OpLists()).replace('    "Exp",\n', "").replace("allow = [", 'allow = ["Exp",', 1)
    (tmp_path / "l.toml").write_text(text)
    result = converted(CHAIN, level="conservative", verify=False, lists=tmp_path / "l.toml")
    assert low_ops(result.model) == ["MatMul", "MatMul", "Exp"]


def test_a_short_file_that_replaces_the_lists_is_all_the_users_own(tmp_path):
    (tmp_path / "l.toml").write_text('replace = true\nallow = ["MatMul"]\nfallback = ["Tanh"]')
    result = converted(CHAIN, level="conservative", verify=False, lists=tmp_path / "l.toml")
    assert low_ops(result.model) == ["MatMul", "Tanh", "MatMul"]


def test_an_entry_that_is_overruled_says_by_what():
    body = "a = MatMul(x, w) m = ReduceMean(a, last) d = Sub(a, m) q = Mul(d, d) v = ReduceMean(q, last) "
    graph = model(body + "e = Add(v, eps) r = Sqrt(e) n = Div(d, r) y = MatMul(n, w)", last=[-1], eps=1e-12)
    result = converted(graph, allow="ReduceMean", fuse_norms=False, verify=False)
    note = next(note for note in result.report.notes if note.startswith("ReduceMean is on your allow list"))
    assert "constant too small" in note
    assert "ReduceMean" not in low_ops(result.model)


def test_a_condition_on_a_date_is_refused(tmp_path):
    (tmp_path / "l.toml").write_text('deny = [{ op = "Softmax", when = { axis = 1979-05-27 } }]')
    with pytest.raises(amp.InputError, match="'axis' of Softmax is compared with neither"):
        amp.convert(CHAIN, lists=tmp_path / "l.toml")
