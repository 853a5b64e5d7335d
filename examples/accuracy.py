"""Judge a conversion by accuracy, in place of output error. Needs scikit-learn, and no network.

Writes digits.onnx to the current folder. From this folder, the command line then does the same:

    amp convert digits.onnx --dtype bf16 --metric accuracy:accuracy --max-drop 0.005
"""

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import amp

IMAGES, LABELS = load_digits(return_X_y=True)
TRAIN, TEST = slice(0, 1200), slice(1200, None)


def accuracy(run):
    """amp calls this with a function that runs the original, or a conversion, on one dict of inputs."""
    logits = run({"pixels": IMAGES[TEST] / 16})["logits"]
    return np.mean(logits.argmax(axis=1) == LABELS[TEST])


def trained_model():
    classifier = MLPClassifier((64,), solver="lbfgs", random_state=0).fit(IMAGES[TRAIN] / 16, LABELS[TRAIN])
    model = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18]>
    digits (float[batch, 64] pixels) => (float[batch, 10] logits) {
        inner = Gemm(pixels, w1, b1)
        hidden = Relu(inner)
        logits = Gemm(hidden, w2, b2)
    }
    """)
    for name, values in zip(("w1", "w2", "b1", "b2"), (*classifier.coefs_, *classifier.intercepts_), strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    return model


if __name__ == "__main__":
    onnx.save(trained_model(), "digits.onnx")
    report = amp.convert("digits.onnx", dtype="bf16", metric=accuracy, max_drop=0.005).report
    metric = report.verification.metric
    print(f"{report.verdict}: accuracy {metric.original:.2%} in fp32, {metric.converted:.2%} in bf16")
