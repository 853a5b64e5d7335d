"""No damaged plan, list, target, configuration or sample is an internal error.

The mutations are seeded. AMP_MUTATIONS=2000 tries that many of each kind of file, in place of a few.
"""

import copy
import io
import json
import math
import os
import random
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import ROOT, case, mlp, model, samples

import amp

SEEDS = range(int(os.environ.get("AMP_MUTATIONS", 20)))
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 13, 25, 99, 2**31, -(2**63), 10**30, 0.5, 1e-320, 1e300, math.inf, math.nan),
    *("", " ", "x", "y", "\0", "a\nb", "\ud800", "é" * 300, "*", "[", "13+", "fp16", "bf16", "fp32"),
    *("MatMul", "Cast", "com.microsoft.Gelu", ".", [], [[]], [None], ["x"], [0], [-1, 99], {}, {"": {}}, {"op": 1}),
]
LISTS = {
    "format": 1,
    "replace": False,
    "allow": ["Softmax", {"op": "Relu", "own": True}],
    "deny": ["Tanh", {"op": "ReduceMean", "when": {"keepdims": [0, 1]}}, {"op": "Softmax", "when": {"axis": 0}}],
    "bf16": {"fallback": ["Exp"]},
}
CONFIGURATION = {
    "format": 1,
    "min-work": 0.5,
    "max-size": "1MB",
    "report": ["r.html", "r.json", "r.xml", "r.md"],
    "tolerance": {"y": 0.05},
    "max-trials": 5,
    "opset": 20,
    "io": {"x": "low"},
    "judge": {"y": "logits"},
    "max-shape": {"x": "9x64"},
    "models": [{"model": "model.onnx", "data": "data", "dtype": "bf16", "output": "out.onnx", "keep-fp32": ["m0"]}],
}


def places(tree):
    """Each container in the tree, with each of its keys."""
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def mutated(tree, chance):
    tree = copy.deepcopy(tree)
    for _ in range(chance.choice([1, 1, 2])):
        everywhere = list(places(tree))
        holder, key = chance.choice(everywhere)
        others = [other[name] for other, name in everywhere]
        alike = [value for value in [*others, *ODD_VALUES] if type(value) is type(holder[key])]
        kind = chance.choice(["odd", "alike", "alike", "remove", "rename", "graft"])
        if kind == "remove":
            del holder[key]
        elif kind == "rename" and isinstance(holder, dict):
            holder[chance.choice([value for value in [*others, *ODD_VALUES] if isinstance(value, str)])] = holder.pop(
                key
            )
        elif kind == "graft" and isinstance(holder, dict):
            donor, name = chance.choice(everywhere)
            holder[str(name)] = copy.deepcopy(donor[name])
        else:
            holder[key] = copy.deepcopy(chance.choice(alike if kind == "alike" else ODD_VALUES))
    return tree


def damaged(content, chance):
    """Cut short, or with a few bytes changed."""
    content, at = bytearray(content), chance.randrange(len(content))
    if chance.random() < 0.2:
        return bytes(content[:at])
    for _ in range(chance.choice([1, 3])):
        near_an_end = chance.randrange(-150, 150) % len(content)  # where the headers are
        content[chance.choice([at, near_an_end])] = chance.choice([0, 255, ord("9"), chance.randrange(256)])
    return bytes(content)


def toml(value, top=True):
    if isinstance(value, dict):
        pairs = [f"{json.dumps(key)} = {toml(member, top=False)}" for key, member in value.items()]
        return "\n".join(pairs) if top else "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(toml(member, top=False) for member in value) + "]"
    if value is None:
        return "1979-05-27"  # TOML has no null, but it has dates
    return repr(value) if isinstance(value, float) else json.dumps(value)


def text_mutation(tree, spelt, chance):
    if chance.random() < 0.1:
        return damaged(spelt(tree).encode(), chance)
    return spelt(mutated(tree, chance)).encode()


def assert_no_internal_error(cli, name, content_for, *arguments):
    bugs, codes = {}, set()
    for seed in SEEDS:
        Path(name).write_bytes(content_for(random.Random(seed)))
        ran = cli("convert", *arguments)
        codes.add(ran.code)
        if ran.code not in (0, 1, 2, 3):
            bugs["\n".join(ran.err.splitlines()[-6:-1])] = seed
    assert not bugs, "\n\n".join(f"seed {seed}:\n{trace}" for trace, seed in bugs.items())
    assert len(codes) > 1, "some mutations should be refused, and some should get through"


