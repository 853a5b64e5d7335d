"""Pieces of transformers in ONNX text, in several spellings, and inputs for them."""

from dataclasses import replace

import numpy as np
import onnx
from graphs import model, run

from amp.pipeline.request import Request
from amp.prepare.inlining import open_model
from amp.prepare.passes import prepare
from amp.settings import Settings

LOWEST = float(np.finfo(np.float32).min)
WIDTH, HEADS, SIZE = 64, 4, 16

_PADDING = "flags = Unsqueeze(mask, one_two) kept = Cast<to = 9>(flags) "
_POSITIONS = (
    "qs = Shape(queries) new = Gather(qs, i2) first = Sub(total, new) "
    "columns = Range(i0, total, i1) places = Range(first, total, i1) rows = Unsqueeze(places, axis1) "
    "earlier = LessOrEqual(columns, rows) "
)
MASKS = {
    "none": "masked = Identity(scores)",
    "padding, by arithmetic": "flags = Unsqueeze(mask, one_two) f = Cast<to = 1>(flags) off = Sub(one, f) "
    "added = Mul(off, lowest) masked = Add(scores, added)",
    "padding, mild": _PADDING + "added = Where(kept, zero, mild) masked = Add(scores, added)",
    "padding, filled": _PADDING + "masked = Where(kept, scores, lowest)",
    "causal": _POSITIONS + "added = Where(earlier, zero, lowest) masked = Add(scores, added)",
    "causal and padding": _PADDING + _POSITIONS + "both = And(kept, earlier) added = Where(both, zero, lowest) "
    "masked = Add(scores, added)",
    "two that add up": _PADDING + _POSITIONS + "a = Where(kept, zero, billion) b = Where(earlier, zero, billion) "
    "half = Add(scores, a) masked = Add(half, b)",
    "two triangles": _POSITIONS + "own = Sub(rows, first) later = Greater(columns, rows) above = Greater(columns, own) "
    "both = And(later, above) added = Where(both, lowest, zero) masked = Add(scores, added)",
    "a window": _POSITIONS + "start = Sub(rows, i2) near = Greater(columns, start) both = And(near, earlier) "
    "added = Where(both, zero, lowest) masked = Add(scores, added)",
    "a window and padding": _PADDING + _POSITIONS + "start = Sub(rows, i3) near = Greater(columns, start) "
    "seen = And(near, earlier) both = And(seen, kept) added = Where(both, zero, lowest) masked = Add(scores, added)",
    "alibi from the end": _POSITIONS + "gap = Sub(columns, total) far = Cast<to = 1>(gap) slope = Mul(far, slopes) "
    "a = Where(earlier, zero, lowest) biased = Add(scores, slope) masked = Add(biased, a)",
    "position bias and padding": _PADDING + _POSITIONS + "gap = Sub(columns, rows) far = Cast<to = 1>(gap) "
    "slope = Mul(far, slopes) a = Where(kept, zero, lowest) added = Add(slope, a) masked = Add(scores, added)",
}


_ANGLES = {
    "stored": "xs = Shape(x) n = Slice(xs, axis1, axis2) cos = Slice(cosines, axis0, n) sin = Slice(sines, axis0, n) ",
    "computed": "pf = Cast<to = 1>(position_ids) pu = Unsqueeze(pf, one_three) half_angles = Mul(pu, frequencies) "
    "angles = Concat<axis = -1>(half_angles, half_angles) cos = Cos(angles) sin = Sin(angles) ",
}


