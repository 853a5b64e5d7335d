"""amp beside its peers on the zoo, in fp16, in one run. Every result is judged by `amp verify` on eval/."""

import argparse
import sys
import tempfile
from pathlib import Path

from measure import AMP, header, report, row, timed, worst_error, zoo_models

PEERS = Path(__file__).with_name("peers.py")


def commands(folder, output, autocast_python):
    model = folder / "model.onnx"
    found = {
        "onnxruntime": [sys.executable, PEERS, "onnxruntime", model, output],
        "onnxruntime-bare": [sys.executable, PEERS, "onnxruntime-bare", model, output],
        "onnxconverter-common": [sys.executable, PEERS, "onnxconverter-common", model, output],
        "amp --no-verify": [*AMP, "convert", model, "-o", output, "--no-verify"],
    }
    if autocast_python:
        found["AutoCast"] = [autocast_python, PEERS, "autocast", model, output, folder / "calib"]
    return found | {"amp": [*AMP, "convert", model, "-o", output, "--data", folder / "calib"]}


def judged(folder, output):
    found = report("verify", folder / "model.onnx", output, "--data", folder / "eval")
    census, error = found.get("census"), worst_error(found)
    if census is None or error is None:
        return ["invalid model"]
    verdict = "invalid model" if found["verification"]["faults"] else found["verdict"]
    return [verdict, error, f"{census['work_share']:.1%}", census["size"] / found["original_size"], census["casts"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", help="the folder that zoo.py built")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--autocast-python", help="the Python of a venv that has nvidia-modelopt")
    parser.add_argument("--limit", type=int, default=240, help="seconds for one conversion")
    arguments = parser.parse_args()
    header("model", "tool", "seconds", "MB", "time ratio", "memory ratio", "verdict", "error", "work", "size", "Casts")
    for folder in zoo_models(arguments.zoo, arguments.names):
        runs = {}
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch) / "out.onnx"
            for tool, command in commands(folder, output, arguments.autocast_python).items():
                output.unlink(missing_ok=True)
                run = timed(command, arguments.limit)
                again = (timed(command, arguments.limit) for _ in range(4 if run.seconds < 15 else 0))
                run = runs[tool] = sorted([run, *again])[2] if run.seconds < 15 else run
                peer = runs.get({"amp --no-verify": "onnxruntime", "amp": "AutoCast"}.get(tool))
                ratios = (
                    (run.seconds / peer.seconds, run.megabytes / peer.megabytes)
                    if peer and not peer.code
                    else (None, None)
                )
                outcome = (
                    judged(folder, output) if output.exists() else ["out of time" if run.code == 124 else "no result"]
                )
                row(
                    folder.name,
                    tool,
                    run.seconds,
                    round(run.megabytes),
                    *ratios,
                    *outcome,
                    *[None] * (5 - len(outcome)),
                )


if __name__ == "__main__":
    main()
