"""amp beside its peers on the zoo, in fp16, in one run. Every result is judged by `amp verify` on eval/."""

import argparse
import sys
import tempfile
from pathlib import Path

from measure import AMP, header, report, row, timed, worst_error, zoo_models

PEERS = Path(__file__).with_name("peers.py")
RIVALS = {"amp --no-verify": "onnxruntime", "amp": "AutoCast"}
ROUNDS, ENOUGH_SECONDS = 5, 20


def commands(folder, scratch, autocast_python):
    model = folder / "model.onnx"
    pythons = dict.fromkeys(("onnxruntime", "onnxruntime-bare", "onnxconverter-common"), sys.executable)
    pythons |= {"AutoCast": autocast_python} if autocast_python else {}
    found = {
        tool: [python, PEERS, tool, model, scratch / f"{tool}.onnx", folder / "calib"]
        for tool, python in pythons.items()
    }
    for tool, flags in {"amp --no-verify": ["--no-verify"], "amp": ["--data", folder / "calib"]}.items():
        found[tool] = [*AMP, "convert", model, "-o", scratch / f"{tool}.onnx", *flags]
    return found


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
        with tempfile.TemporaryDirectory() as scratch:
            tools = commands(folder, Path(scratch), arguments.autocast_python)
            runs = {tool: [] for tool in tools}
            # The tools take turns, so that a busy spell of the machine hits them alike.
            for _ in range(ROUNDS):
                for tool, command in tools.items():
                    if sum(run.seconds for run in runs[tool]) < ENOUGH_SECONDS:
                        runs[tool].append(timed(command, arguments.limit))
            best = {tool: min(own) for tool, own in runs.items()}
            for tool, run in best.items():
                peer, output = best.get(RIVALS.get(tool)), Path(scratch) / f"{tool}.onnx"
                ratios = (run.seconds / peer.seconds, run.megabytes / peer.megabytes) if peer else (None, None)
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
