"""What onnxruntime makes of the results: runtime.py ZOO [NAME ...] [--provider NAME]

It lists the fusions that its optimiser makes in the original and not in the fp16 model. On the CPU
provider it also times `--level weights` against the original, in alternating runs.
"""

import argparse
import statistics
import tempfile
import time
from collections import Counter

import numpy as np
import onnx
import onnxruntime
from measure import header, row, zoo_models

import amp


def op_counts(path):
    graph = onnx.load(path, load_external_data=False).graph
    return Counter(node.op_type for node in graph.node)


def optimised_ops(path, provider, scratch):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED  # fusions, no layouts
    options.optimized_model_filepath, options.log_severity_level = f"{scratch}/optimised.onnx", 4
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimised.data")
    onnxruntime.InferenceSession(path, options, providers=[provider])
    return op_counts(options.optimized_model_filepath)


def latency_ratio(original, converted, feeds):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # two sessions share the cores
    sessions, times = [onnxruntime.InferenceSession(path, options) for path in (original, converted)], ([], [])
    for _ in range(31):
        for session, own in zip(sessions, times, strict=True):
            start = time.perf_counter()
            session.run(None, feeds)
            own.append(time.perf_counter() - start)
    return statistics.median(times[1][1:]) / statistics.median(times[0][1:])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("zoo")
parser.add_argument("names", nargs="*")
parser.add_argument("--provider", default="CPUExecutionProvider")
arguments = parser.parse_args()
on_cpu = arguments.provider == "CPUExecutionProvider"
header(
    "model",
    "fusions in the original",
    "lost in fp16",
    "lost at --level weights",
    "its size",
    "its latency: fp16",
    "bf16",
)
for folder in zoo_models(arguments.zoo, arguments.names):
    model, options = str(folder / "model.onnx"), {"data": folder / "calib", "target": "onnx" if on_cpu else "webgpu"}
    with tempfile.TemporaryDirectory() as scratch:
        amp.convert(model, output=f"{scratch}/half.onnx", verify=False, **options)
        stored = [
            amp.convert(model, output=f"{scratch}/{d}.onnx", level="weights", dtype=d, verify=False).report
            for d in ("fp16", "bf16")
        ]
        before = optimised_ops(model, arguments.provider, scratch)
        spelled = op_counts(model)
        fused = Counter({op: n for op, n in before.items() if op not in spelled and not op.startswith("Memcpy")})
        lost = [
            fused - optimised_ops(f"{scratch}/{name}.onnx", arguments.provider, scratch) for name in ("half", "fp16")
        ]
        feeds = dict(np.load(folder / "eval" / "0.npz"))
        ratios = [latency_ratio(model, found.output, feeds) if on_cpu else None for found in stored]
    lists = (", ".join(f"{n} {op}" for op, n in sorted(counts.items())) or "none" for counts in (fused, *lost))
    row(folder.name, *lists, stored[0].census.size / stored[0].original_size, *ratios)
