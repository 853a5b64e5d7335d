"""The zoo in both dtypes, calibrated on calib/ and judged on eval/: accuracy.py ZOO [NAME ...]"""

import sys
import tempfile

from measure import header, report, row, worst_error, zoo_models

header("model", "dtype", "verdict", "error", "work", "size", "Casts", "rescaled", "trials")
for folder in zoo_models(sys.argv[1], sys.argv[2:]):
    for dtype in ("fp16", "bf16"):
        with tempfile.TemporaryDirectory() as scratch:
            data = ["--data", folder / "calib", "--eval-data", folder / "eval"]
            found = report("convert", folder / "model.onnx", "--dtype", dtype, "-o", f"{scratch}/out.onnx", *data)
        census = found["census"]
        figures = [
            worst_error(found),
            f"{census['work_share']:.1%}",
            census["size"] / found["original_size"],
            census["casts"],
        ]
        row(
            folder.name,
            dtype,
            found["verdict"],
            *figures,
            len(found["rescaled_nodes"]),
            (found["tuning"] or {}).get("trials", 0),
        )
