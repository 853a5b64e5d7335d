"""Train a digit classifier through onnxruntime in emulated fp16, with dynamic loss scaling.

Needs scikit-learn, and no network.
"""

import numpy as np
import onnx
import onnxruntime
from sklearn.datasets import load_digits

import amp

STEP = onnx.parser.parse_model("""
<ir_version: 9, opset_import: ["": 18]>
step (float[batch, 64] x, float[batch, 10] target, float[64, 128] w1, float[128, 10] w2, float seed)
    => (float[batch, 10] logits, float[64, 128] grad_w1, float[128, 10] grad_w2)
<float ratio = {0.1}, float keep = {0.9}, bool training = {1}, float zero = {0}>
{
    inner = MatMul(x, w1)
    hidden = Relu(inner)
    dropped, mask = Dropout<seed = 1>(hidden, ratio, training)
    logits = MatMul(dropped, w2)
    log_p = LogSoftmax(logits)

    p = Exp(log_p)
    miss = Sub(p, target)
    d_logits = Mul(miss, seed)
    grad_w2 = Gemm<transA = 1>(dropped, d_logits)
    d_dropped = Gemm<transB = 1>(d_logits, w2)
    active = Greater(inner, zero)
    open = And(mask, active)
    d_hidden = Div(d_dropped, keep)
    d_inner = Where(open, d_hidden, zero)
    grad_w1 = Gemm<transA = 1>(x, d_inner)
}
""")
IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = (IMAGES / 16).astype(np.float32)
TRAIN, TEST = slice(0, 1200), slice(1200, None)
STEPS, RATE = 600, 0.5


def session(model):
    """The twin's roundings only stay with optimisation off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1  # the model is too small to gain from more
    inner = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in inner.get_outputs()]
    return lambda feeds: dict(zip(names, inner.run(None, feeds), strict=True))


def batch(weights, rows=TRAIN):
    """The seed is the derivative of the mean loss by each row's loss."""
    x, target = IMAGES[rows], np.eye(10, dtype=np.float32)[LABELS[rows]]
    return {"x": x, "target": target, "seed": np.array(1 / len(x), np.float32), **weights}


def scaler(scale=2.0**16):
    return {"loss_scale": np.array(scale, np.float32), "good_steps": np.array(0), "bad_steps": np.array(0)}


def first_weights():
    random = np.random.default_rng(0)
    return {
        "w1": random.standard_normal((64, 128), np.float32) / 8,
        "w2": random.standard_normal((128, 10), np.float32) / 11,
    }


def step(run, weights, state):
    """After an overflow the gradients are zeros, so the update skips itself."""
    out = run(batch(weights) | state)
    return {name: w - RATE * out[f"grad_{name}"] for name, w in weights.items()}, {
        key: out[f"next_{key}"] for key in state
    }


def train(model, state):
    run, weights = session(model), first_weights()
    for _ in range(STEPS):
        weights, state = step(run, weights, state)
    return weights


def logits(weights, rows):
    return np.maximum(IMAGES[rows] @ weights["w1"], 0) @ weights["w2"]


def accuracy(weights):
    return np.mean(logits(weights, TEST).argmax(axis=1) == LABELS[TEST])


def lost_gradients(twin, weights, scale):
    """On the digits that the model is surest of, whose gradients are smallest: the share that became 0."""
    best_two = np.sort(logits(weights, TRAIN), axis=1)[:, -2:]
    feeds = batch(weights, np.argsort(best_two[:, 0] - best_two[:, 1])[:200])
    feeds["seed"] = batch(weights)["seed"]
    exact, rounded = session(STEP)(feeds)["grad_w1"], session(twin)(feeds | scaler(scale))["grad_w1"]
    return np.mean(rounded[exact != 0] == 0)


def main():
    result = amp.convert(STEP, data=batch(first_weights()), loss_seed="seed", gradients="grad_*")
    twin = amp.twin(result.model)
    in_fp32, in_fp16 = train(STEP, {}), train(twin, scaler())
    after, state = step(session(twin), in_fp16, scaler(2.0**40))
    return {
        "verdict": result.report.verdict,
        "work in 16 bits": result.report.census.work_share,
        "accuracy in fp32": accuracy(in_fp32),
        "accuracy in scaled fp16": accuracy(in_fp16),
        "gradients lost without scaling": lost_gradients(twin, in_fp32, 1),
        "gradients lost with scaling": lost_gradients(twin, in_fp32, 2.0**16),
        "overflow skips the step": all(np.array_equal(after[name], in_fp16[name]) for name in after),
        "overflow multiplies the scale by": float(state["loss_scale"]) / 2.0**40,
    }


if __name__ == "__main__":
    for what, value in main().items():
        print(f"{what}: {value:.3g}" if isinstance(value, float) else f"{what}: {value}")
