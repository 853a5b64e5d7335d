"""The kernel launches of one run on onnxruntime's real CUDA provider, with no GPU: fp32, amp and its peers.

dry_cuda/provider.py says how to set the provider up. Each model runs its first sample in eval/, and a model with a
cache its second, which is a step. "Unfused" counts the attention ops that write their scores to memory, and the Softmax
kernels of attention that is no op at all. A count is not a speed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from dry_cuda.provider import Card
from gpu import CHECKPOINTS, GENAI, PEERS, built_by_genai, kept
from measure import AMP, header, row, timed, worst_error, zoo_models

TOOLS = ("onnxruntime", "onnxruntime-optimiser")


def amp_runs(names):
    """By title, the flags."""
    if any("past" in name for name in names):
        return {"amp": ["--io", "past*=low"], "amp --padding none": ["--io", "past*=low", "--padding", "none"]}
    return {"amp": []} | ({"amp --padding right": ["--padding", "right"]} if "attention_mask" in names else {})


def by_amp(source, folder, title, flags, limit):
    """The result if it passed on the held-out samples, and its report."""
    output, is_new = kept(folder, title)
    samples = ["--data", source / "calib", "--eval-data", source / "eval"]
    if is_new:
        reported = ["-o", output, "--report", output.with_name("report.json")]
        timed([*AMP, "convert", source / "model.onnx", "--target", "cuda", *samples, *reported, *flags], limit)
    report = json.loads(output.with_name("report.json").read_bytes())
    return output if report["verdict"] == "passed" else None, report


def contenders(source, names, folder, arguments):
    """Each tool with its result, which is None if it gave none, and amp's report."""
    yield "fp32", source / "model.onnx", None
    runs = amp_runs(names) | ({"amp bf16": ["--dtype", "bf16"]} if source.name in arguments.bf16 else {})
    for title, flags in runs.items():
        yield title, *by_amp(source, folder, title, flags, arguments.limit)
    for tool in TOOLS:
        output, is_new = kept(folder, tool)
        if is_new:
            timed([sys.executable, PEERS, tool, source / "model.onnx", output], arguments.limit)
        yield tool, output if output.exists() else None, None
    if arguments.genai_python and source.name in CHECKPOINTS:
        yield GENAI, built_by_genai(CHECKPOINTS[source.name], folder, arguments), None


def unfused(run):
    softmaxes = sum(count for name, count in run.kernels.items() if "softmax" in name.lower())
    return max(run.attention.get("MATH", 0), softmaxes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--bf16", nargs="*", default=["whisper-tiny-encoder"], help="the models to try in bf16 too")
    parser.add_argument("--results", type=Path, help="keep the conversions here, and reuse those that it has")
    parser.add_argument("--genai-python", help="a Python that has onnxruntime-genai, for its builder")
    parser.add_argument("--limit", type=int, default=1800, help="seconds for one conversion")
    arguments = parser.parse_args()

    header("model", "tool", "launches on SM 86", "unfused on SM 86", "on SM 90", "Memcpy nodes", "size", "error")
    with tempfile.TemporaryDirectory() as scratch, Card(86) as ampere, Card(90) as hopper:
        for source in zoo_models(arguments.zoo, arguments.models):
            names = np.load(source / "eval" / "0.npz").files
            sample = dict(np.load(source / "eval" / f"{int(any('past' in name for name in names))}.npz"))
            whole = sum(path.stat().st_size for path in source.glob("model.onnx*"))
            for tool, path, report in contenders(
                source, names, (arguments.results or Path(scratch)) / source.name, arguments
            ):
                if path is None:
                    row(source.name, tool, "no result")
                    continue
                model = onnx.load(path)
                old, new = ampere.run(model, sample), hopper.run(model, sample)
                size = sum(file.stat().st_size for file in path.parent.glob("model.onnx*")) / whole
                counts = ["throws"] * 4 if old.throws else [old.launches, unfused(old), unfused(new), old.memcpy_nodes]
                row(source.name, tool, *counts, size, report and worst_error(report))


if __name__ == "__main__":
    main()