def _weights(kv_heads):
    random, kv_width = np.random.default_rng(0), kv_heads * SIZE
    angles = np.arange(64)[:, None] / 10 ** np.linspace(0, 2, SIZE // 2)
    weights = {"wo": random.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5}
    for name, width in (("q", WIDTH), ("k", kv_width), ("v", kv_width)):
        weights[f"w{name}"] = random.standard_normal((WIDTH, width)) / WIDTH**0.5
        weights[f"b{name}"] = random.standard_normal(width) / 4
    return weights | {
        "q_shape": [0, 0, HEADS, SIZE],
        "kv_shape": [0, 0, kv_heads, SIZE],
        "merged": [0, 0, WIDTH],
        "repeats": [1, 1, HEADS // kv_heads, 1, 1],
        "ungrouped": [0, HEADS, -1, SIZE],
        "cosines": np.tile(np.cos(angles), 2),
        "sines": np.tile(np.sin(angles), 2),
        "frequencies": 1 / 10 ** np.linspace(0, 2, SIZE // 2),
        "slopes": np.linspace(0.1, 0.4, HEADS).reshape(1, HEADS, 1, 1),
        **{"i0": 0, "i1": 1, "i2": 2, "i3": 3, "axis0": [0], "axis1": [1], "axis2": [2], "axis3": [3]},
        **{"one_two": [1, 2], "one_three": [1, 3]},
        **{"middle": [SIZE // 2], "end": [SIZE], "root": SIZE**0.5, "fourth_root": SIZE**-0.25},
        **{"zero": 0.0, "one": 1.0, "lowest": LOWEST, "billion": -1e9, "mild": -1e4, "cap": 1.5},
    }


def _turned(name):
    return (
        f"{name}_a = Slice({name}_t, axis0, middle, axis3) {name}_b = Slice({name}_t, middle, end, axis3) "
        f"{name}_n = Neg({name}_b) {name}_h = Concat<axis = -1>({name}_n, {name}_a) {name}_c = Mul({name}_t, cos) "
        f"{name}_s = Mul({name}_h, sin) {name}_new = Add({name}_c, {name}_s) "
    )


def attention(
    mask="none", *, kv_heads=HEADS, rotary=False, past=False, cross=False, split_scale=False, softcap=False, opset=18
):
    """One attention layer with dynamic batch and lengths. With `rotary="computed"`, it takes position ids."""
    inputs, outputs = [f"float[batch,length,{WIDTH}] x"], [f"float[batch,length,{WIDTH}] y"]
    inputs += [f"float[batch,keys,{WIDTH}] memory"] if cross else []
    keys = "keys" if cross else "all" if past else "length"
    inputs += [f"int64[batch,{keys}] mask"] if "mask," in MASKS[mask] else []
    inputs += ["int64[batch,length] position_ids"] if rotary == "computed" else []
    body = _ANGLES.get(rotary, _ANGLES["stored"]) if rotary else ""
    for name, source in (("q", "x"), ("k", "memory" if cross else "x"), ("v", "memory" if cross else "x")):
        body += f"{name}_p = MatMul({source}, w{name}) {name}_f = Add({name}_p, b{name}) "
        body += f"{name}_r = Reshape({name}_f, {'q_shape' if name == 'q' else 'kv_shape'}) "
        body += f"{name}_t = Transpose<perm = [0, 2, 1, 3]>({name}_r) "
        body += _turned(name) if rotary and name != "v" else f"{name}_new = Identity({name}_t) "
    body += "queries = Identity(q_new) "
    for name, result in (("k", "keys"), ("v", "values")):
        last = f"{name}_new"
        if past:
            inputs.append(f"float[batch,{kv_heads},before,{SIZE}] past_{name}")
            outputs.append(f"float[batch,{kv_heads},all,{SIZE}] present_{name}")
            body, last = body + f"present_{name} = Concat<axis = 2>(past_{name}, {last}) ", f"present_{name}"
        if kv_heads < HEADS:
            body += f"{name}_u = Unsqueeze({last}, axis2) {name}_e = Expand({name}_u, repeats) "
            body += f"{result} = Reshape({name}_e, ungrouped) "
        else:
            body += f"{result} = Identity({last}) "
    if past:
        body += "ps = Shape(past_k) old = Gather(ps, i2) ns = Shape(k_new) now = Gather(ns, i2) total = Add(old, now) "
    else:
        body += "ks = Shape(keys) total = Gather(ks, i2) "
    body += "columns_first = Transpose<perm = [0, 1, 3, 2]>(keys) "
    if split_scale:
        body += "left = Mul(queries, fourth_root) right = Mul(columns_first, fourth_root) scores = MatMul(left, right) "
    elif softcap:
        body += "product = MatMul(queries, columns_first) scaled = Div(product, root) "
        body += "small = Div(scaled, cap) bent = Tanh(small) scores = Mul(bent, cap) "
    else:
        body += "product = MatMul(queries, columns_first) scores = Div(product, root) "
    body += f"{MASKS[mask]} shares = Softmax<axis = -1>(masked) mixed = MatMul(shares, values) "
    body += "back = Transpose<perm = [0, 2, 1, 3]>(mixed) joined = Reshape(back, merged) y = MatMul(joined, wo)"
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    used = {name: value for name, value in _weights(kv_heads).items() if name in words}
    return model(body, f"({', '.join(inputs)}) => ({', '.join(outputs)})", opset, **used)


def feeds(proto, batch, length, padding="none", before=3):
    """`padding` is none, right, left, holes, or whole: the first row of the batch has no key at all."""
    random = np.random.default_rng(length)
    sizes = {
        "batch": batch,
        "rows": batch,
        "length": length,
        "keys": length + 2,
        "before": before,
        "all": before + length,
    }
    sample = {}
    for value in proto.graph.input:
        shape = [dim.dim_value or sizes[dim.dim_param] for dim in value.type.tensor_type.shape.dim]
        sample[value.name] = random.standard_normal(shape).astype(np.float32)
    if "position_ids" in sample:
        sample["position_ids"] = np.tile(np.arange(length), (batch, 1)) + before * ("past_k" in sample)
    if "mask" in sample:
        sample["mask"] = np.ones(sample["mask"].shape, np.int64)
        places = {"none": slice(0), "right": slice(-2, None), "left": slice(2), "holes": slice(1, None, 2)}
        sample["mask"][0, slice(None) if padding == "whole" else places[padding]] = 0
    return sample


def run_passes(proto, *, kernels=None, **options):
    """The model that planning would start from, unchecked, so that a wrong fusion is not dropped."""
    request = Request(Settings.from_keywords("convert", options))
    request.target = replace(request.target, fusion=replace(request.target.fusion, **kernels or {}))
    return prepare(open_model(proto), request.pass_options(request.dtype))


def assert_same_results(original, prepared, sample, tolerance=2e-5):
    for expected, actual in zip(run(original, sample), run(prepared.view.model.to_proto(), sample), strict=True):
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def two_layers(layer):
    """The layer twice, with one mask and weights of its own for each. The second reads the first one's result."""
    graph, second = layer.graph, onnx.compose.add_prefix(layer, "second_").graph
    inputs = {f"second_{value.name}": value.name for value in graph.input} | {"second_x": "first_y"}
    graph.node[-1].output[0], second.node[-1].output[0] = "first_y", "y"
    for node in second.node:
        node.input[:] = [inputs.get(name, name) for name in node.input]
    graph.node.extend(second.node)
    graph.initializer.extend(second.initializer)
    return layer
