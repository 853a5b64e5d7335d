"""How time and memory grow with nodes, weights and samples. `--large` adds a 5 GB model (15 GB of disk)."""

import subprocess
import sys
import tempfile
from pathlib import Path

from measure import AMP, header, row, timed

HERE = Path(__file__).parent
FULL = ["--data", "data", "--no-tune", "--tolerance", "1"]  # depth, not error, is what is measured


def runs(kind, nodes, width, samples, *ways):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        subprocess.run(
            [sys.executable, HERE / "synthetic.py", folder, kind, *map(str, (nodes, width, samples))], check=True
        )
        model, found = folder / "model.onnx", []
        for way in ways:
            if isinstance(way, str):
                found.append(timed([sys.executable, HERE / "peers.py", way, model, folder / "out.onnx"]))
            else:
                found.append(timed([*AMP, "convert", model, *(folder / w if w == "data" else w for w in way)]))
            assert found[-1].code == 0, (kind, nodes, width, way, found[-1])
        return found


def compare(title, first, second):
    row(
        title,
        first.seconds,
        second.seconds,
        second.seconds / first.seconds,
        round(first.megabytes),
        round(second.megabytes),
    )


header("first, second", "seconds", "seconds", "ratio", "MB", "MB")
small = runs("blocks", 2000, 16, 2, ["--no-verify"], FULL)
large = runs("blocks", 20000, 16, 2, ["--no-verify"], FULL, "onnxruntime", "onnxruntime-bare")
compare("20,000 nodes: onnxruntime's converter, amp --no-verify", large[2], large[0])
compare("20,000 nodes: its bare function, amp --no-verify", large[3], large[0])
compare("2,000 nodes, 20,000 nodes: --no-verify", small[0], large[0])
compare("2,000 nodes, 20,000 nodes: full run", small[1], large[1])
compare(
    "chain of 20,000, of 200,000: --no-verify", *(runs("chain", n, 16, 0, ["--no-verify"])[0] for n in (20000, 200000))
)
light, heavy = (runs("blocks", 80, width, 2, ["--no-verify"], FULL) for width in (1024, 3238))
compare("84 MB, 840 MB of weights: --no-verify", light[0], heavy[0])
compare("84 MB, 840 MB of weights: full run", light[1], heavy[1])
compare("40 samples, 400 samples: full run", *(runs("blocks", 80, 1024, n, FULL)[0] for n in (40, 400)))
if "--large" in sys.argv:
    compare("5 GB in tensors of 67 MB: --no-verify, full run", *runs("blocks", 300, 4096, 2, ["--no-verify"], FULL))
