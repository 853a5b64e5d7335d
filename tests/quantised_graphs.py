"""Small models with weights that are large enough to be quantised."""

import numpy as np
import onnxruntime
from graphs import model

WIDTH = 128


def matrix(rows, columns, seed):
    return np.random.default_rng(seed).standard_normal((rows, columns)) / rows**0.5


def correlated(count=10, rows=96, seed=0):
    """Inputs whose channels go together, as those of real layers do."""
    random = np.random.default_rng(seed)
    mixing = matrix(12, WIDTH, 99)
    draws = (
        random.standard_normal((rows, 12)) @ mixing + 0.1 * random.standard_normal((rows, WIDTH)) for _ in range(count)
    )
    return [{"x": np.float32(draw)} for draw in draws]


def two_paths(opset=18, seed=0):
    """`faint` adds a hundredth of what `strong` does, so it can do with fewer bits."""
    body = "a = MatMul(x, strong) b = MatMul(x, faint) t = Tanh(b) c = Mul(t, small) y = Add(a, c)"
    weights = {"strong": matrix(WIDTH, WIDTH, seed), "faint": matrix(WIDTH, WIDTH, seed + 1), "small": 0.01}
    return model(body, f"(float[N,{WIDTH}] x) => (float[N,{WIDTH}] y)", opset=opset, **weights)


def tied(stored_twice=False):
    table = matrix(WIDTH, 300, 0).T * 3
    head = "logits = MatMul(h, head)" if stored_twice else "t = Transpose(table) logits = MatMul(h, t)"
    weights = {"table": table, "v": matrix(WIDTH, WIDTH, 1), **({"head": table.T} if stored_twice else {})}
    body = f"e = Gather(table, ids) p = MatMul(e, v) h = Tanh(p) {head}"
    return model(body, "(int64[B,T] ids) => (float[B,T,300] logits)", **weights)


def token_samples(count=10):
    return [{"ids": np.random.default_rng(seed).integers(0, 300, (2, 40))} for seed in range(count)]


def run_file(proto, sample, level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 3
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, sample)[0]


def off_by(original, converted, sample, **options):
    want = run_file(original, sample)
    return np.linalg.norm(run_file(converted, sample, **options) - want) / np.linalg.norm(want)


def bits_of(result):
    """By the name of the original's weight; those that are not quantised are left out."""
    return {each.name.rpartition("_q")[0]: each.bits for each in result.report.census.weights if each.bits < 16}
