"""One conversion by another tool, at its defaults, with fp32 inputs and outputs: peers.py TOOL MODEL OUT [CALIB]"""

import contextlib
import sys
from pathlib import Path

import onnx

tool, source, output = sys.argv[1:4]
if tool == "onnxruntime":
    from onnxruntime.transformers.onnx_model import OnnxModel

    wrapped = OnnxModel(onnx.load(source))
    wrapped.convert_float_to_float16(keep_io_types=True)
    wrapped.topological_sort()
    converted = wrapped.model
elif tool == "onnxruntime-optimiser":
    from onnxruntime.transformers.optimizer import optimize_model

    # It must be told the kind of model, so it gets the one that fuses most. A wrong kind may drop the mask.
    # Given the numbers of heads as well, it fuses no more in the zoo's models.
    tries = []
    for kind in ("bert", "bart", "t5", "gpt2", "vit"):
        with contextlib.suppress(Exception):
            tries.append(optimize_model(source, kind, opt_level=0, use_gpu=True))
    wrapped = min(tries, key=lambda found: (-len(found.model.graph.input), len(found.model.graph.node)))
    wrapped.convert_float_to_float16(keep_io_types=True)
    wrapped.topological_sort()
    converted = wrapped.model
elif tool == "onnxscript":  # it only fuses, so onnxruntime's converter follows
    from onnxruntime.transformers.onnx_model import OnnxModel
    from onnxscript import ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    wrapped = OnnxModel(ir.to_proto(optimize_for_ort(ir.from_proto(onnx.load(source)))[0]))
    wrapped.convert_float_to_float16(keep_io_types=True)
    wrapped.topological_sort()
    converted = wrapped.model
elif tool == "onnxruntime-bare":  # no symbolic shape inference, and the nodes are left unsorted
    from onnxruntime.transformers.float16 import convert_float_to_float16

    converted = convert_float_to_float16(onnx.load(source), keep_io_types=True)
elif tool == "onnxconverter-common":
    from onnxconverter_common.float16 import convert_float_to_float16

    converted = convert_float_to_float16(onnx.load(source), keep_io_types=True)
else:
    from modelopt.onnx.autocast import convert_to_mixed_precision

    converted = convert_to_mixed_precision(source, keep_io_types=True, calibration_data=str(Path(sys.argv[4])))
onnx.save(converted, output)
