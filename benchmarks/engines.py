"""amp in TensorRT's builder and on OpenVINO, each beside its peer: engines.py tensorrt|openvino ZOO [NAME ...]

For TensorRT the peer is onnxruntime's blanket conversion, built by the same builder. For OpenVINO it is the original
in OpenVINO's own bf16 mode. A latency is the median CPU time on one thread, with all models' runs interleaved.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from measure import header, report, row, worst_error, zoo_models

from amp.runtime.backends.base import Profile
from amp.runtime.backends.openvino import PRECISION_HINT, import_openvino
from amp.runtime.backends.tensorrt import build

SECONDS_OF_RUNS = 6


def converted(folder, output, *flags):
    """The report, and the seconds that the command took."""
    data = ("--data", folder / "calib", "--eval-data", folder / "eval")
    start = time.perf_counter()
    found = report("convert", folder / "model.onnx", *data, "-o", output, "--keep-failed", *flags)
    return found, time.perf_counter() - start


def blanket_engine(folder):
    from onnxruntime.transformers.onnx_model import OnnxModel

    blanket = OnnxModel(onnx.load(folder / "model.onnx"))
    blanket.convert_float_to_float16(keep_io_types=True, use_symbolic_shape_infer=False)
    blanket.topological_sort()
    samples = [np.load(path) for path in sorted((folder / "calib").glob("*.npz"))]
    shapes = {name: [sample[name].shape for sample in samples] for name in samples[0]}
    return build(blanket.model.SerializeToString(), None, Profile(shapes, {}))


def tensorrt(folders, output):
    header("model", "verdict", "error", "seconds", "fp32 sums", "layers", "fused attentions", "products in fp32")
    for folder in folders:
        found, seconds = converted(folder, output, "--target", "tensorrt")
        ours, peer = found["engine"], blanket_engine(folder)
        row(
            *(folder.name, found["verdict"], worst_error(found), seconds, (found["tuning"] or {}).get("fp32_sums", 0)),
            f"{ours['layers']} (blanket: {peer.layers})",
            f"{ours['fused_attentions']} (blanket: {peer.fused_attentions})",
            f"{ours['fp32_products']} of {ours['products']}",
        )


def latencies(models, sample):
    """In milliseconds, for each pair of a file and its precision hint."""
    core = import_openvino().Core()
    requests = [
        core.compile_model(path, "CPU", {PRECISION_HINT: hint, "INFERENCE_NUM_THREADS": 1}).create_infer_request()
        for path, hint in models
    ]
    times, end = [[] for _ in models], time.process_time() + SECONDS_OF_RUNS
    while time.process_time() < end or len(times[0]) < 8:
        for request, taken in zip(requests, times, strict=True):
            start = time.process_time()
            request.infer(sample)
            taken.append(time.process_time() - start)
    return [1000 * statistics.median(taken[1:]) for taken in times]


def openvino(folders, output):
    times = ("fp32 ms", "own bf16 ms", "amp ms", "amp ms, hint bf16")
    header("model", "verdict", "error", "work in bf16", *times, "amp's slower / own", "speed-up")
    for folder in folders:
        found, _ = converted(folder, output, "--target", "openvino", "--dtype", "bf16", "--provider", "openvino")
        original, sample = folder / "model.onnx", dict(np.load(folder / "eval" / "0.npz"))
        models = [(original, "f32"), (original, "bf16"), (output, "f32"), (output, "bf16")]
        fp32, own, ours, narrowed = latencies(models, sample)
        ratios = max(ours, narrowed) / own, fp32 / ours
        work = f"{found['census']['work_share']:.0%}"
        row(folder.name, found["verdict"], worst_error(found), work, fp32, own, ours, narrowed, *ratios)


with tempfile.TemporaryDirectory() as scratch:
    measure = {"tensorrt": tensorrt, "openvino": openvino}[sys.argv[1]]
    measure(zoo_models(sys.argv[2], sys.argv[3:]), Path(scratch) / "converted.onnx")