def save(proto, scale=1.0):
    onnx.save(proto, "model.onnx")
    np.savez("sample.npz", **samples(proto, scale=scale)[0])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("layernorm_affine_opset17", {"low_weights": True, "io": "low"}),
        ("matmul_overflows", {}),
        ("loop_carried_state", {"dtype": "bf16"}),
    ],
)
def test_plans(cli, name, options):
    save(case(name))
    amp.convert("model.onnx", data="sample.npz", save_plan="plan.json", **options)
    plan = json.loads(Path("plan.json").read_text())
    arguments = "model.onnx", "--data", "sample.npz", "--plan", "plan.json", "--report", "r.html"
    assert_no_internal_error(cli, "plan.json", lambda chance: text_mutation(plan, json.dumps, chance), *arguments)


def test_lists(cli):
    save(model("a = MatMul(x, w) b = Softmax(a) c = Tanh(b) d = ReduceMean(c) e = Relu(a) y = Mul(e, d)"))
    arguments = "model.onnx", "--data", "sample.npz", "--lists", "lists.toml"
    assert_no_internal_error(cli, "lists.toml", lambda chance: text_mutation(LISTS, toml, chance), *arguments)


@pytest.mark.parametrize("name", ["cuda", "webgpu"])
def test_targets(cli, name):
    save(case("layernorm_affine_opset17"))
    target = tomllib.loads((ROOT / "lists" / "targets" / f"{name}.toml").read_text())
    used = {"MatMul", "Add", "LayerNormalization", "Cast"}  # or most mutations would hit other ops' rows
    target["kernels"] = {
        dtype: {op: ops[op] for op in sorted(used & set(ops))} for dtype, ops in target["kernels"].items()
    }
    arguments = "model.onnx", "--data", "sample.npz", "--target", "npu.toml", "--save-plan", "plan.json"
    assert_no_internal_error(cli, "npu.toml", lambda chance: text_mutation(target, toml, chance), *arguments)


def test_configurations(cli):
    def content(chance):
        onnx.save(mlp(), "model.onnx")
        return text_mutation(CONFIGURATION, toml, chance)

    assert_no_internal_error(cli, "amp.toml", content, "--config", "amp.toml")


def odd_array(array, chance):
    dtype = chance.choice(
        ["f2", ">f4", "f8", "g", "i1", "u8", "?", "c8", "U3", "S2", "V2", "V4", "M8[s]", "f4,f4", "O"]
    )
    changes = [
        lambda: np.ones(array.shape, dtype),
        lambda: np.full(array.shape, chance.choice([np.nan, np.inf, -1e300, 3e38, 1e-45, 0, -1, 2**63])),
        lambda: array[:0],
        lambda: array[None],
        lambda: array.ravel()[0],
        lambda: array.T,
        lambda: np.asfortranarray(np.concatenate([array] * 3)),
    ]
    return chance.choice(changes)()


@pytest.mark.parametrize("suffix", ["npz", "npy"])
def test_samples(cli, suffix):
    arrays = {"x": np.ones((2, 4), np.float32)}
    if suffix == "npz":
        arrays["ids"] = np.array([0, 3])
        io_types = "(float[N,4] x, int64[N] ids) => (float[N,4] y)"
        onnx.save(model("e = Gather(w, ids) a = Add(x, e) y = MatMul(a, w)", io_types), "model.onnx")
    else:
        onnx.save(model("a = MatMul(x, w) y = Softmax(a)", "(float[N,4] x) => (float[N,4] y)"), "model.onnx")

    def content(chance):
        changed, name, file = dict(arrays), chance.choice(sorted(arrays)), io.BytesIO()
        in_bytes = chance.random() < 0.4
        if not in_bytes:
            changed[name] = odd_array(changed[name], chance)
        if suffix == "npy":
            np.save(file, changed["x"])
        else:
            chance.choice([np.savez, np.savez_compressed])(file, **changed)
        return damaged(file.getvalue(), chance) if in_bytes else file.getvalue()

    arguments = "model.onnx", "--data", f"sample.{suffix}", "--report", "r.html", "--report", "r.json"
    assert_no_internal_error(cli, f"sample.{suffix}", content, *arguments)
