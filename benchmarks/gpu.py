"""Latency and real error on a GPU: fp32, amp and its peers, in one run.

Needs onnxruntime-gpu, and onnxscript for that peer. Each model is timed on its first sample in eval/, and on
that sample repeated to a large batch, with inputs and outputs on the device. The tools take turns.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from measure import AMP, header, row, timed, zoo_models

PEERS = Path(__file__).with_name("peers.py")
WARM_UP = 5
RIGHT = {"fp16": 0.02, "bf16": 0.08}  # amp's default tolerances
AMP_RUNS = {"amp": [], "amp --opset 23": ["--opset", "23"], "amp bf16": ["--dtype", "bf16"]}
WITH_A_16_BIT_CACHE = {"amp --io": ["--io", "past*=low"]}


def conversions(model, calib, scratch, arguments, amp_runs):
    """Each tool's result; None where it gave none."""
    pythons = dict.fromkeys(("onnxruntime", "onnxruntime-optimiser", "onnxscript"), sys.executable)
    if arguments.autocast_python:
        pythons["AutoCast"] = arguments.autocast_python
    results = {"fp32": model}
    for number, tool in enumerate([*amp_runs, *pythons]):
        output = scratch / f"{number}.onnx"
        if tool in amp_runs:
            command = [*AMP, "convert", model, "-o", output, "--data", calib, "--target", "cuda", *amp_runs[tool]]
        else:
            command = [pythons[tool], PEERS, tool, model, output, calib]
        timed(command, arguments.limit)
        results[tool] = output if output.exists() else None
    return results


def repeated(sample, batch):
    times = max(1, batch // len(next(iter(sample.values()))))
    return {name: np.concatenate([value] * times) for name, value in sample.items()}


class Contender:
    """One model, with its inputs and outputs bound on the device."""

    def __init__(self, path, sample, provider):
        self.session = onnxruntime.InferenceSession(path, providers=[provider])
        if provider not in self.session.get_providers():
            sys.exit(f"{provider} did not load, so there is nothing to time")
        device = "cpu" if provider == "CPUExecutionProvider" else "cuda"
        self.binding, self.times = self.session.io_binding(), []
        for given in self.session.get_inputs():
            value = sample[given.name].astype(np.float16) if given.type == "tensor(float16)" else sample[given.name]
            self.binding.bind_ortvalue_input(given.name, onnxruntime.OrtValue.ortvalue_from_numpy(value, device))
        for result in self.session.get_outputs():
            self.binding.bind_output(result.name, device)
        self.run()

    def run(self):
        start = time.perf_counter()
        self.session.run_with_iobinding(self.binding)
        self.binding.synchronize_outputs()
        self.times.append(time.perf_counter() - start)

    def milliseconds(self):
        return 1000 * statistics.median(self.times[WARM_UP:])

    def error(self, expected):
        """The relative L2 error of the worst output; inf for a wrong shape or a NaN."""
        errors = []
        for right, actual in zip(expected, self.binding.copy_outputs_to_cpu(), strict=True):
            if right.shape != actual.shape or not np.isfinite(actual).all():
                return np.inf
            errors.append(np.linalg.norm(actual.astype(np.float64) - right) / np.linalg.norm(right.astype(np.float64)))
        return float(max(errors))


def race(title, results, sample, arguments):
    expected = onnxruntime.InferenceSession(results["fp32"], providers=["CPUExecutionProvider"]).run(None, sample)
    contenders, failures = {}, {}
    for tool, path in results.items():
        if path is None:
            failures[tool] = "no result"
            continue
        try:
            contenders[tool] = Contender(path, sample, arguments.provider)
        except Exception:  # onnxruntime's errors share no other base
            failures[tool] = "does not run"
    for _ in range(WARM_UP + arguments.runs):
        for contender in contenders.values():
            contender.run()
    errors = {tool: contender.error(expected) for tool, contender in contenders.items()}
    right = {tool for tool in contenders if errors[tool] <= RIGHT["bf16" if "bf16" in tool else "fp16"]}
    to_beat = min((contenders[tool].milliseconds() for tool in right if not tool.startswith("amp")), default=np.nan)
    shape = "x".join(map(str, next(iter(sample.values())).shape))
    for tool in results:
        if tool in failures:
            row(title, shape, tool, None, None, None, failures[tool])
        else:
            took = contenders[tool].milliseconds()
            row(title, shape, tool, took, took / to_beat, errors[tool], "right" if tool in right else "wrong")


def benchmark(title, model, calib, sample, arguments, amp_runs):
    with tempfile.TemporaryDirectory() as scratch:
        results = conversions(model, calib, Path(scratch), arguments, amp_runs)
        race(title, results, sample, arguments)
        race(title, results, repeated(sample, arguments.batch), arguments)


def decode_step(folder):
    """Of the recorded calls with one new token, the one with the longest cache."""
    samples = [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]
    steps = [sample for sample in samples if sample["input_ids"].shape[1] == 1]
    return max(steps, key=lambda sample: sum(value.size for value in sample.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", help="the folder that zoo.py built")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--decoder", nargs=2, type=Path, metavar=("MODEL", "SAMPLES"), help="a model with a cache")
    parser.add_argument("--autocast-python", help="the Python of a venv that has nvidia-modelopt")
    parser.add_argument("--provider", default="CUDAExecutionProvider")
    parser.add_argument("--batch", type=int, default=64, help="the large batch")
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--limit", type=int, default=600, help="seconds for one conversion")
    arguments = parser.parse_args()
    if arguments.provider not in onnxruntime.get_available_providers():
        sys.exit(f"this onnxruntime has no {arguments.provider}; install onnxruntime-gpu")
    if arguments.provider != "CPUExecutionProvider":
        onnxruntime.preload_dlls()
    onnxruntime.set_default_logger_severity(4)
    header("model", "input", "tool", "ms", "against the fastest right peer", "error", "result")
    for folder in zoo_models(arguments.zoo, arguments.names):
        sample = dict(np.load(folder / "eval" / "0.npz"))
        if all(value.ndim > 1 for value in sample.values()):  # every input has a batch axis
            benchmark(folder.name, folder / "model.onnx", folder / "calib", sample, arguments, AMP_RUNS)
    if arguments.decoder:
        model, recorded = arguments.decoder
        benchmark("decode step", model, recorded, decode_step(recorded), arguments, AMP_RUNS | WITH_A_16_BIT_CACHE)


if __name__ == "__main__":
    main()
