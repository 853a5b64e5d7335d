"""The tuner beside a plain bisection over the node order, at tight tolerances: tuning.py ZOO"""

import sys
from pathlib import Path

import onnx
from measure import header, row

import amp

TASKS = [("minilm", "bf16", 1e-2), ("whisper-tiny-encoder", "fp16", 4e-3)]
MARGIN = 0.8  # the share of the tolerance that the tuner lets calib/ use up


def convert(folder, **options):
    try:
        return amp.convert(folder / "model.onnx", data=folder / "calib", **options).report
    except amp.VerificationError as error:
        return error.result.report


def bisect(folder, names, dtype, tolerance):
    """The shortest leading run of `names` in fp32 that meets the tolerance on calib/."""
    too_few, enough = 0, len(names)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        found = convert(folder, dtype=dtype, tolerance=MARGIN * tolerance, tune=False, keep_fp32=names[:middle])
        too_few, enough = (too_few, middle) if found.verdict == "passed" else (middle, enough)
    return convert(
        folder, dtype=dtype, tolerance=tolerance, tune=False, keep_fp32=names[:enough], eval_data=folder / "eval"
    )


header("model", "dtype", "tolerance", "method", "verdict on eval/", "error", "work", "size")
for name, dtype, tolerance in TASKS:
    folder = Path(sys.argv[1]) / name
    nodes = [node.output[0] for node in onnx.load(folder / "model.onnx").graph.node if node.op_type != "Constant"]
    reports = {
        "tuner": convert(folder, dtype=dtype, tolerance=tolerance, eval_data=folder / "eval"),
        "first nodes in fp32": bisect(folder, nodes, dtype, tolerance),
        "last nodes in fp32": bisect(folder, nodes[::-1], dtype, tolerance),
    }
    for method, found in reports.items():
        figures = (
            found.verification.outputs[0].error,
            f"{found.census.work_share:.1%}",
            found.census.size / found.original_size,
        )
        row(name, dtype, tolerance, method, found.verdict, *figures)
