"""The twin's error beside the real one on WebGPU: real_kernels.py ZOO [NAME ...]

Needs onnxruntime-webgpu; see docs/verification.md. Models are converted for that target without
tuning, and judged on eval/.
"""

import sys
import tempfile

from measure import header, report, row, worst_error, zoo_models

header("model", "work", "default twin", "twin for webgpu", "real", "real / twin", "verdict on WebGPU", "CPU nodes")
for folder in zoo_models(sys.argv[1], sys.argv[2:]):
    with tempfile.TemporaryDirectory() as scratch:
        pair = [folder / "model.onnx", f"{scratch}/out.onnx"]
        options = ["--target", "webgpu", "--data", folder / "calib", "--no-tune", "--keep-failed"]
        work = report("convert", pair[0], "-o", pair[1], *options)["census"]["work_share"]
        ways = ([], ["--target", "webgpu"], ["--provider", "webgpu"])
        found = [report("verify", *pair, "--data", folder / "eval", *way) for way in ways]
    errors = [worst_error(one) for one in found]
    on_cpu = len(found[2]["verification"]["provider"]["cpu_nodes"])
    row(folder.name, f"{work:.1%}", *errors, errors[2] / errors[1], found[2]["verdict"], on_cpu)
