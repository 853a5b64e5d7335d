"""The zoo in both dtypes, calibrated on calib/ and judged on eval/. Other flags go to `amp convert`."""

import argparse
import tempfile

import onnx
from measure import header, report, row, worst_error, zoo_models

parser = argparse.ArgumentParser(description=__doc__, epilog="Give the models' names before any flag of amp's.")
parser.add_argument("zoo", help="the folder that zoo.py built")
parser.add_argument("names", nargs="*")
parser.add_argument("--dtype", nargs="+", default=["fp16", "bf16"])
arguments, flags = parser.parse_known_args()

header("model", "dtype", "verdict", "error", "work", "size", "nodes", "Casts", "kernels", "bytes moved", "trials")
for folder in zoo_models(arguments.zoo, arguments.names):
    for dtype in arguments.dtype:
        with tempfile.TemporaryDirectory() as scratch:
            output, data = f"{scratch}/out.onnx", ["--data", folder / "calib", "--eval-data", folder / "eval"]
            found = report(
                "convert", folder / "model.onnx", "--dtype", dtype, "-o", output, "--keep-failed", *data, *flags
            )
            ops = [node.op_type for node in onnx.load(output, load_external_data=False).graph.node]
        census, before, after = found["census"], found["original_traffic"], found["traffic"]
        row(
            folder.name,
            dtype,
            found["verdict"],
            worst_error(found),
            f"{census['work_share']:.1%}",
            census["size"] / found["original_size"],
            len(ops),
            ops.count("Cast"),
            f"{after['kernels']} of {before['kernels']}",
            after["bytes_moved"] / before["bytes_moved"] if after["bytes_moved"] and before["bytes_moved"] else "-",
            (found["tuning"] or {}).get("trials", 0),
        )
